"""The timeline page, in a real browser."""

import contextlib
import re

import pytest
import trio
from playwright.sync_api import expect, sync_playwright

from docs.timeline_picture import BROWSER, launch, survey
from nursery_guard import (
    Capacity,
    Limits,
    SpawnRefusedError,
    State,
    events,
    open_session,
    resume_subagent,
    spawn_subagent,
    start_monitor,
    start_subagent,
)
from nursery_guard._observe.views.chain import critical_chain
from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.timeline import render
from nursery_guard.testing import run_seeded
from tests.helpers import fail, forever, sleep, slow_cleanup
from tests.observe.views import admitted, folded, history_of, opened, waits_behind_a_hog
from tests.observe.views.test_costs import four_runs, spend

pytestmark = pytest.mark.integration

HOSTILE = [
    "</script><script>document.title = 'taken'</script>",
    "<!--<script>",
    "<img src=x.png onerror=\"document.title = 'taken'\">",
    "</title></h1></style>&amp; $data ${script}",
]


@pytest.fixture(scope="module")
def tab():
    if BROWSER is None:
        pytest.skip("no Chromium on the PATH")
    with sync_playwright() as playwright, launch(playwright) as browser:
        yield browser.new_page()


@pytest.fixture
def show(tab, tmp_path):
    """Open a history. Afterwards, there must have been no error and no other request."""
    path, problems, requests = tmp_path / "timeline.html", [], set()
    listeners = {
        "console": lambda message: problems.append(message.text),
        "pageerror": lambda error: problems.append(error.stack),
        "request": lambda request: requests.add(request.url),
    }

    def show(history, title="trace.jsonl", notes=(), width=1000, height=600):
        trees = history if isinstance(history, list) else [history]
        path.write_text(render(trees, title, notes), encoding="utf-8")
        tab.set_viewport_size({"width": width, "height": height})
        tab.goto("about:blank")
        tab.goto(path.as_uri())
        return tab

    show.problems = problems
    for name, listener in listeners.items():
        tab.on(name, listener)
    yield show
    tab.emulate_media(color_scheme="light")
    for name, listener in listeners.items():
        tab.remove_listener(name, listener)
    assert (problems, requests) == ([], {path.as_uri()})


def names(page):
    return page.locator(".row .name").all_text_contents()


def row(page, name):
    return page.locator(".row", has=page.get_by_text(name, exact=True))


def point_at(page, line, share):
    """Move the pointer to a share of the time in view."""
    box = line.locator("canvas").bounding_box()
    page.mouse.move(box["x"] + 10 + share * (box["width"] - 32), box["y"] + box["height"] / 2)


def press(page, *keys):
    page.focus("#rows")
    for key in keys:
        page.keyboard.press(key)


def facts(page):
    terms, values = (page.locator(f"#details {tag}").all_text_contents() for tag in ("dt", "dd"))
    return dict(zip(terms, values, strict=True))


def painted(line):
    """The share of the bar that has each state's colour, from left to right."""
    return line.locator("canvas").evaluate("""(canvas) => {
        const copy = new OffscreenCanvas(canvas.width, 1).getContext("2d");
        copy.drawImage(canvas, 0, -canvas.height / 2);
        const { data } = copy.getImageData(0, 0, canvas.width, 1);
        const widths = {};
        const style = getComputedStyle(canvas);
        const states = new Map(["queued", "running", "waiting", "stopping"].map(
            (name) => [style.getPropertyValue("--" + name), name]));
        for (let x = 0; x < canvas.width; x++) {
            const bytes = [...data.slice(4 * x, 4 * x + 3)];
            const hex = "#" + bytes.map((byte) => byte.toString(16).padStart(2, "0")).join("");
            const state = states.get(hex);
            if (state) widths[state] = (widths[state] ?? 0) + 1 / (canvas.width - 32);
        }
        return Object.entries(widths).map(([state, share]) => `${state} ${share.toFixed(1)}`);
    }""")


def soon_painted(line, shares):
    """For changes that the browser hands to the page in its own time."""
    return any(painted(line) == shares for _ in range(500))


