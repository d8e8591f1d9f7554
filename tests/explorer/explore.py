"""Run a small scenario in every task order, with a cancel injected after every step.

Trio runs its runnable tasks in batches, and may order each batch as it likes. A run is then a list
of choices: which task goes next in a batch, and after each step, whether one of the scenario's
cancels fires now. At most one fires in a run. The search goes through those lists depth first, and
starts the scenario afresh for each, so the scenario must depend on nothing else.
"""

import attrs
import trio
import trio.testing

from nursery_guard._testing.trio_internals import require_known_trio, task_order
from nursery_guard.testing import detect_deadlock


@attrs.frozen
class Exploration:
    runs: int
    complete: bool
    """Every order was run: neither the bound nor a failure ended the search."""
    outcomes: frozenset
    """What the scenario returned, over all the runs."""
    error: BaseException | None = None
    order: tuple[int, ...] | None = None
    """The choices that led to `error`, for `replay`."""

    def __str__(self):
        if self.error is not None:
            return f"run {self.runs:,} raised {self.error!r}: replay(scenario, {self.order})"
        return f"{self.runs:,} runs, {'complete' if self.complete else 'stopped at the bound'}"


class NotRepeatable(Exception):
    """The same choices led somewhere else."""


def explore(scenario, *, bound):
    """Run `await scenario(cancels)` up to `bound` times. It puts functions in that list to fire."""
    require_known_trio()
    outcomes, path = set(), []
    for runs in range(1, bound + 1):
        run = _Run([taken for taken, _ in path])
        try:
            outcomes.add(run.play(scenario))
        except Exception as error:
            order = tuple(taken for taken, _ in run.path)
            return Exploration(runs, False, frozenset(outcomes), error, order)
        if run.path[: len(path)] != path:
            raise NotRepeatable(f"run {runs} did not follow {path}")
        path = run.path
        while path and path[-1][0] + 1 == path[-1][1]:
            path.pop()
        if not path:
            return Exploration(runs, True, frozenset(outcomes))
        path[-1] = path[-1][0] + 1, path[-1][1]
    return Exploration(bound, False, frozenset(outcomes))


def replay(scenario, order):
    return _Run(order).play(scenario)


class _Run(trio.abc.Instrument):
    def __init__(self, order):
        self.order = iter(order)
        self.path = []
        """Each choice: the option taken, and how many there were."""
        self.cancels, self.fired, self.error = [], False, None
        self.ours = set()
        """Trio's own tasks and the deadlock watch are left out, since nothing depends on them."""

    def choose(self, options):
        if options == 1:
            return 0
        self.path.append((next(self.order, 0) % options, options))
        return self.path[-1][0]

    def play(self, scenario):
        async def main():
            async with detect_deadlock():
                self.ours.add(trio.lowlevel.current_task())
                try:
                    return await scenario(self.cancels)
                finally:
                    self.ours.clear()

        clock = trio.testing.MockClock(autojump_threshold=0)
        with task_order(self.arrange):
            try:
                return trio.run(main, clock=clock, instruments=[self])
            finally:
                if self.error is not None:
                    raise self.error

    def arrange(self, batch):
        left = [task for task in batch if task in self.ours]
        batch[:] = [task for task in batch if task not in self.ours]
        while left:
            batch.append(left.pop(self.choose(len(left))))

    def task_spawned(self, task):
        if self.ours:
            self.ours.add(task)

    def after_task_step(self, task):
        if task in self.ours and not self.fired and (pick := self.choose(1 + len(self.cancels))):
            self.fired = True
            try:
                self.cancels[pick - 1]()
            except Exception as error:  # trio would only log it
                self.error = error
