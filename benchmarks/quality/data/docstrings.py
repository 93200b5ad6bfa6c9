"""Docstrings of Python's standard library, labelled with the package that they come from."""

import ast
import random
import sysconfig
from functools import cache
from pathlib import Path

PACKAGES = (
    "asyncio",
    "email",
    "http",
    "importlib",
    "logging",
    "multiprocessing",
    "unittest",
    "urllib",
    "xml",
)
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


@cache
def docstrings() -> list[tuple[str, int]]:
    """Distinct (text, index into `PACKAGES`), in a fixed random order."""
    labels: dict[str, int] = {}
    for label, package in enumerate(PACKAGES):
        folder = Path(sysconfig.get_path("stdlib"), package)
        for path in sorted(folder.rglob("*.py")):
            if "test" in path.relative_to(folder).parts:
                continue
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, _DOCUMENTED) and (text := ast.get_docstring(node)):
                    labels.setdefault(" ".join(text.split()), label)
    examples = list(labels.items())
    random.Random(0).shuffle(examples)
    return examples
