"""The library's logger, and logging an exception whose class may raise at every touch."""

import contextlib
import logging
import traceback

from nursery_guard._util.exceptions import traceback_of
from nursery_guard._util.text import describe

logger = logging.getLogger("nursery_guard")


def log_failure(error: BaseException, message: str, *args: object) -> None:
    """Log the error with its traceback, or with as much of it as can be shown. Never raises."""
    frames = traceback_of(error)
    with contextlib.suppress(Exception):  # from an argument's repr, or from a handler
        try:
            traceback.format_exception(error)
        except Exception:
            shown = "".join(traceback.format_tb(frames)) + describe(error)
            logger.error(f"{message}\n%s", *args, shown)
        else:
            logger.error(message, *args, exc_info=(type(error), error, frames))
