"""OpenTelemetry spans: one for each root, each run of a subagent or a monitor, and each request."""

from nursery_guard._util.exports import publish
from nursery_guard._util.extras import require

try:
    from nursery_guard._observe.otel.observer import SpanObserver
except ImportError:
    require("opentelemetry", extra="otel")
    require("opentelemetry.trace", extra="otel")  # other packages share the namespace
    raise

__all__ = ["SpanObserver"]

publish(__name__)
