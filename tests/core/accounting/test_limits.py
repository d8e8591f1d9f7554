import pickle

import attrs
import pytest

import nursery_guard as ng
from nursery_guard import Limits


def test_defaults():
    assert attrs.astuple(Limits()) == (5, 200, 8, None, 3)


@pytest.mark.parametrize("name", ["depth", "tree", "breadth", "live", "monitors"])
@pytest.mark.parametrize(
    ("value", "error"),
    [(0, ValueError), (-1, ValueError), (True, TypeError), (2.5, TypeError), ("3", TypeError)],
)
def test_misuse_names_the_argument(name, value, error):
    with pytest.raises(error, match=f"^{name} must be"):
        Limits(**{name: value})


def test_depth_is_bounded_and_cannot_be_switched_off():
    assert [Limits(depth=depth).depth for depth in (1, 10)] == [1, 10]
    with pytest.raises(ValueError, match="depth must be from 1 to 10, not 11"):
        Limits(depth=11)
    with pytest.raises(TypeError, match="depth"):
        Limits(depth=None)


def test_frozen_and_keyword_only():
    with pytest.raises(TypeError):
        Limits(3)
    with pytest.raises(AttributeError):
        Limits().breadth = 1


@pytest.mark.parametrize(
    "error",
    [
        ng.DepthLimitError(spawner_id="r", depth=3, limit=3),
        ng.TreeLimitError(spawner_id="r", started=9, limit=9),
        ng.SubagentConcurrencyError(
            gate="live", spawner_id="r", running=2, limit=2, retryable=False
        ),
        ng.SubagentCancelledError("gone", partial=[1]),
        ng.SessionClosedError("closed"),
        ng.ResumeError("not yours"),
        ng.DeadlockError("never"),
    ],
)
def test_errors_pickle(error):
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, ng.NurseryGuardError)
    assert (type(copy), vars(copy)) == (type(error), vars(error))
    assert copy.message == str(copy) == str(error)


def test_errors_can_be_made_by_a_test_double():
    assert ng.SubagentTimeoutError(message="late").message == "late"
    assert "no level may be added" in ng.DepthLimitError(spawner_id="r", depth=3, limit=3).message
