"""The tables of our own file, with their keys and defaults.

A field that a key may have been pasted into is left out of the `repr`.
"""

from collections.abc import Sequence
from pathlib import PurePath

import attrs

from nursery_guard import Budget, Limits
from nursery_guard._policy.config import values as v
from nursery_guard._util.read_only import undoing_argument

_LIMITS = Limits()


@attrs.frozen
class BudgetTable:
    usd: v.DollarLimit = None
    tokens: v.LimitFromZero = None
    hard: v.Flag = False

    def new_budget(self) -> Budget | None:
        if self.usd is None and self.tokens is None:
            return None
        return Budget(self.usd, self.tokens, self.hard)


def _budget_table(budget: Budget | BudgetTable | None) -> BudgetTable:
    """A `Budget` counts what is spent, so only its limits belong in a frozen setting."""
    if budget is None:
        return BudgetTable()
    return BudgetTable(budget.usd, budget.tokens, budget.hard)


@attrs.frozen
class AgentConfig:
    """One agent: an `[agents.NAME]` table, or what `load_agents` reads.

    An agent with a `command` or a `cli` is another program. Any other agent is a model loop.
    In Python, give `budget=Budget(usd=1)` to set the limits that `budget()` copies.

    A `cli` with neither `write` nor `shell` access is restricted in these ways. With `network`
    access, Claude Code and opencode also keep their web tools.

    - Claude Code gets `--tools Read,Grep,Glob --strict-mcp-config`.
    - Codex gets `--sandbox read-only --ignore-rules -c approval_policy="never"`, with its MCP
      servers, apps and plugins turned off.
    - opencode runs as an agent that may only read, grep and glob. That agent is defined in
      `OPENCODE_CONFIG_CONTENT`, and its rules replace your `permission` rules.

    A `cli` inherits the secrets that it signs in with:

    - Claude Code gets Anthropic's key or token, and a cloud's credentials if a variable such as
      `CLAUDE_CODE_USE_BEDROCK` is set.
    - Codex gets its provider's `env_key` and `env_http_headers`, or else OpenAI's key.
    - opencode gets the key of its model's provider, and each `{env:NAME}` in that provider's
      settings. If no model is set, it gets those of your providers, Anthropic, Google, OpenAI,
      OpenRouter and opencode.

    Raises:
        ValueError: It has `args` without `cli`, or `args` that would let a read-only `cli` write.
    """

    description: v.Text = ""
    """What the agent is for. A model reads this to choose between agents."""
    access: v.Access = frozenset()
    """What it may touch, of `read`, `write`, `shell` and `network`."""
    model: v.Model = None
    """Its model, as `provider/name`. For a program, it only picks the pool and the price."""
    command: v.Command = attrs.field(default=None, repr=False)
    """A program and its arguments. It reads the prompt, and prints the answer.

    Beside `cli`, it replaces that program's name, as with a whole path or a sandbox in front.
    """
    instructions: v.Text = ""
    """Its standing instructions."""
    cli: v.Cli = attrs.field(default=None, kw_only=True)
    """The coding agent to start: `claude`, `codex` or `opencode`."""
    args: v.Arguments = attrs.field(default=(), kw_only=True, repr=False)
    """Further arguments for the `cli`."""
    env: v.Variables = attrs.field(default=(), kw_only=True)
    """The variables that its program inherits although they look like secrets."""
    delegates: v.AgentNames = attrs.field(default=None, kw_only=True)
    """The agents that it may start, whatever their access. None is those within its own access."""
    params: v.Params = attrs.field(factory=dict, kw_only=True, hash=False, repr=False)
    """Fields for each of its requests, such as `temperature`. They override the model's."""
    fallback_models: v.Models = attrs.field(default=(), kw_only=True)
    """The models to go on with, in order, when its own fails for good."""
    max_turns: v.OptionalCount = attrs.field(default=None, kw_only=True)
    """The most turns of one run. None is `Config.max_turns`."""
    timeout: v.Timeout = attrs.field(default=None, kw_only=True)
    """The most seconds of one run. None sets no limit of its own."""
    _budget: BudgetTable = attrs.field(default=None, converter=_budget_table, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.args and not self.cli:
            raise ValueError("args are for a cli; a command's arguments go in its own list")
        if self.cli and is_read_only(self):
            option = undoing_argument(self.cli, [*_own_arguments(self), *self.args])
            if option:
                raise ValueError(
                    f"{option} would let this read-only agent write; "
                    'remove it, or add "write" or "shell" to its access'
                )

    def budget(self) -> Budget | None:
        """Make a budget for one subagent of this kind and all that it starts.

        Returns:
            A new `Budget` with nothing spent, or None if the agent has no limit of its own.
        """
        return self._budget.new_budget()


def is_read_only(agent: AgentConfig) -> bool:
    return {"write", "shell"}.isdisjoint(agent.access)


def _own_arguments(agent: AgentConfig) -> Sequence[str]:
    """The words of `command` after the `cli`. Those before it belong to a sandbox."""
    words = agent.command or ()
    names = [PurePath(word).stem for word in words]
    return words[names.index(agent.cli) + 1 :] if agent.cli in names else ()


@attrs.frozen(kw_only=True)
class ModelConfig:
    """One `[models.NAME]` table: what holds for a model, whichever agent uses it."""

    params: v.Params = attrs.field(factory=dict, hash=False, repr=False)
    """Fields that go into each request as they are, such as `temperature`."""
    context: v.OptionalCount = None
    """Its context window in tokens, or None if that is not known."""


@attrs.frozen
class Price:
    """What a model costs, in dollars per million tokens."""

    input: v.Dollars
    """The price of the prompt."""
    output: v.Dollars
    """The price of the reply, thinking included."""
    cached_input: v.OptionalDollars = None
    """The price of the part of a prompt that the provider had cached. None is `input`."""
    cache_write: v.OptionalDollars = None
    """The price of the part of a prompt that the provider wrote to its cache. None is `input`."""


@attrs.frozen
class Provider:
    """Where a provider's API is, and which environment variable holds its key."""

    base_url: v.Url = attrs.field(default=None, repr=False)
    """The address of its OpenAI-compatible API."""
    api_key_env: v.Variable = None
    """The name of the variable. None sends no key."""


@attrs.frozen
class LimitsTable:
    depth: v.Depth = _LIMITS.depth
    tree: v.Limit = _LIMITS.tree
    breadth: v.Limit = _LIMITS.breadth
    live: v.Limit = _LIMITS.live
    monitors: v.Limit = _LIMITS.monitors


@attrs.frozen
class CapacityTable:
    total: v.Limit = None
    default: v.Limit = 5
    providers: dict[v.ProviderName, v.Limit] = attrs.Factory(dict)
    models: dict[v.Name, v.Limit] = attrs.Factory(dict)


@attrs.frozen
class ClocksTable:
    stale_after: v.Timeout = None
    first_heartbeat: v.Allowance = None
    stop_grace: v.Grace = 5
    task_timeout: v.Timeout = 1800
    delegation_timeout: v.Timeout = 900
    approval_timeout: v.Timeout = 300


@attrs.frozen
class LoopTable:
    max_turns: v.Count = 50
    max_resumes: v.LimitFromZero = 200


@attrs.frozen
class RateTable:
    concurrent: v.Limit = None
    requests_per_minute: v.PerMinute = None
    tokens_per_minute: v.PerMinute = None
    burst: v.Seconds = 1
    refund: v.Flag = False


@attrs.frozen
class QuotaTable:
    store: v.QuotaStore = attrs.field(default=None, repr=False)  # a URL may hold a password
    name: v.Name = "default"
    usd: v.DollarLimit = None
    lease: v.Seconds = 30


@attrs.frozen
class WorkspaceTable:
    allow: v.Patterns = ()


@attrs.frozen
class Tables:
    limits: LimitsTable = LimitsTable()
    capacity: CapacityTable = CapacityTable()
    clocks: ClocksTable = ClocksTable()
    budget: BudgetTable = attrs.Factory(BudgetTable)
    loop: LoopTable = LoopTable()
    quota: QuotaTable = QuotaTable()
    workspace: WorkspaceTable = WorkspaceTable()
    rates: dict[v.Name, RateTable] = attrs.Factory(dict)
    agents: dict[v.Name, AgentConfig] = attrs.Factory(dict)
    models: dict[v.Name, ModelConfig] = attrs.Factory(dict)
    prices: dict[v.Name, Price] = attrs.Factory(dict)
    providers: dict[v.ProviderName, Provider] = attrs.Factory(dict)
