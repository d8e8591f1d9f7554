"""Every dollar: prices, the meter that all model requests pass, its clients and its relay."""

from nursery_guard._metering.journal.replaying import JournaledRequest, name_sample
from nursery_guard._metering.prices import Tokens
from nursery_guard._metering.provider_failures import (
    ATTEMPTS,
    BAD_REQUEST,
    OUTAGES,
    REFUSALS,
    Failure,
    FailureKind,
    error_fields,
)
from nursery_guard._metering.refusals import CODE as REFUSAL_CODE
from nursery_guard._metering.refusals import _last_refusal as last_refusal
from nursery_guard._metering.refusals import as_refusal
from nursery_guard._metering.settings import has_dollar_cap, meter_of, set_meter, with_settings

__all__ = [
    "ATTEMPTS",
    "BAD_REQUEST",
    "OUTAGES",
    "REFUSALS",
    "REFUSAL_CODE",
    "Failure",
    "FailureKind",
    "JournaledRequest",
    "Tokens",
    "as_refusal",
    "error_fields",
    "has_dollar_cap",
    "last_refusal",
    "meter_of",
    "name_sample",
    "set_meter",
    "with_settings",
]
