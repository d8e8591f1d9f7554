"""Caps, rates and budgets that bind every model request, in one process or in many."""

from nursery_guard._util.exports import publish
from nursery_guard.quota._error import QuotaError
from nursery_guard.quota._quota import Quota, open_quota
from nursery_guard.quota._rate import Rate
from nursery_guard.quota._statistics import QuotaStatistics, RateStatistics

__all__ = ["Quota", "QuotaError", "QuotaStatistics", "Rate", "RateStatistics", "open_quota"]

publish(__name__)
