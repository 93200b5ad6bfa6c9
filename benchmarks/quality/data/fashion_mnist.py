"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017)."""

import gzip
import os
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"
_MEAN, _DEVIATION = 0.286, 0.353


@cache
def fashion_mnist(split: str) -> tuple[Tensor, Tensor]:
    """Standardised images of shape (1, 28, 28) and their labels, for "train" or "t10k"."""
    images = _read(f"{split}-images-idx3-ubyte.gz", header=16).view(-1, 1, 28, 28)
    labels = _read(f"{split}-labels-idx1-ubyte.gz", header=8)
    return (images / 255).sub_(_MEAN).div_(_DEVIATION), labels.long()


def _read(name: str, header: int) -> Tensor:
    path = Path(os.environ.get("FASHION_MNIST", _DEBIAN_FOLDER)) / name
    if not path.exists():
        raise FileNotFoundError(
            f"{path} is missing; run `apt-get install dataset-fashion-mnist`, or set "
            "FASHION_MNIST to a folder with the data set's four .gz files"
        )
    content = bytearray(gzip.decompress(path.read_bytes()))
    return torch.frombuffer(content, dtype=torch.uint8, offset=header)