def test_each_state_is_painted_for_its_share_of_the_time_in_view(show):
    async def phases(session):
        await trio.sleep(2)
        async with session.waiting():
            await slow_cleanup(session, 4)

    async def body(root):
        start_subagent(root, sleep, 1)
        start_subagent(root, phases, timeout=5, name="phases")

    page = show(history_of(body, capacity=Capacity(total=1)))
    line, whole = row(page, "phases"), ["queued 0.1", "running 0.2", "waiting 0.3", "stopping 0.4"]
    assert painted(line) == whole
    press(page, "+")
    assert painted(line) == ["running 0.1", "waiting 0.6", "stopping 0.3"]
    point_at(page, line, 0.1)
    page.mouse.down()
    point_at(page, line, 0.9)
    page.mouse.up()
    assert painted(line) == ["queued 0.2", "running 0.4", "waiting 0.4"]
    press(page, "0")
    point_at(page, line, 1)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -200)
    page.keyboard.up("Control")
    assert soon_painted(line, ["waiting 0.2", "stopping 0.8"])
    press(page, "0")
    page.emulate_media(color_scheme="dark")
    assert soon_painted(line, whole)


def test_a_chart_is_shaded_while_its_count_is_at_the_limit_of_the_moment(show):
    async def body(root):
        start_subagent(root, sleep, 4)
        await trio.sleep(1)
        root.set_limits(Limits(live=1))
        await trio.sleep(1)
        root.set_limits(Limits(live=None))

    chart = show(history_of(body, Limits(live=2))).locator(".chart", has_text="Live")
    assert chart.locator("small").text_content() == "peak 1 · live limit 2 → 1 → ∞"
    reddish = chart.locator("canvas").evaluate("""(canvas) => [1, 3, 5].map((eighths) => {
        const copy = new OffscreenCanvas(1, 1).getContext("2d");
        copy.drawImage(canvas, -Math.round(canvas.width * eighths / 8), 3 - canvas.height);
        const [red, , blue] = copy.getImageData(0, 0, 1, 1).data;
        return red > blue;
    })""")
    assert reddish == [False, True, False]


def test_hovering_tells_of_a_row_a_refusal_or_an_instant(show):
    async def lead(session):
        session.charge(tokens=1200, usd=0.5)
        await trio.sleep(2)
        child = start_subagent(session, spend)
        with contextlib.suppress(SpawnRefusedError):
            start_subagent(session, sleep, name="one too many")
        await child.wait()
        raise ValueError("no luck")

    async def spend(session):
        session.charge(tokens=300)
        await trio.sleep(118)

    async def body(root):
        with contextlib.suppress(ValueError):
            await spawn_subagent(root, lead, name="lead", model="acme/large")

    page = show(history_of(body, Limits(breadth=1)))
    assert page.inner_text("#totals") == (
        "2m · 2 subagents · 1 failed · 1 refusal · 1,500 tokens, $0.5000"
    )
    point_at(page, row(page, "lead"), 0.5)
    assert facts(page) == {
        "id": "root.1",
        "model": "acme/large",
        "start": "0s",
        "end": "failed after 2m",
        "running": "2s",
        "waiting": "1m 58s",
        "critical chain": "2s",
        "own usage": "1,200 tokens, $0.5000",
        "subtree usage": "1,500 tokens, $0.5000",
        "refusals": "1 by breadth",
    }
    assert "ValueError: no luck" in page.inner_text("#details")
    point_at(page, row(page, "lead"), 2 / 120)
    assert re.match(
        r"1 refusal at 2s\s+Refused one too many: Breadth limit", page.inner_text("#details")
    )
    point_at(page, page.locator(".chart").first, 0.5)
    assert facts(page) == {
        "Working": "1",
        "Live": "2",
        "Widest spawner": "1 of 1",
        "Started": "2 of 200",
        "Dollars spent": "$0.5000",
    }
    page.mouse.move(0, 0)
    assert page.is_hidden("#details")


