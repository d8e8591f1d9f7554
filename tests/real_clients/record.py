"""Record the real programs' streams again, for the tests in tests/programs/commands.

tests/real_clients/isolated NODE_MODULES/.bin "$(which python)" -m tests.real_clients.record
"""

import json
import re
import subprocess

from nursery_guard._programs.commands.dialects import DIALECTS
from tests.helpers import PROJECT
from tests.real_clients.model_apis import Refusal, Shell
from tests.real_clients.sandbox import ALLOW_SHELL, PROGRAMS, offline_home

STREAMS = PROJECT / "tests/programs/commands/streams"


def tides(request):
    """Two requests for the first prompt, and one for the second."""
    if "for free" in request.text:
        return Refusal("No credit is left.")
    if "And low" in request.text:
        remembered = "at noon" in request.text
        return ["Low tide is at six." if remembered else "I do not know what you mean."]
    if "tide-table" in request.text:
        return ["High tide is at noon."]
    return ["I will look.", Shell("echo tide-table")]


def trimmed(line, home):
    """Without what tells of the machine: its paths, its ports, and all that is installed."""
    row = json.loads(re.sub(r"127\.0\.0\.1:\d+", "127.0.0.1", line.replace(str(home.path), "~")))
    if row.get("subtype") == "init":
        row = {key: row[key] for key in ("type", "subtype", "session_id", "model")}
    return json.dumps(row, separators=(",", ":"))


def record(cli, name, prompt, home, resume=None):
    command = [cli, *DIALECTS[cli].arguments(ALLOW_SHELL[cli], resume)]
    done = subprocess.run(command, input=prompt, text=True, capture_output=True, cwd=home.project)
    rows = [trimmed(line, home) for line in done.stdout.splitlines()]
    (STREAMS / f"{cli}-{name}.jsonl").write_text("\n".join(rows) + "\n")
    return re.search(r'"(?:session_id|thread_id|sessionID)":"(.+?)"', done.stdout)[1]


def main():
    STREAMS.mkdir(exist_ok=True)
    for cli in PROGRAMS:
        with offline_home(tides) as home:
            conversation = record(cli, "first", "When is high tide?", home)
            record(cli, "resumed", "And low?", home, resume=conversation)
            record(cli, "refused", "Work for free.", home)


if __name__ == "__main__":
    main()
