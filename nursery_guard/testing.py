"""The tools with which the library tests itself, for testing your own trees."""

from nursery_guard._testing.assertions import DeadlockDetected, assert_no_leaks, detect_deadlock
from nursery_guard._testing.counterexample import NaiveSupervisor, two_parents
from nursery_guard._testing.play import play
from nursery_guard._testing.schedules import run_seeded, run_seeds
from nursery_guard._testing.scripted import ModelRequest, ScriptedModel
from nursery_guard._testing.steps import Call, Cut, Hang, HttpError, Reply
from nursery_guard._testing.trees import Fault, InjectedError, Node, faults, trees
from nursery_guard._util.exports import publish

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
