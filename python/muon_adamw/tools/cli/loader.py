"""Finds the function that a user names on the command line."""

import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any


def load_function(target: str) -> Callable[..., Any]:
    """Imports `package.module:function`, looking in the current directory first."""
    module, _, function = target.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), *function.split(".")]):
        raise ValueError(f"{target!r} is not of the form package.module:function")
    if module.endswith(".py"):
        raise ValueError(f"name the module without .py, as in {module[:-3]}:{function}")
    # `python -m` puts the current directory on the path, but an installed script does not.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        found: Callable[..., Any] = pkgutil.resolve_name(target)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot load {target}: {error}") from error
    if not callable(found):
        raise ValueError(f"{target} is of type {type(found).__name__}; name a function")
    return found
