"""The settings that Claude Code would run with, read as it reads them, and ours on top."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path

import attrs

from nursery_guard._programs.client_settings import Table, is_on, read_json, table_at
from nursery_guard._programs.guard.client import GuardError
from nursery_guard._util.files import read_text

BASE_URL = "ANTHROPIC_BASE_URL"
MANAGED_FOLDERS = [Path("/etc/claude-code"), Path("/Library/Application Support/ClaudeCode")]

_MOST_BYTES = 200_000_000
_FLAGS_WITHOUT_HOOKS = ("--bare", "--safe-mode")
_FLAGS_THAT_RUN_ELSEWHERE = ("--bg", "--background", "--cloud", "--desktop", "--environment")
_VARIABLES_WITHOUT_HOOKS = ("SIMPLE", "SAFE_MODE", "PERSONAL_HOOKS_OFF")
_OTHER_PROVIDERS = (
    *("BEDROCK", "MANTLE", "VERTEX", "FOUNDRY", "GATEWAY"),
    *("ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD"),
)
_STATUS_EVERY = 1
"""In seconds. Claude Code would otherwise redraw the line only as the conversation goes on."""


@attrs.frozen
class ClaudeSettings:
    arguments: list[str]
    """Without `--settings`, since only the last one counts and ours takes its place."""
    given: Table
    """What `--settings` gave."""
    merged: Table
    variables: dict[str, str]
    """The environment, with what the settings put in it."""
    is_headless: bool
    can_be_relayed: bool

    def with_guard(self, hooks: Table, hook_url: str, variables: Mapping[str, str]) -> Table:
        """What to pass as `--settings`. Claude Code adds the hooks of the person's files itself."""
        theirs = table_at(self.given, "hooks")
        hooks = {event: [*theirs.get(event, ()), *ours] for event, ours in hooks.items()}
        settings = self.given | {
            "disableAllHooks": False,
            "hooks": theirs | hooks,
            "env": {**table_at(self.given, "env"), **variables},
        }
        if "allowedHttpHookUrls" in self.merged:
            settings["allowedHttpHookUrls"] = [*self.given.get("allowedHttpHookUrls", ()), hook_url]
        return settings

    def status_line(self, file: Path) -> Table:
        """The setting that shows the person's own line, and then what the file has."""
        own = table_at(self.merged, "statusLine")
        command = f"cat {shlex.quote(str(file))}"
        if own.get("command"):
            command = f"printf '%s\\n' \"$(eval {shlex.quote(own['command'])})\"; {command}"
        return {"refreshInterval": _STATUS_EVERY, **own, "type": "command", "command": command}


def read_settings(
    arguments: list[str], environment: Mapping[str, str], cwd: Path
) -> ClaudeSettings:
    """Raises `GuardError` for a flag or a setting under which our hook would not run."""
    given_text, arguments = _take_option("--settings", arguments)
    sources, _ = _take_option("--setting-sources", arguments)
    options = arguments[: arguments.index("--")] if "--" in arguments else arguments
    flags = {option.partition("=")[0] for option in options}
    is_headless = not flags.isdisjoint({"-p", "--print"})

    cwd = cwd.resolve()
    home = Path(environment.get("HOME") or Path.home())
    folder = environment.get("CLAUDE_CONFIG_DIR")
    state = read_json(Path(folder or home) / ".claude.json")
    own = (Path(folder or home / ".claude") / "settings.json").resolve()
    files = [
        ("user", own),
        ("project", cwd / ".claude/settings.json"),
        ("local", cwd / ".claude/settings.local.json"),
        ("local", _repository_of(cwd) / ".claude/settings.local.json"),
    ]
    if "--restricted" in flags:
        sources = ""
    layers = {path: read_json(path) for name, path in files if sources is None or name in sources}
    given = {} if given_text is None else _given(given_text, cwd)
    managed = _merge(*map(read_json, _managed_files()))
    merged = _merge({"env": table_at(state, "env")}, *layers.values(), given, managed)
    variables = {**environment, **{name: str(value) for name, value in merged["env"].items()}}

    _check_hooks_run(flags, merged, variables)
    # The relay would send the person's key there before Claude Code asks whether to trust it.
    for path, layer in () if is_headless or _is_trusted(cwd, state) else layers.items():
        if BASE_URL in table_at(layer, "env") and path.resolve() != own:
            raise GuardError(
                f"{path} sets {BASE_URL}, and Claude Code does not trust this folder yet. "
                "Run claude here once without the guard."
            )
    goes_elsewhere = (
        any(is_on(variables, f"CLAUDE_CODE_USE_{name}") for name in _OTHER_PROVIDERS)
        or bool(variables.get("ANTHROPIC_UNIX_SOCKET"))
        or BASE_URL in managed["env"]
    )
    return ClaudeSettings(arguments, given, merged, variables, is_headless, not goes_elsewhere)


def _check_hooks_run(flags: set[str], settings: Table, variables: Mapping[str, str]) -> None:
    for flag in flags.intersection(_FLAGS_THAT_RUN_ELSEWHERE):
        raise GuardError(f"With {flag}, Claude Code would run outside the guard. Leave it out.")
    # To overrule disableAllHooks would switch on every other hook as well.
    switches = [
        *flags.intersection(_FLAGS_WITHOUT_HOOKS),
        *(name for name in ("disableAllHooks", "allowManagedHooksOnly") if settings.get(name)),
        *(
            f"CLAUDE_CODE_{name}"
            for name in _VARIABLES_WITHOUT_HOOKS
            if is_on(variables, f"CLAUDE_CODE_{name}")
        ),
    ]
    if switches:
        raise GuardError(
            f"{switches[0]} switches off Claude Code's hooks, which the guard needs to count "
            "its subagents."
        )


def _take_option(name: str, arguments: list[str]) -> tuple[str | None, list[str]]:
    """The option's last value, and the other arguments."""
    value, others, words = None, [], iter(arguments)
    for word in words:
        if word == "--":
            others += [word, *words]
        elif word == name:
            value = next(words, "")
        elif word.startswith(f"{name}="):
            value = word.partition("=")[2]
        else:
            others.append(word)
    return value, others


def _given(text: str, cwd: Path) -> Table:
    try:
        is_json = text.lstrip().startswith("{")
        settings = json.loads(text if is_json else read_text(cwd / text, _MOST_BYTES))
    except (OSError, ValueError) as error:
        raise GuardError(f"Claude Code's --settings cannot be read: {error}") from None
    if not isinstance(settings, dict):
        raise GuardError("Claude Code's --settings must be a JSON object.")
    return settings


def _managed_files() -> list[Path]:
    patterns = ("managed-settings.json", "managed-settings.d/*.json")
    return [
        path for each in MANAGED_FOLDERS for name in patterns for path in sorted(each.glob(name))
    ]


def _merge(*layers: Table) -> Table:
    merged = {name: value for layer in layers for name, value in layer.items()}
    variables = {name: value for layer in layers for name, value in table_at(layer, "env").items()}
    return merged | {"env": variables}


def _is_trusted(cwd: Path, state: Table) -> bool:
    folders = (cwd, _repository_of(cwd))
    return any(table_at(state, "projects", each).get("hasTrustDialogAccepted") for each in folders)


def _repository_of(cwd: Path) -> Path:
    return next((each for each in (cwd, *cwd.parents) if (each / ".git").exists()), cwd)
