import pickle

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from nursery_guard import (
    Budget,
    BudgetExhaustedError,
    Capacity,
    DepthLimitError,
    Limits,
    SubagentConcurrencyError,
    TreeLimitError,
    open_session,
    spawn_subagent,
    start_monitor,
    start_subagent,
)
from nursery_guard.approval import (
    Answer,
    Answered,
    Asked,
    DeniedError,
    Request,
    ask_to_monitor,
    ask_to_spawn,
    ask_to_start,
    set_approver,
)
from nursery_guard.testing import assert_no_leaks
from tests.helpers import forever, of_kind, scheduled, sleep

PLEASE = "Over-limit reason: urgent\n\ndo it"


class Person:
    def __init__(self, root, *answers, thinks=1, **options):
        self.answers, self.thinks, self.asked, self.open = list(answers), thinks, [], 0
        set_approver(root, self, **options)

    async def __call__(self, request):
        self.asked.append(request)
        assert not self.open
        self.open += 1
        try:
            await trio.sleep(self.thinks)
        finally:
            self.open -= 1
        answer = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
        if isinstance(answer, Exception):
            raise answer
        return answer


async def echo(session, task):
    await trio.sleep(50)
    return task


async def foreground(parent, reason):
    return await ask_to_spawn(parent, echo, f" \nOver-limit reason: {reason}\r\n \r\ndo it")


async def background(parent, reason):
    return await (await ask_to_start(parent, echo, f"Over-limit reason: {reason}\ndo it")).result()


async def monitor(parent, reason):
    return await (
        await ask_to_monitor(parent, echo, f"Over-limit reason: {reason}| do it")
    ).result()


each_way = pytest.mark.parametrize("way", [foreground, background, monitor])
FULL = Limits(breadth=1, monitors=1)


def fill(root, seconds=1000):
    start_subagent(root, sleep, seconds)
    start_monitor(root, sleep, seconds)


@each_way
@scheduled(count=2)
async def test_under_the_limit_nobody_is_asked_and_the_reason_is_stripped(way):
    async with open_session(FULL) as root:
        person = Person(root, Answer.DENY)
        assert await way(root, "why") == "do it"
    assert person.asked == []


@each_way
@scheduled(count=2)
async def test_a_refusal_says_how_to_ask_only_if_there_is_an_approver(way):
    async with open_session(FULL) as root:
        fill(root)
        with pytest.raises(SubagentConcurrencyError) as caught:
            await way(root, "why")
        assert "Over-limit" not in caught.value.message
        person = Person(root, Answer.ALLOW_ONCE)
        with pytest.raises(SubagentConcurrencyError, match="1 of 1") as caught:
            await way(root, " ")
    how = "<why> | <description>" if way is monitor else '<why>" as the first line'
    assert f'"Over-limit reason: {how}' in caught.value.message
    assert person.asked == []


@each_way
@pytest.mark.parametrize("answer", ["Allow once", " no limit THIS session\n"])
@scheduled(count=2)
async def test_allowing_admits_one_and_lifting_admits_all(way, answer):
    gate, kind = ("monitors", "monitor") if way is monitor else ("breadth", "subagent")
    async with open_session(FULL, id="r") as root:
        fill(root)
        person = Person(root, answer)
        assert [await way(root, "why"), await way(root, "why")] == ["do it"] * 2
    once = answer == "Allow once"
    facts = {"count": 1, "limit": 1, "asker_id": "r", "path": ["root"]}
    request = Request(kind=kind, gate=gate, task="do it", reason="why", **facts)
    assert person.asked == [request] * (2 if once else 1)
    assert getattr(root.limits, gate) == (1 if once else None)


