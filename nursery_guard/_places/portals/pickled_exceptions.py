"""Pickling an exception so that it keeps its type, its traceback and its causes, if it can."""

import inspect
import io
import traceback
from types import TracebackType
from typing import Any, cast

import cloudpickle
from tblib import pickling_support

from nursery_guard import SubagentCancelledError, SubagentTimeoutError
from nursery_guard._places.portals.portal_errors import Missing, RemoteError, UnpicklableError
from nursery_guard._places.portals.references import stays_at_home

_HAVE_PARTIAL_WORK = (SubagentCancelledError, SubagentTimeoutError)

_MOST_FRAMES = 100
"""Of one traceback. Pickle recurses through them, so a `RecursionError`'s would not fit."""


def reduce_traceback(frames: TracebackType) -> Any:
    chain = [frames]
    while chain[-1].tb_next is not None:
        chain.append(chain[-1].tb_next)
    return pickling_support.pickle_traceback(chain[-_MOST_FRAMES:][0])


def reduce_exception(error: BaseException) -> Any:
    args = () if isinstance(error, BaseExceptionGroup) else error.args
    if not _can_pickle((type(error), args, vars(error))):  # it may be only one link of a chain
        if not isinstance(error, _HAVE_PARTIAL_WORK):
            return RemoteError, (traceback_text(error),)
        why = f"The partial work, a {type(error.partial).__qualname__}, cannot be pickled"
        rebuild, arguments, attributes = pickling_support.pickle_exception(error)
        return rebuild, arguments, {**attributes, "partial": Missing(UnpicklableError(why))}
    if inspect.isfunction(type(error).__init__):
        return pickling_support.pickle_exception(error)
    # tblib would skip a built-in `__init__` too, and so lose fields such as a UnicodeError's.
    kind, args, *state = cast("tuple[Any, ...]", error.__reduce__())
    links = error.__cause__, error.__traceback__, error.__context__, error.__suppress_context__
    return pickling_support.unpickle_exception, (kind, args, *links), *state


def traceback_text(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


class _Probe(cloudpickle.Pickler):  # type: ignore[misc]
    """Tries an exception's parts. The real pickler would not end if they lead back to it."""

    def reducer_override(self, obj: object) -> Any:
        return (object, ()) if stays_at_home(obj) else super().reducer_override(obj)


def _can_pickle(value: object) -> bool:
    try:
        _Probe(io.BytesIO()).dump(value)
    except Exception:
        return False
    return True
