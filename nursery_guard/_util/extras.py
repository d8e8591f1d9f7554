"""What a feature needs around it: an extra that is installed, or trio running."""

import importlib.util

import trio


class MissingExtraError(ImportError):
    """Says how to install what is missing."""


def require(module: str, *, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise MissingExtraError(
            f"this needs the {module} package. In a clone of nursery_guard, run: "
            f'pip install ".[{extra}]"',
            name=module,
        )


def check_in_trio(what: str, way_out: str) -> None:
    """Under asyncio, trio's own errors would not say what is wrong."""
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError(
            f"{what} needs trio: start the program with trio.run, or under asyncio use {way_out}"
        )