def test_rows_fold_by_pointer_and_keyboard_and_filter_with_their_ancestors(show):
    page = show(run_seeded(survey, seed=0), width=400, height=800)
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    page.click("#fold")
    top = ["root", "plan", "tidal power", "wave power", "offshore wind", "storage", "write report"]
    assert names(page) == top
    assert "+3" in row(page, "storage").inner_text()
    row(page, "write report").locator(".label").click()
    assert names(page) == [*top, "check figures", "check citations"]
    press(page, "ArrowDown", "ArrowLeft", "ArrowLeft", "ArrowUp", "ArrowRight")
    assert names(page) == [*top[:-1], "pumped hydro", "flow batteries", "hydrogen", top[-1]]
    press(page, "Home", " ")
    assert names(page) == ["root"]

    page.fill("#filter", "GRID")
    assert names(page) == ["root", "offshore wind", "grid links"]
    page.fill("#filter", "failed")
    assert names(page) == ["root", "tidal power", "lagoon plans", "offshore wind", "grid links"]
    page.fill("#filter", "no such thing")
    press(page, "ArrowDown")
    assert page.inner_text("#shown") == "0 of 26 rows"
    page.fill("#filter", "")
    page.check("#chain")
    chain = critical_chain(run_seeded(survey, seed=0))
    assert sorted(names(page)) == sorted(link.name for link in chain.rows)
    assert 5 < len(chain.rows) < 15


def test_text_from_a_trace_stays_text(show):
    async def body(root):
        for text in [*HOSTILE, "a\u2028b\ud800c\u202ed", "W" * 100_000]:
            with contextlib.suppress(ValueError):
                await spawn_subagent(root, fail, ValueError(text), name=text, model=text)
        with contextlib.suppress(SpawnRefusedError):
            start_subagent(root, sleep, name=HOSTILE[2])

    title = " ".join(HOSTILE)
    page = show(history_of(body, Limits(tree=6)), title + "\ud800", notes=HOSTILE)
    assert names(page) == ["root", *HOSTILE, r"a b\ud800c\u202ed", "W" * 199 + "…"]
    assert page.locator("#notes li").all_text_contents() == HOSTILE
    press(page, "Home")
    assert f"Refused {HOSTILE[2]}:" in page.inner_text("#details")
    for text in HOSTILE:
        press(page, "ArrowDown")
        assert page.locator("#details p").text_content() == f"ValueError: {text}"
    assert page.title() == page.text_content("h1") == title + r"\ud800"
    assert page.locator("img, script").count() == 2
    assert page.evaluate("document.documentElement.scrollWidth") == 1000


def test_the_pages_policy_forbids_requests_and_other_scripts(show):
    page = show(History())
    broken = page.evaluate("""new Promise((resolve) => {
        const seen = [];
        document.onsecuritypolicyviolation = (event) => {
            if (seen.push(event.effectiveDirective) === 2) resolve(seen.sort());
        };
        setTimeout(resolve, 10000, seen);
        document.body.append(Object.assign(document.createElement("script"), { text: "1" }));
        fetch("data:,").catch(() => {});
    })""")
    assert broken == ["connect-src", "script-src-elem"]
    page.reload()
    show.problems.clear()


