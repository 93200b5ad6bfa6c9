"""Data files inside installed distributions."""

from importlib.metadata import distribution
from pathlib import Path


def shipped_text(package: str, path: str) -> str:
    """Reads the file without importing the package, which may take seconds."""
    return Path(str(distribution(package).locate_file(path))).read_text("utf-8")
