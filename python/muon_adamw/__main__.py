"""`python -m muon_adamw` is the `muon-adamw` command."""

import sys

from muon_adamw.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
