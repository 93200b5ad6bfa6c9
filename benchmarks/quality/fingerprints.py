"""Hashes of everything that a run's scores depend on, so that the cache never serves stale ones."""

import ast
import hashlib
import platform
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from importlib.metadata import version
from importlib.util import resolve_name
from pathlib import Path

import torch

import muon_adamw

# Imports from these are hashed as source. Other packages count by their version.
_OWN_CODE = (f"{__package__}.", "muon_adamw.tools.")


@cache
def task_fingerprint(module: str, packages: tuple[str, ...]) -> str:
    """Python's version counts because its standard library is the data of several tasks."""
    versions = [platform.python_version(), torch.__version__, *map(version, packages)]
    return _digest([*versions, *_with_imports(module, set())])


@cache
def library_fingerprint() -> str:
    """The optimizer's Python code and its compiled core."""
    root = Path(muon_adamw.__file__).parent
    sources = [path for path in sorted(root.rglob("*.py")) if root / "tools" not in path.parents]
    core = hashlib.sha256(Path(muon_adamw._core.__file__).read_bytes()).hexdigest()
    return _digest([core, *(ast.dump(_syntax(path)) for path in sources)])


def _with_imports(name: str, seen: set[str]) -> Iterator[str]:
    seen.add(name)
    module = import_module(name)
    tree = _syntax(Path(module.__file__))
    yield ast.dump(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            imported = resolve_name("." * node.level + (node.module or ""), module.__package__)
            if imported.startswith(_OWN_CODE) and imported not in seen:
                yield from _with_imports(imported, seen)


def _syntax(path: Path) -> ast.Module:
    """Leaves out docstrings, as it does comments and layout: they change no result."""
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    return tree


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]
