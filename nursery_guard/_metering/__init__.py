"""Every dollar: prices, the meter that all model requests pass, its clients and its relay."""

from nursery_guard._metering.provider_failures import (
    ATTEMPTS,
    BAD_REQUEST,
    OUTAGES,
    REFUSALS,
    Failure,
    FailureKind,
    error_fields,
)

__all__ = [
    "ATTEMPTS",
    "BAD_REQUEST",
    "OUTAGES",
    "REFUSALS",
    "Failure",
    "FailureKind",
    "error_fields",
]
