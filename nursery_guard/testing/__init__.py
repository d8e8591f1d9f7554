"""The tools with which the library tests itself, for testing your own trees."""

from nursery_guard._util.exports import publish
from nursery_guard.testing._checks import DeadlockDetected, assert_no_leaks, detect_deadlock
from nursery_guard.testing._counterexample import NaiveSupervisor, two_parents
from nursery_guard.testing._play import play
from nursery_guard.testing._schedules import run_seeded, run_seeds
from nursery_guard.testing._scripted import ModelRequest, ScriptedModel
from nursery_guard.testing._steps import Call, Cut, Hang, HttpError, Reply
from nursery_guard.testing._trees import Fault, InjectedError, Node, faults, trees

__all__ = [
    "Call",
    "Cut",
    "DeadlockDetected",
    "Fault",
    "Hang",
    "HttpError",
    "InjectedError",
    "ModelRequest",
    "NaiveSupervisor",
    "Node",
    "Reply",
    "ScriptedModel",
    "assert_no_leaks",
    "detect_deadlock",
    "faults",
    "play",
    "run_seeded",
    "run_seeds",
    "trees",
    "two_parents",
]

publish(__name__)
