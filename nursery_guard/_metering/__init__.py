"""Every dollar: prices, the meter that all model requests pass, its clients and its relay."""

from nursery_guard._metering.apis import CHAT, LEAST_THINKING
from nursery_guard._metering.connections import (
    Network,
    Upload,
    connections_of,
    other_origin,
    past_own_relay,
)
from nursery_guard._metering.frames import FrameSplitter, data_of
from nursery_guard._metering.meter_error import MeterError
from nursery_guard._metering.metered_model import look_up
from nursery_guard._metering.metered_request import Attempt, MeteredRequest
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
from nursery_guard._metering.quotes import ModelCall, size_of
from nursery_guard._metering.receiver import LAST_EVENTS, LONGEST_SILENCE, error_body
from nursery_guard._metering.refusals import CODE as REFUSAL_CODE
from nursery_guard._metering.refusals import as_refusal, last_refusal
from nursery_guard._metering.settings import (
    Meter,
    has_dollar_cap,
    meter_of,
    name_sample,
    new_meter,
    open_meter,
    set_meter,
    with_settings,
)
from nursery_guard._metering.transcriber import Transcriber, with_content
from nursery_guard._metering.transcripts import events_of

__all__ = [
    "ATTEMPTS",
    "BAD_REQUEST",
    "CHAT",
    "LAST_EVENTS",
    "LEAST_THINKING",
    "LONGEST_SILENCE",
    "OUTAGES",
    "REFUSALS",
    "REFUSAL_CODE",
    "Attempt",
    "Failure",
    "FailureKind",
    "FrameSplitter",
    "Meter",
    "MeterError",
    "MeteredRequest",
    "ModelCall",
    "Network",
    "Tokens",
    "Transcriber",
    "Upload",
    "as_refusal",
    "connections_of",
    "data_of",
    "error_body",
    "error_fields",
    "events_of",
    "has_dollar_cap",
    "last_refusal",
    "look_up",
    "meter_of",
    "name_sample",
    "new_meter",
    "open_meter",
    "other_origin",
    "past_own_relay",
    "set_meter",
    "size_of",
    "with_content",
    "with_settings",
]
