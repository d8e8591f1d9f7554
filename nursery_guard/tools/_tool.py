"""One tool, and what a call of it gives."""

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable

import attrs

from nursery_guard import NurseryGuardError
from nursery_guard._util.checks import check_access, check_callable, check_text
from nursery_guard.tools._parameters import parameters_of


class ToolError(NurseryGuardError):
    """Raise it in a tool to give the model this message, flagged as an error."""


@attrs.frozen
class ToolResult:
    text: str
    is_error: bool = False


class Tool:
    """`async fn(session, ...) -> str` as a tool, for sessions that have all of `access`.

    The name, description and schema come from the function's name, docstring and annotations.
    `Annotated[str, "words"]` describes a parameter.
    """

    def __init__(
        self,
        fn: Callable[..., Awaitable[str | ToolResult]],
        *,
        access: Iterable[str],
        name: str | None = None,
        description: str | None = None,
    ) -> None:
        check_callable("fn", fn)
        if not any(map(inspect.iscoroutinefunction, (fn, type(fn).__call__))):
            raise TypeError(f"fn must be an async function, not {fn!r}")
        self.fn, self.access = fn, check_access(access)
        self.name: str = getattr(fn, "__name__", "") if name is None else name
        self.description = (inspect.getdoc(fn) or "") if description is None else description
        check_text("name", self.name)
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):  # what every provider accepts
            raise ValueError(f"name must be up to 64 letters, digits, _ and -, not {self.name!r}")
        check_text("description (or the function's docstring)", self.description)
        self._parameters = parameters_of(fn)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"
