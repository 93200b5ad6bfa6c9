"""Writing a file so that a kill at any moment leaves either the old content or the new."""

import glob
import os
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    target = path.resolve()  # Write through a symbolic link, not over it.
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        # A process that is killed while it writes leaves its file behind.
        for abandoned in target.parent.glob(f".{glob.escape(target.name)}.*.partial"):
            if abandoned.name.removeprefix(f".{target.name}.").removesuffix(".partial").isdigit():
                abandoned.unlink(missing_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)
