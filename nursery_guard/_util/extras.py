"""Optional dependencies."""

import importlib.util


class MissingExtraError(ImportError):
    """Says how to install what is missing."""


def require(module: str, *, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise MissingExtraError(
            f"this needs the {module} package. In a clone of nursery_guard, run: "
            f'pip install ".[{extra}]"',
            name=module,
        )