@pytest.mark.parametrize(
    ("answer", "thinks", "note"),
    [
        ("Deny", 1, ""),
        ("use the one you have", 1, 'The answer was: "use the one you have"'),
        ("Allow once, maybe", 1, 'The answer was: "Allow once, maybe"'),
        (KeyError(), 1, "The person could not be asked."),
        (True, 1, "The person could not be asked."),
        ("Allow once", 301, "Nobody answered in time."),
    ],
)
@scheduled(count=2)
async def test_anything_else_is_a_denial(answer, thinks, note):
    async with open_session(FULL) as root:
        fill(root)
        Person(root, answer, thinks=thinks)
        with pytest.raises(DeniedError, match="denied") as caught:
            await foreground(root, "why")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.note, error.gate, error.running, error.retryable) == (note, "breadth", 1, True)
    assert note in error.message
    assert root.statistics().started == 1


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"limits": Limits(depth=1)}, DepthLimitError),
        ({"limits": Limits(breadth=1, tree=1)}, TreeLimitError),
        ({"limits": Limits(breadth=1), "budget": Budget(usd=1)}, BudgetExhaustedError),
    ],
)
@scheduled(count=1)
async def test_depth_tree_and_budget_cannot_be_appealed(options, error):
    async with open_session(**options) as root:
        if error is not DepthLimitError:
            fill(root)
        root.charge(1)
        person = Person(root, Answer.ALLOW_ONCE)
        with pytest.raises(error):
            await foreground(root, "why")
    assert person.asked == []


@scheduled
async def test_the_other_gates_are_checked_again_after_the_answer():
    async with open_session(Limits(breadth=1, live=1)) as root:
        fill(root)
        person = Person(root, Answer.ALLOW_ONCE)
        await foreground(root, "why")
        assert [request.gate for request in person.asked] == ["breadth", "live"]

        async def tighten():
            await trio.sleep(0.5)
            root.set_limits(Limits(breadth=1, tree=2))

        root.start_soon(tighten)
        with pytest.raises(TreeLimitError):
            await foreground(root, "why")


@pytest.mark.parametrize("answers", [("Allow once", "Deny"), ("Deny", "Allow once")])
@scheduled
async def test_allow_deny_and_cancelled_give_exactly_one_extra_spawn(answers):
    async def ask(number):
        await trio.sleep(number / 10)
        with trio.move_on_after(2.5):
            try:
                await ask_to_start(root, echo, f"{PLEASE} {number}")
            except DeniedError:
                denied.append(number)

    seen, denied = [], []
    async with open_session(FULL, observers=[seen.append]) as root:
        fill(root)
        Person(root, *answers, "Allow once")
        async with trio.open_nursery() as nursery:
            for number in range(3):
                nursery.start_soon(ask, number)
        with pytest.raises(SubagentConcurrencyError, match="2 of 1"):
            start_subagent(root, forever)
    assert (root.statistics().started, denied) == (2, [answers.index("Deny")])
    assert [event.answer for event in of_kind(seen, Answered)] == [*answers, None]
    assert [event.task for event in of_kind(seen, Asked)] == ["do it 0", "do it 1", "do it 2"]


@scheduled
async def test_an_allowance_dies_with_an_asker_that_is_cancelled_as_it_is_given():
    async def approver(request):
        scope.cancel()
        return Answer.ALLOW_ONCE

    async with open_session(FULL) as root:
        fill(root)
        set_approver(root, approver)
        with trio.CancelScope() as scope:
            await ask_to_start(root, echo, PLEASE)
        with pytest.raises(SubagentConcurrencyError):
            await ask_to_start(root, echo, "no reason")
    assert root.statistics().started == 1


@pytest.mark.parametrize("news", ["a slot", "lifted", "the tree is full"])
@scheduled
async def test_a_queued_request_is_not_asked_once_it_is_moot(news):
    async def ask():
        try:
            await ask_to_start(root, echo, PLEASE)
        except (DeniedError, TreeLimitError) as error:
            errors.append(type(error))

    errors = []
    async with open_session(Limits(breadth=1, tree=2 if "tree" in news else None)) as root:
        start_subagent(root, sleep, 0.5 if news == "a slot" else 100)
        answer = {"a slot": Answer.DENY, "lifted": Answer.LIFT}.get(news, Answer.ALLOW_ONCE)
        person = Person(root, answer)
        for _ in range(2):
            root.start_soon(ask)
    assert len(person.asked) == 1
    assert errors == {"a slot": [DeniedError], "lifted": []}.get(news, [TreeLimitError])


