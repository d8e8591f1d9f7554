"""Caps, rates and budgets that bind every model request, in one process or in many."""

from nursery_guard._policy.quota.backend import QuotaError
from nursery_guard._policy.quota.quota import Quota, open_quota
from nursery_guard._policy.quota.rate import Rate
from nursery_guard._policy.quota.statistics import QuotaStatistics, RateStatistics
from nursery_guard._util.exports import publish

__all__ = ["Quota", "QuotaError", "QuotaStatistics", "Rate", "RateStatistics", "open_quota"]

publish(__name__)
