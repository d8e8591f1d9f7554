"""Making public names report where users import them from."""

import importlib
import sys
from types import FunctionType

_MOVED = {
    "nursery_guard._extras": "nursery_guard._util.extras",
    "nursery_guard.approval._asking": "nursery_guard.approval",
    "nursery_guard.commands._run": "nursery_guard.commands",
}
"""Modules that errors pickled by version 0.1.0 name, each with where its errors are now."""


def publish(package: str) -> None:
    """Give each class and function in the package's `__all__` that package as its `__module__`.

    Tracebacks, reprs and pickles then show the public path. Call it last in an `__init__.py`.
    """
    module = sys.modules[package]
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, type | FunctionType) and "._" in value.__module__:
            value.__module__ = package
    for old, new in _MOVED.items():
        if old.rpartition(".")[0] == package:
            sys.modules[old] = importlib.import_module(new)
