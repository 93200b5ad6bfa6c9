"""Wording that several messages share."""

from collections.abc import Iterable
from itertools import islice


def first_few(texts: Iterable[str], count: int, separator: str = "; ", most: int = 3) -> str:
    """The first of `count` texts, and how many more there are."""
    return separator.join([*islice(texts, most), *[f"and {count - most} more"] * (count > most)])
