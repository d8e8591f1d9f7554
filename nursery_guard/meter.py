"""Charge any SDK, framework or program what its provider bills, and keep it to its budget."""

from nursery_guard._metering.clients import async_client, client
from nursery_guard._metering.meter_error import MeterError
from nursery_guard._metering.relay import open_relay
from nursery_guard._metering.settings import Meter, open_meter
from nursery_guard._util.exports import publish

__all__ = ["Meter", "MeterError", "async_client", "client", "open_meter", "open_relay"]

publish(__name__)
