"""Run an experiment: one function over many items, with a tree and a row of costs for each."""

from nursery_guard._app.sweeps.from_trio import sweep
from nursery_guard._app.sweeps.tally import Row
from nursery_guard._util.exports import publish

__all__ = ["Row", "sweep"]

publish(__name__)
