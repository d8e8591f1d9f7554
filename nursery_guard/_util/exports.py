"""Making public names report where users import them from."""

import sys
from types import FunctionType


def publish(package: str) -> None:
    """Give each class and function in the package's `__all__` that package as its `__module__`.

    Tracebacks, reprs and pickles then show the public path. Call it last in a public module.
    """
    module = sys.modules[package]
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, type | FunctionType) and "._" in value.__module__:
            value.__module__ = package