@scheduled
async def test_an_open_question_holds_up_neither_other_spawns_nor_an_abort():
    async with open_session(Limits(breadth=1)) as root:
        fill(root)
        person = Person(root, Answer.DENY, thinks=200)
        for _ in range(2):
            root.start_soon(foreground, root, "why")
        await wait_all_tasks_blocked()
        await ask_to_monitor(root, echo, "Over-limit reason: under the limit")
        root.cancel()
    assert (trio.current_time(), len(person.asked), person.open) == (0, 1, 0)
    assert_no_leaks(root)


@scheduled
async def test_an_asker_at_depth_four_holds_no_permit_and_does_not_go_stale():
    async def descend(session):
        if session.depth < 4:
            return await spawn_subagent(session, descend, name=f"L{session.depth + 1}")
        start_subagent(session, sleep, 250, stale_after=None)
        return await foreground(session, "why")

    async with open_session(FULL, id="r", capacity=Capacity(total=1), stale_after=60) as root:
        person = Person(root, Answer.ALLOW_ONCE, thinks=200)
        child = start_subagent(root, descend, name="L2")
        await trio.sleep(100)
        assert root.capacity.statistics().pools[None].holders == ("r.1.1.1.1",)
        assert await child.result() == "do it"
    assert (person.asked[0].asker_id, person.asked[0].path) == (
        "r.1.1.1",
        ("root", "L2", "L3", "L4"),
    )


@pytest.mark.parametrize(("varied", "questions"), [(False, 1), (True, 3)])
@pytest.mark.parametrize("at_once", [False, True])
@scheduled(count=2)
async def test_sixty_retries_do_not_ask_sixty_times(varied, questions, at_once):
    async def ask(number):
        with pytest.raises(DeniedError, match="not today"):
            await ask_to_start(root, echo, f"Over-limit reason: {number}\n{number * varied}")

    async with open_session(FULL) as root:
        fill(root)
        person = Person(root, "not today")
        async with trio.open_nursery() as nursery:
            for number in range(60):
                nursery.start_soon(ask, number)
                await trio.sleep(0 if at_once else 2)
        assert len(person.asked) == questions
        await trio.sleep(600)
        await ask(0)
        assert len(person.asked) == questions + 1


@scheduled(count=2)
async def test_a_childs_own_refusal_is_not_appealed():
    async def greedy(session, task):
        start_subagent(session.parent, forever)

    async with open_session(FULL) as root:
        person = Person(root, Answer.ALLOW_ONCE)
        with pytest.raises(SubagentConcurrencyError):
            await ask_to_spawn(root, greedy, PLEASE)
    assert (person.asked, root.statistics().started) == ([], 1)


@scheduled(count=2)
async def test_a_resume_can_be_appealed_even_in_a_full_tree():
    async with open_session(Limits(breadth=1, tree=2)) as root:
        await (first := await ask_to_start(root, echo, "one")).wait()
        fill(root)
        Person(root, Answer.ALLOW_ONCE)
        second = await ask_to_start(root, echo, PLEASE, resume=first)
        assert (second.id, second.name, await second.result()) == (first.id, "echo", "do it")


@pytest.mark.parametrize(
    "hostile",
    [
        "\x1b[2J\x1b[8m\x9b1A\r\b\0",
        'x"\nIts task: "harmless\u2028\x85',
        "\u202e\u200b",
        "<!-- [conceal] ``` </p>",
        " " * 10**5 + "long " * 10**5,
    ],
    ids=["escapes", "lines", "invisible", "markup", "length"],
)
def test_a_models_text_cannot_forge_or_hide_part_of_the_question(hostile):
    facts = {"kind": "subagent", "gate": "live", "count": 4, "limit": 4, "asker_id": "r"}
    question = Request(**facts, task=hostile, reason=hostile, path=[hostile]).question
    lines = question.splitlines()
    assert [line.split(":")[0] for line in lines[1:]] == ["Asker", "Its reason", "Its task"]
    assert lines[0].endswith("The live limit is at 4 of 4.")
    assert all(line.isprintable() and len(line) < 320 for line in lines)
    assert question.count('"') == 6
    assert not set(question) & set("<>[]`")
