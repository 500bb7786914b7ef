"""Packages that only some features need. They are imported on first use."""

import importlib
import sys
from typing import Any

from miniflow.core.errors import MiniflowError


class MissingPackageError(MiniflowError, ImportError):
    """An optional package that is not installed."""


def optional(module: str, purpose: str) -> Any:
    """Import a module, or say which package `purpose` needs."""
    try:
        return sys.modules.get(module) or importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingPackageError(f"{purpose} needs the package {package}; install it ({error})") from error


def is_instance(value: object, module: str, *classes: str) -> bool:
    """`isinstance`, without importing the module: until someone has, nothing is of its classes."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name, ()) for name in classes))
