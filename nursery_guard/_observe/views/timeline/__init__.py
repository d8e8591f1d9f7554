"""The trees of a trace as one self-contained page."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib import resources
from string import Template

from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.timeline.data import page_data
from nursery_guard._util.text import escape, safe_line

__all__ = ["render"]

# They are joined into one module, in this order, and share its scope.
_SCRIPTS = (
    *("words", "paint", "axis", "outline", "rows", "charts", "details", "header"),
    *("main", "pointer", "keyboard"),
)


def render(trees: Sequence[History], title: str, notes: Sequence[str] = ()) -> str:
    """The whole page. `notes` are warnings to show above the timeline."""
    style = _read("page.css")
    script = "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    data = json.dumps(page_data(trees, notes), separators=(",", ":"), allow_nan=False)
    return Template(_read("page.html")).substitute(
        title=escape(safe_line(title, 200)),
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        data=data.replace("<", r"\u003c"),  # only a "<" can end a script element, or extend it
    )


def _read(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    """How a Content-Security-Policy names the one inline script or style that it allows."""
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
