"""The code behind `nursery_guard.otel`."""
