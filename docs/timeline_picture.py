"""Make timeline.png from a real supervised run of a simulated workload, on a virtual clock.

Run it as `python docs/timeline_picture.py`, with the `test` extra and a Chromium on the PATH.
"""

import contextlib
import os
import random
import shutil
import tempfile
from pathlib import Path

import trio
from playwright.sync_api import Browser, Playwright, sync_playwright

from nursery_guard import (
    Budget,
    Capacity,
    Limits,
    Session,
    SubagentConcurrencyError,
    open_session,
    spawn_subagent,
    start_subagent,
    wait_any,
)
from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.timeline import render
from nursery_guard.testing import run_seeded

BROWSER = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
LARGE, SMALL = "acme/large", "acme/small"
USD_PER_TOKEN = {LARGE: 9e-6, SMALL: 1e-6}
TOPICS = {
    "tidal power": ["barrage costs", "turbine trials", "lagoon plans", "fish surveys"],
    "wave power": ["buoy designs", "storm damage", "test sites", "patents", "cables", "funding"],
    "offshore wind": ["auction prices", "floating bases", "grid links", "bird strikes"],
    "storage": ["pumped hydro", "flow batteries", "hydrogen"],
}


async def think(session: Session, seconds: float) -> None:
    seconds *= random.Random(session.name).uniform(0.6, 1.5)
    await trio.sleep(seconds)
    tokens = round(seconds * 420)
    session.charge(tokens=tokens, usd=tokens * USD_PER_TOKEN[session.model or LARGE])


async def read(session: Session) -> None:
    await think(session, 9)
    if session.name == "lagoon plans":
        raise ConnectionError("HTTP 503")
    if session.name == "grid links":
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(3)


async def research(session: Session) -> None:
    await think(session, 5)
    for source in TOPICS[session.name]:
        while True:
            try:
                start_subagent(session, read, name=source, model=SMALL, timeout=22)
                break
            except SubagentConcurrencyError:
                await wait_any(session.children)
    for child in session.children:
        with contextlib.suppress(Exception):
            await child.result()
    await think(session, 6)


async def write(session: Session) -> None:
    await think(session, 18)
    for name in "check figures", "check citations":
        start_subagent(session, think, 6, name=name, model=SMALL)


async def survey() -> History:
    history = History()
    limits = Limits(breadth=4, live=20, tree=30)
    capacity = Capacity(models={LARGE: 2, SMALL: 5})
    async with open_session(
        limits, id="root", capacity=capacity, budget=Budget(usd=0.5), observers=[history]
    ) as root:
        await spawn_subagent(root, think, 5, name="plan", model=LARGE)
        for child in [start_subagent(root, research, name=name, model=LARGE) for name in TOPICS]:
            await child.wait()
        await spawn_subagent(root, write, name="write report", model=LARGE)
    return history


def launch(playwright: Playwright) -> Browser:
    """Start the system's own browser, with its background traffic off."""
    if BROWSER is None:
        raise SystemExit("there is no chromium, chromium-browser or google-chrome on the PATH")
    off = "gpu", "quic", "background-networking", "component-update", "sync"
    return playwright.chromium.launch(
        executable_path=BROWSER,
        args=["--no-first-run", *(f"--disable-{feature}" for feature in off)],
        chromium_sandbox=os.geteuid() != 0,  # the sandbox refuses to run as root
        ignore_default_args=["--hide-scrollbars"],
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        path = Path(folder, "timeline.html")
        path.write_text(render([run_seeded(survey, seed=0)], "survey.jsonl"), encoding="utf-8")
        page = launch(playwright).new_page(viewport={"width": 1280, "height": 990})
        page.goto(path.as_uri())
        page.locator(".row", has_text="turbine trials").hover(position={"x": 915, "y": 6})
        page.screenshot(path=Path(__file__).with_name("timeline.png"))


if __name__ == "__main__":
    main()
