"""Every public name is supported for good, so each is pinned here and is in the reference."""

import ast
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path
from types import FunctionType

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
        Expense Savings SessionLocal SubagentTimeoutError Usage WaiterCancelledError
    """,
    "nursery_guard.approval": """
        Answer Answered Approver Asked DeniedError LimitChange Request ask_to_monitor ask_to_spawn
        ask_to_start apply_requested_limits register_monitor requested_limits reset set_approver
        status_line end_reported_monitors terminal_approver
    """,
    "nursery_guard.notices": """
        Inbox MessageError Notice NoticeError inbox_of mark_cut_short parse_notices send
    """,
    "nursery_guard.agents": "AccessError Agent Agents UnknownAgentError access_of presets",
    "nursery_guard.delegations": "Delegations Summariser",
    "nursery_guard.tools": "Tool ToolError ToolResult Toolset",
    "nursery_guard.bridge": "open_bridge to_asyncio to_trio",
    "nursery_guard.commands": "CommandError run_coding_agent run_command",
    "nursery_guard.workspace": "workspace_tools",
    "nursery_guard.loop": """
        LoopError ModelLoop ProviderError RepetitionError TurnLimitError Completion ContextError
        OutputError LoopBudgetError
    """,
    "nursery_guard.live": "open_live_view",
    "nursery_guard.journal": "Entry JournalError read_journal",
    "nursery_guard.meter": "Meter MeterError async_client client open_meter open_relay",
    "nursery_guard.otel": "SpanObserver",
    "nursery_guard.trace": "EventsLost TraceError open_trace read_trace",
    "nursery_guard.plan": "Decision Phase Plan PlanError Task parse_plan read_plan save_plan",
    "nursery_guard.store": """
        DamagedFileError Delegation InvalidNameError Listing Status Store
        UnknownDelegationError find_stores project_name
    """,
    "nursery_guard.config": """
        AgentConfig Config ConfigError ModelConfig Price Provider load_agents load_config
    """,
    "nursery_guard.events": """
        Admitted Charged Closed Ended Event LimitsChanged Opened Progress Refused SlowToStop State
        StartedReset StateChanged PermitChanged Throttled LeaseChanged Requested FellBack Compacted
        Named Described Paused Said
    """,
    "nursery_guard.testing": """
        DeadlockDetected Fault InjectedError Node assert_no_leaks detect_deadlock faults play
        run_seeded run_seeds trees Call Cut Hang HttpError ModelRequest Reply ScriptedModel
        NaiveSupervisor two_parents
    """,
    "nursery_guard.aio": "enter open_session run sweep",
    "nursery_guard.sweeps": "Row sweep",
    "nursery_guard.host": "Host open_host",
    "nursery_guard.patterns": "NoWinnerError Retry map_subagents race_subagents retry_subagent",
    "nursery_guard.portals": """
        BlockingHandle BlockingPortal Cancelled Handle PlacementError Portal RemoteError
        SubagentLostError UnpicklableError in_process in_thread on_asyncio on_ray
    """,
    "nursery_guard.pydantic_ai": "as_agent",
    "nursery_guard.quota": "Quota QuotaError QuotaStatistics Rate RateStatistics open_quota",
}


def test_these_are_the_public_modules():
    names = [module.name for module in pkgutil.iter_modules(nursery_guard.__path__)]
    public = {f"nursery_guard.{name}" for name in names if not name.startswith("_")}
    assert public | {"nursery_guard"} == set(PUBLIC)


@pytest.mark.parametrize("name", PUBLIC)
def test_these_are_the_public_names_and_the_reference_has_them(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert f"::: {name}\n" in (PROJECT / "docs" / "reference.md").read_text(encoding="utf-8")


def classes_and_functions(name):
    module = importlib.import_module(name)
    values = [getattr(module, each) for each in module.__all__]
    return [value for value in values if isinstance(value, type | FunctionType)]


@pytest.mark.parametrize("name", PUBLIC)
def test_each_reports_a_public_module(name):
    assert {value.__module__ for value in classes_and_functions(name)} <= set(PUBLIC)


@pytest.mark.parametrize("name", PUBLIC)
def test_each_has_a_docstring_and_so_have_its_methods_and_properties(name):
    bare = []
    for value in classes_and_functions(name):
        members = {value.__name__: value}
        if isinstance(value, type):
            members |= {
                f"{value.__name__}.{key}": member
                for key, member in vars(value).items()
                if not key.startswith("_") and isinstance(member, FunctionType | property)
            }
        bare += [key for key, member in members.items() if not member.__doc__]
    assert bare == []


def loaded_by(modules):
    code = f"import sys, {modules}; print(*sys.modules)"
    names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    return {name.split(".")[0] for name in names} - sys.stdlib_module_names


def test_importing_the_library_loads_nothing_heavier_than_trio():
    assert loaded_by("nursery_guard") == loaded_by("attrs, trio") | {"nursery_guard"}


def test_the_testing_kit_imports_without_hypothesis():
    assert "hypothesis" not in loaded_by("nursery_guard.testing")


def test_no_wing_uses_a_private_attribute_of_the_core():
    """`lint-imports` sees only imports. A name that a wing defines too is taken to be its own."""
    package = Path(nursery_guard.__file__).parent
    defined, used = {True: set(), False: set()}, set()
    for file in package.rglob("*.py"):
        is_core = "_core" in file.relative_to(package).parts
        if file.name == "trio_internals.py":  # its private attributes are trio's
            continue
        for node in ast.walk(ast.parse(file.read_bytes())):
            match node:
                case (
                    ast.FunctionDef(name)
                    | ast.AsyncFunctionDef(name)
                    | ast.AnnAssign(ast.Name(name))
                ):
                    defined[is_core].add(name)
                case ast.Attribute(ast.Name("self"), name):
                    defined[is_core].add(name)
                case ast.Attribute(_, name) if not is_core and re.match("_[a-z]", name):
                    used.add(name)
    assert "_stoppers" in defined[True]
    assert not used & defined[True] - defined[False]
