"""Every public name is supported for good, so each is pinned here and is in the reference."""

import importlib
import pkgutil
import re
import subprocess
import sys

import pytest

import nursery_guard
from tests.helpers import PROJECT

PUBLIC = {
    "nursery_guard": """
        DeadlockError DepthLimitError Grant Limits NurseryGuardError ResumeError RootSession
        Session SessionClosedError SpawnRefusedError State Statistics Subagent
        SubagentCancelledError SubagentConcurrencyError TreeLimitError current_session
        open_session resume_subagent spawn_subagent start_monitor start_subagent wait_any
        Budget BudgetExhaustedError Capacity CapacityStatistics PoolStatistics
        Expense SessionLocal SubagentTimeoutError Usage WaiterCancelledError
    """,
    "nursery_guard.approval": """
        Answer Answered Approver Asked DeniedError LimitChange Request ask_to_monitor ask_to_spawn
        ask_to_start apply_requested_limits register_monitor requested_limits reset set_approver
        status_line end_reported_monitors terminal_approver
    """,
    "nursery_guard.notices": "Inbox Notice NoticeError inbox_of parse_notices",
    "nursery_guard.agents": "AccessError Agent Agents UnknownAgentError access_of presets",
    "nursery_guard.delegations": "Delegations Summariser",
    "nursery_guard.tools": "Tool ToolError ToolResult Toolset",
    "nursery_guard.bridge": "open_bridge to_asyncio to_trio",
    "nursery_guard.commands": "CommandError run_command",
    "nursery_guard.workspace": "workspace_tools",
    "nursery_guard.loop": """
        LoopError ModelLoop ProviderError RepetitionError TurnLimitError
    """,
    "nursery_guard.live": "open_live_view",
    "nursery_guard.otel": "SpanObserver",
    "nursery_guard.trace": "EventsLost TraceError open_trace read_trace",
    "nursery_guard.plan": "Decision Phase Plan PlanError Task parse_plan read_plan save_plan",
    "nursery_guard.store": """
        DamagedFileError Delegation InvalidNameError Listing Status Store
        UnknownDelegationError find_stores project_name
    """,
    "nursery_guard.config": "AgentConfig Config ConfigError Price Provider load_config",
    "nursery_guard.events": """
        Admitted Charged Closed Ended Event LimitsChanged Opened Progress Refused SlowToStop State
        StartedReset StateChanged PermitChanged Throttled LeaseChanged Requested FellBack Compacted
        Named
    """,
    "nursery_guard.testing": """
        DeadlockDetected Fault InjectedError Node assert_no_leaks detect_deadlock faults play
        run_seeded run_seeds trees Call Cut Hang HttpError ModelRequest Reply ScriptedModel
    """,
}


def test_these_are_the_public_modules():
    names = [module.name for module in pkgutil.iter_modules(nursery_guard.__path__)]
    public = {f"nursery_guard.{name}" for name in names if not name.startswith("_")}
    assert public | {"nursery_guard"} == set(PUBLIC)


@pytest.mark.parametrize("name", PUBLIC)
def test_these_are_the_public_names_and_the_docs_have_each(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert all(hasattr(module, each) for each in module.__all__)
    docs = " ".join(page.read_text(encoding="utf-8") for page in PROJECT.glob("docs/*.md"))
    assert set(module.__all__) - set(re.findall(r"\w+", docs)) == set()


def loaded_by(modules):
    code = f"import sys, {modules}; print(*sys.modules)"
    names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    return {name.split(".")[0] for name in names} - sys.stdlib_module_names


def test_importing_the_library_loads_nothing_heavier_than_trio():
    assert loaded_by("nursery_guard") == loaded_by("attrs, trio") | {"nursery_guard"}


def test_the_testing_kit_imports_without_hypothesis():
    assert "hypothesis" not in loaded_by("nursery_guard.testing")