def test_ten_thousand_rows_and_thousands_of_refusals_take_few_elements(show):
    history = folded(opened())
    for number in range(10_000):
        parent = "root" if number % 100 == 0 else str(number // 100 * 100)
        history(admitted(str(number), parent, number))
    for number in range(5000):
        refusal = {"gate": "tree", "count": 1, "limit": 1, "retryable": False}
        history(
            events.Refused(session_id="root", time=number, name="x", message=f"{number}", **refusal)
        )
    page = show(history)
    point_at(page, row(page, "root"), 0.9)
    assert facts(page)["refusals"] == "5,000 by tree"
    assert page.locator("*").count() < 500
    page.locator("#rows").evaluate("(box) => box.scrollTop = box.scrollHeight / 2")
    expect(row(page, "job 5005")).to_be_in_viewport()
    press(page, "End")
    assert facts(page)["id"] == "9999"
    assert page.locator("*").count() < 500
    page.click("#fold")
    assert page.inner_text("#shown") == "101 of 10,001 rows"
    assert names(page)[-1] == "job 9900"


def test_an_empty_trace_says_so(show):
    page = show(History())
    press(page, "ArrowDown")
    page.click("#fold")
    assert (page.inner_text("#totals"), names(page)) == ("Nothing happened in this trace.", [])


def test_a_run_that_took_no_time_is_still_drawn(show):
    page = show(history_of(lambda root: spawn_subagent(root, sleep, 0, name="instant")))
    press(page, "End", "Enter", "End")
    assert facts(page)["end"] == "completed after 0s"
    assert painted(row(page, "instant")) == ["running 0.0"]


def test_a_broken_trace_shows_several_roots_and_unfinished_rows(show):
    waits = events.StateChanged(session_id="a", time=4, previous=State.QUEUED, state=State.WAITING)
    page = show(folded(opened(), admitted("a", "root", 1), admitted("b", "lost", 2), waits))
    assert names(page) == ["root", "job a", "job b"]
    assert painted(row(page, "job b")) == ["queued 0.5"]
    press(page, "ArrowDown")
    assert facts(page)["end"] == "unfinished (waiting) after 3s"
    page.click("#fold")
    assert names(page) == ["root", "job b"]


def test_resumed_runs_and_monitors_are_told_apart(show):
    async def body(root):
        start_monitor(root, forever, name="tail")
        resume_subagent(root, start_subagent(root, sleep, name="draft"), sleep, name="draft")

    page = show(history_of(body))
    assert page.locator(".row .label").all_text_contents() == [
        "root",
        "tailmonitor",
        "draft",
        "draftrun 2",
    ]
    assert page.inner_text("#totals") == "2s · 1 subagent · 1 resume · 1 monitor"
    assert page.locator(".chart .label").last.text_content() == "Monitorspeak 1 · monitors limit 3"


def panel(page):
    return page.inner_text("#pinned")


async def team(session, number):
    """Five workers. In team 7 one fails, and twelve more are refused at one instant."""

    async def work(worker, place):
        worker.charge(usd=(number * 7 % 11 + 1) * 1e-6, tokens=1)
        await trio.sleep(1 + place)
        if (number, place) == (7, 2):
            raise ExceptionGroup("from a nursery", [OSError("the disk is on fire")])

    workers = [start_subagent(session, work, n, name=f"worker {number}.{n}") for n in range(5)]
    for extra in range(12 * (number == 7)):
        with contextlib.suppress(SpawnRefusedError):
            start_subagent(session, sleep, name=f"extra {extra}")
    for worker in workers:
        with contextlib.suppress(ExceptionGroup):
            await worker.result()


def teams():
    async def body(root):
        for number in range(10):
            await spawn_subagent(root, team, number, name=f"team {number}")

    return history_of(body, Limits(breadth=5))


def test_refusals_that_fall_together_can_all_be_read_and_found(show):
    page = show(teams())
    page.fill("#filter", "extra 11")
    assert names(page) == ["root", "team 7"]
    point_at(page, row(page, "team 7"), 0.7)
    assert "And 4 more" in page.inner_text("#details")
    page.mouse.down()
    page.mouse.up()
    assert re.search(r"1 refusal found by the filter\s+Refused extra 11 at 35s", panel(page))
    assert all(f"extra {number} at 35s" in panel(page) for number in range(12))
    for text in "breadth limit reached", "refused":
        page.fill("#filter", text)
        assert names(page) == ["root", "team 7"]
    page.fill("#filter", "disk is on FIRE")
    assert names(page) == ["root", "team 7", "worker 7.2"]


def test_a_folded_row_shows_the_failures_and_refusals_that_it_holds(show):
    page = show(teams())
    page.click("#fold")
    assert row(page, "team 7").locator(".tag").all_text_contents() == ["+5", "1 failed"]
    assert row(page, "team 6").locator(".tag").all_text_contents() == ["+5"]
    press(page, "Home", " ")
    assert page.locator(".tag").all_text_contents() == ["+60", "1 failed", "12 refused"]


def test_details_can_be_pinned_selected_and_reached_by_keyboard_alone(show):
    page = show(teams())
    page.keyboard.press("/")
    page.keyboard.type("on fire")
    page.keyboard.press("Enter")
    page.keyboard.press("p")
    expect(page.locator("#panel")).to_be_focused()
    point_at(page, row(page, "root"), 0.2)
    error = page.locator("#pinned .trouble")
    error.click(click_count=3, position={"x": 30, "y": 8})
    assert page.evaluate("getSelection().toString()").strip() == "OSError: the disk is on fire"
    press(page, "ArrowUp")
    assert panel(page).startswith("team 7")
    page.keyboard.press("Tab")
    expect(page.locator("#panel")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.locator("#rows")).to_be_focused()
    assert page.is_hidden("#panel")


def test_the_page_lists_every_key_that_it_acts_on_and_has_a_summary(show):
    page = show(teams())
    page.keyboard.press("?")
    listed = ", ".join(page.locator("#pinned dt").all_text_contents()).split(", ")
    assert {"/", "?", "Esc", "Page Up", "End", "Space", "P", "Enter", "0", "Shift+Left"} < {*listed}
    page.click("#summary")
    assert "The chain that set the total time running 50.0s" in panel(page)


def test_cost_is_a_column_to_sort_by_and_is_never_shown_as_nothing(show):
    page = show(teams())
    page.click("#fold")
    page.click("#cost")
    assert names(page)[:4] == ["root", "team 3", "team 6", "team 9"]
    costs = page.locator(".row .cost").all_text_contents()
    assert (costs[:2], costs[-1]) == (["$0.00031", "$0.000055"], "$0.0000050")
    page.click("#cost")
    assert names(page)[:3] == ["root", "team 0", "team 1"]


def test_a_row_found_by_filter_opens_and_clearing_the_filter_keeps_the_place_and_the_folds(show):
    page = show(teams())
    row(page, "team 0").locator(".label").click()
    page.locator("#rows").evaluate("(box) => box.scrollTop = 300")
    expect(row(page, "worker 3.4")).to_be_in_viewport()
    before = row(page, "team 3").bounding_box()
    page.fill("#filter", "team 0")
    assert names(page) == ["root", "team 0"]
    page.fill("#filter", "")
    assert row(page, "team 3").bounding_box() == before
    assert page.inner_text("#shown") == "56 of 61 rows"

    page.fill("#filter", "team 4")
    row(page, "team 4").locator(".label").click()
    assert names(page) == ["root", "team 4", *(f"worker 4.{n}" for n in range(5))]
    before = row(page, "team 4").bounding_box()
    page.fill("#filter", "")
    assert row(page, "team 4").bounding_box() == before
    assert page.inner_text("#shown") == "56 of 61 rows"


def test_after_back_the_controls_and_the_rows_agree(show):
    page = show(teams())
    page.fill("#filter", "worker 7")
    page.check("#chain")
    page.click("#cost")
    page.goto("about:blank")
    page.go_back()
    expect(page.locator("#filter")).to_have_value("worker 7")
    assert page.is_checked("#chain")
    assert page.get_attribute("#cost", "aria-pressed") == "true"
    assert names(page) == ["root", "team 7", "worker 7.4"]


def test_a_failed_root_shows_in_the_header_with_its_real_cause(show):
    history = History()

    async def main():
        with contextlib.suppress(ExceptionGroup):
            async with open_session(observers=[history]), trio.open_nursery() as nursery:
                nursery.start_soon(fail, None, KeyError("api_key"), 1)

    run_seeded(main, seed=0)
    assert show(history).inner_text("#failures") == "The root failed: KeyError: 'api_key'"
    assert show(teams()).is_hidden("#failures")


def test_queueing_for_a_permit_again_is_painted_and_told_as_queued(show):
    page = show(history_of(waits_behind_a_hog, capacity=Capacity(total=1)))
    assert "queued 1.0" in painted(row(page, "lead"))
    point_at(page, row(page, "lead"), 0.5)
    assert (facts(page)["queued for its permit back"], facts(page)["waiting"]) == ("1m", "1s")
    point_at(page, row(page, "hog"), 0.5)
    assert facts(page)["critical chain"] == "1m; held the permit that lead queued for"
    point_at(page, page.locator(".chart").first, 0.5)
    assert facts(page)["Permits in all"] == "1 of 1, 1 queued"


def test_the_trees_of_a_sweep_are_told_apart_and_each_has_its_charts(show):
    async def body(root):
        child = start_subagent(root, sleep, 9, name="only")
        root.emit(events.Named(session_id=child.id, task_id="task-calm-teal-heron"))

    small, big = history_of(body), teams()
    small.label, big.label = "small", "big"
    page = show([small, big])
    assert page.inner_text("#totals").startswith("2 trees of up to 50s · 61 subagents")
    assert names(page)[:3] == ["small", "only", "big"]
    started = page.locator(".chart", has_text="Started")
    assert "peak 1 " in started.text_content()
    press(page, "ArrowDown", "ArrowDown")
    assert ("peak 60 " in started.text_content(), page.input_value("#tree")) == (True, "big")
    page.select_option("#tree", "small")
    assert "peak 1 " in started.text_content()
    page.fill("#filter", "calm-teal")
    assert page.locator(".row .model").all_text_contents() == ["", "task-calm-teal-heron"]


def test_a_retried_subagent_sorts_by_all_its_runs(show):
    async def body(root):
        start_subagent(root, spend, 2, name="once")
        await four_runs(root)

    page = show(history_of(body), width=1200)
    page.click("#cost")
    assert names(page) == ["root", *["retried"] * 4, "once"]
    assert page.locator(".row .cost").nth(1).inner_text() == "$1.0000, all runs $4.0000"
    press(page, "Home", "ArrowDown")
    assert (facts(page)["all its runs"], facts(page)["budget"]) == ("$4.0000", "$4.0000 of $4.0000")


def test_a_row_opens_to_what_it_was_asked_and_said_and_the_filter_finds_that(show, monkeypatch):
    monkeypatch.setattr(History, "wants_content", True, raising=False)

    async def work(session):
        def say(role, text):
            session.emit(events.Said(session_id=session.id, role=role, text=text))

        def request(**cost):
            sizes = {"input_tokens": 9, "cached_tokens": 0, "output_tokens": 1}
            how = {"model": "m", "attempt": 1, "status": 200, "waited": 0, "latency": 0}
            session.emit(events.Requested(session_id=session.id, **how, **sizes, **cost))

        session.emit(events.Described(session_id=session.id, description="Count herons"))
        say("user", f"How many?\n{HOSTILE[0]}")
        request(usd=0.5, replayed=True)
        say("tool_call", "count {}")
        say("tool_result", "." * 5000 + " a needle")
        request(usd=0, unpriced=True)
        say("assistant", "Seven, but one failed.")

    async def body(root):
        await spawn_subagent(root, work, name="general")
        await spawn_subagent(root, sleep, name="other")

    page = show(history_of(body))
    assert row(page, "Count herons").locator(".cost").inner_text() == "unknown"
    page.fill("#filter", "A NEEDLE")
    assert names(page) == ["root", "Count herons"]
    press(page, "End", "p")
    assert page.locator("#pinned :is(summary, h2)").all_text_contents() == [
        "Prompt",
        "Turn 1: m, 10 tokens, $0.5000, replayed",
        "Tool call",
        "Tool result",
        "Turn 2: m, 10 tokens, cost unknown",
        "Answer",
    ]
    assert f"How many?\n{HOSTILE[0]}" in panel(page)
    expect(page.locator("mark")).to_be_in_viewport()
    page.fill("#filter", "failed")
    assert (names(page), page.is_hidden("#panel")) == ([], True)
    expect(page.locator("#filter")).to_be_focused()


def test_folding_and_sorting_keep_the_chosen_row_in_view(show):
    history = folded(opened())
    for number in range(5000):
        parent = "root" if number % 10 == 0 else str(number // 10 * 10)
        history(admitted(str(number), parent, number))
        history(
            events.Charged(session_id=str(number), time=number, model=None, usd=number, tokens=1)
        )
    page = show(history)
    page.fill("#filter", "job 3456")
    press(page, "End")
    page.fill("#filter", "")
    for button, name in ("fold", 3450), ("unfold", 3456), ("cost", 3456), ("cost", 3456):
        page.click(f"#{button}")
        expect(page.locator(".current", has_text=f"job {name}")).to_be_in_viewport(ratio=0.9)


def test_the_filter_has_the_words_of_the_counts(show):
    async def throttled(session):
        with session.throttled():
            await trio.sleep(1)

    async def body(root):
        start_subagent(root, throttled, name="a")
        await trio.sleep(0.5)
        start_subagent(root, forever, timeout=1, name="b")
        with contextlib.suppress(SpawnRefusedError):
            start_subagent(root, sleep, name="c")

    page = show(history_of(body, Limits(breadth=2), capacity=Capacity(total=1)))
    found = {"failed": "b", "timed out": "b", "queued": "b", "throttled": "a", "refused": ""}
    for word, name in found.items():
        page.fill("#filter", word)
        assert names(page) == ["root", *name]


def test_a_large_sweep_opens_as_a_table_to_sort(show):
    trees = []
    for number in range(300):
        charge = events.Charged(session_id="a", time=number, model=None, usd=number % 7, tokens=1)
        trees.append(folded(opened(), admitted("a", "root", 0), charge))
        trees[-1].label = f"item {number}"
    page = show(trees, height=800)
    labels = page.locator("#trees td:first-child")
    expect(labels.nth(9)).to_be_in_viewport()
    assert page.inner_text("#shown") == "300 of 600 rows"
    for heading, first in ("Cost", "item 6"), ("Time", "item 299"), ("Time", "item 0"):
        page.locator("th", has_text=heading).click()
        assert labels.first.inner_text() == first
    labels.nth(250).click()
    expect(page.locator(".current", has_text="item 250")).to_be_in_viewport()
    assert page.input_value("#tree") == "item 250"


def test_a_long_table_grows_as_it_is_scrolled_and_sorts_as_a_whole(show):
    trees = [folded(opened()) for _ in range(500)]
    for number, tree in enumerate(trees):
        tree.label = f"item {number}"
    page = show(trees)
    labels = page.locator("#trees td:first-child")
    expect(labels).to_have_count(400)
    labels.last.scroll_into_view_if_needed()
    expect(labels.last).to_have_text("item 499")
    for _ in range(2):
        page.locator("th", has_text="Tree").click()
    assert labels.first.inner_text() == "item 499"


def test_names_stay_whole_in_a_narrow_window(show):
    page = show(teams(), width=360, height=800)
    for button in "#unfold", "#fold":
        page.click(button)
        cut = "(names) => names.filter((name) => name.scrollWidth > name.clientWidth).length"
        assert page.locator(".row .name").evaluate_all(cut) == 0


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_all_text_has_enough_contrast_on_every_ground(show, theme):
    page = show(teams())
    page.emulate_media(color_scheme=theme)

    def luminance(*layers):
        """Of the theme's colours, each painted over the one before."""
        mixed = [0, 0, 0]
        for layer in layers:
            code = page.evaluate(f"getComputedStyle(document.body).getPropertyValue('--{layer}')")
            *rgb, alpha = (byte / 255 for byte in bytes.fromhex(code[1:].ljust(8, "f")))
            mixed = [new * alpha + old * (1 - alpha) for new, old in zip(rgb, mixed, strict=True)]
        r, g, b = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in mixed)
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05

    chosen = "paper", "hover", "hover"
    grounds = [("paper",), ("panel",), chosen]
    pairs = [(ink, ground) for ink in ("ink", "faint", "bad") for ground in grounds]
    for ink, ground in *pairs, ("ink", (*chosen, "chain")):
        darker, lighter = sorted([luminance(ink), luminance(*ground)])
        assert lighter / darker >= 4.5, (ink, ground)
