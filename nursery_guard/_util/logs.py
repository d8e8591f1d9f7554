"""The library's logger, which hides secrets, and logging an exception that may raise itself."""

import contextlib
import logging
import traceback

from nursery_guard._util.exceptions import traceback_of
from nursery_guard._util.keys import Keys
from nursery_guard._util.text import describe


def _hide_secrets(record: logging.LogRecord) -> bool:
    """A record that holds no secret keeps its arguments and its exception, for any handler."""
    hide = Keys().hide
    with contextlib.suppress(Exception):  # a handler fails in the same way, and reports that
        message = record.getMessage()
        if hide(message) != message:
            record.msg, record.args = hide(message), ()
    with contextlib.suppress(Exception):
        shown = logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
        if hide(shown) != shown:
            record.exc_info, record.exc_text = None, hide(shown)
    return True


logger = logging.getLogger("nursery_guard")
logger.addFilter(_hide_secrets)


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
