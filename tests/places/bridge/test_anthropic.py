"""The documented recipe, through the real client, against a server on loopback."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import nursery_guard
from nursery_guard import events
from nursery_guard.notices import parse_notices
from tests.helpers import PROJECT, doc_examples, of_kind
from tests.places.bridge.helpers import LONG


def task(id, prompt, **more):
    arguments = {"description": "A job", "prompt": prompt, "subagent_type": "helper", **more}
    block = {"type": "tool_use", "id": id, "name": "task", "input": {}}
    return block, {"type": "input_json_delta", "partial_json": json.dumps(arguments)}


def say(text):
    return {"type": "text", "text": ""}, {"type": "text_delta", "text": text}


SCRIPT = {
    "Explain the tides.": [
        [task("a", "Moon?"), task("b", "Sun?", background=True)],
        [say("Waiting.")],
        [say("Both pull.")],
    ],
    "Moon?": [[task("c", "Deeper?")], [say("It pulls.")]],
    "Sun?": [[say("It pulls less.")]],
}


def stream(blocks):
    usage = {"input_tokens": 10, "output_tokens": 0}
    message = {"id": "m", "type": "message", "role": "assistant", "model": "fake", "content": []}
    yield "message_start", {"message": {**message, "usage": usage}}
    for index, (block, delta) in enumerate(blocks):
        yield "content_block_start", {"index": index, "content_block": block}
        yield "content_block_delta", {"index": index, "delta": delta}
        yield "content_block_stop", {"index": index}
    reason = "tool_use" if blocks[0][0]["type"] == "tool_use" else "end_turn"
    yield "message_delta", {"delta": {"stop_reason": reason}, "usage": {"output_tokens": 5}}
    yield "message_stop", {}


@pytest.fixture
def requests(monkeypatch):
    """Serves the script, and gives each request by its conversation's prompt and its turn."""
    seen, root_is_waiting = {}, threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            prompt, turn = request["messages"][0]["content"], len(request["messages"]) // 2
            seen[prompt, turn] = request
            if (prompt, turn) == ("Explain the tides.", 1):
                root_is_waiting.set()
            if prompt == "Sun?":
                root_is_waiting.wait(LONG)
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for kind, data in stream(SCRIPT[prompt][turn]):
                self.wfile.write(
                    f"event: {kind}\ndata: {json.dumps({'type': kind, **data})}\n\n".encode()
                )

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        for name in list(os.environ):
            if name.startswith("ANTHROPIC_") or name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "not-a-key")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield seen
        server.shutdown()


def test_the_recipe_delegates_charges_and_waits_for_notices(
    requests, monkeypatch, tmp_path, capsys
):
    seen, open_session = [], nursery_guard.open_session
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr(
        nursery_guard,
        "open_session",
        lambda *args, **options: open_session(*args, **options, observers=[seen.append]),
    )
    [recipe] = [
        each
        for each in doc_examples(PROJECT / "docs/elsewhere.md")
        if each["elsewhere"] == "tests/places/bridge/test_anthropic.py"
    ]
    exec(compile(recipe["code"], "<recipe>", "exec"), {"__name__": "__main__"})
    assert capsys.readouterr().out == "Both pull.\n"

    def told(prompt, turn):
        return requests[prompt, turn]["messages"][-1]["content"]

    def offered(prompt):
        return {tool["name"] for tool in requests[prompt, 0]["tools"] if tool["input_schema"]}

    assert "task" in offered("Explain the tides.") - offered("Moon?")
    assert "level 2 of 2" in requests["Moon?", 0]["system"]
    [refusal] = told("Moon?", 1)
    assert refusal["is_error"]
    assert "Depth limit reached" in refusal["content"]

    moon, sun = told("Explain the tides.", 1)
    assert (moon["tool_use_id"], sun["tool_use_id"]) == ("a", "b")
    assert "It pulls." in moon["content"]
    assert 'state="running"' in sun["content"]
    notice, last = parse_notices("".join(each["text"] for each in told("Explain the tides.", 2)))
    assert (notice.summary, last.type) == ("It pulls less.", "all-complete")

    charges = [(charge.tokens, charge.usd) for charge in of_kind(seen, events.Charged)]
    assert charges == [(15, pytest.approx((10 * 2 + 5 * 10) / 1e6))] * 6
    assert len({beat.session_id for beat in of_kind(seen, events.Progress)}) == 3
