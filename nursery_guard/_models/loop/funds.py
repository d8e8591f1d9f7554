"""How one run pays for its requests."""

import attrs

from nursery_guard import BudgetExhaustedError, Savings, Session, SessionLocal, Usage
from nursery_guard._metering import Attempt, Meter, meter_of, with_settings
from nursery_guard.config import Config
from nursery_guard.quota import Quota

_meters = SessionLocal[dict[object, Meter]]("the meters of loops", factory=lambda root: {})


@attrs.define
class Funds:
    meter: Meter
    savings: Savings | None = None
    """What is kept back for a last turn, if a soft budget allows one."""
    spent: Usage = attrs.Factory(Usage)
    shortfall: BudgetExhaustedError | None = None
    """Set if the latest reply was cut at a cap that the meter had lowered for this reason."""

    def count(self, ended: Attempt) -> None:
        tokens = ended.tokens.input + ended.tokens.output
        self.spent = Usage(self.spent.usd + (ended.usd or 0), self.spent.tokens + tokens)


def funds_for(session: Session, config: Config, quota: Quota | None) -> Funds:
    """Runs with equal settings share a meter, so what it learns of a model lasts for the tree."""
    outer, meters = meter_of(session), _meters.get(session.root)
    settings = (outer, quota, *config.prices.items(), *config.providers.items())
    if settings not in meters:
        meters[settings] = with_settings(outer, config, quota)
    return Funds(meters[settings])
