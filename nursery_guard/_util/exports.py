"""Making public names report where users import them from."""

import sys
from types import FunctionType


def publish(module_name: str) -> None:
    """Give each class and function in the module's `__all__` that module as its `__module__`.

    Tracebacks, reprs and pickles then show the public path. Call it last in an `__init__.py`.
    """
    module = sys.modules[module_name]
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, type | FunctionType) and "._" in value.__module__:
            value.__module__ = module_name
