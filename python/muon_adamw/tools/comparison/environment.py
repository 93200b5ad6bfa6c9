"""The software and hardware that a comparison ran on."""

import platform
from typing import Any

import numpy as np
import torch

from ... import _core


def describe_environment(device: torch.device) -> dict[str, Any]:
    cpu = f"{platform.system()} {platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {
        "device": str(device),
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        "threads": torch.get_num_threads(),
        "versions": {
            "muon-adamw": _core.__version__,
            "torch": torch.__version__,
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
    }
