"""Mutation testing of the accounting and core layers: `python .ci/mutate [--again] [TEXT]`.

It works on a copy of the project, and fails if a mutant survives that equivalent.toml does not
list. Each mutant gets a forked process, which runs the tests that reach its lines until one fails.
"""

import argparse
import contextlib
import gc
import json
import mmap
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
import tomllib
import traceback
from collections import Counter
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType

import coverage
import hypothesis
import pytest
import trio
from mutants import Mutant, mutants_of

HERE = Path(__file__).resolve().parent
PROJECT = HERE.parent.parent
VERDICTS = PROJECT / ".pytest_cache" / "mutants.json"
TARGETS = ["_core/accounting/*.py", "_core/*.py"]
PYTEST = [
    *("tests/core", "--ignore=tests/core/patterns"),
    *("-q", "--capture=no", "-p", "pytest_trio.plugin"),
    # Generated trees are too slow to run for each mutant, and a subprocess would not be mutated.
    *("-k", "not test_properties and not test_counterexample and not real_ctrl_c"),
]
os.environ["NURSERY_GUARD_LONG"] = "1"  # every example and task order may be needed for a kill
MEMORY = 2 << 30
KILLED = 70
OUTCOMES = {0: "survived", KILLED: "killed"}
OUTCOMES |= {-signal.SIGPROF: "timed out", -signal.SIGALRM: "timed out"}


def fork(work, *args):
    if pid := os.fork():
        return pid
    try:
        os._exit(work(*args))
    except BaseException:
        traceback.print_exc()
        os._exit(1)


class Survey:
    """A pytest plugin that notes how long each test takes, and which lines it reaches."""

    def run(self):
        self.seconds = {}
        self.coverage = coverage.Coverage(branch=False)
        with self.coverage.collect():
            status = pytest.main(PYTEST, [self])
        self.coverage.save()
        Path("seconds.json").write_text(json.dumps(self.seconds))
        sys.stdout.flush()
        return status

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        self.coverage.switch_context(item.nodeid)
        began = time.process_time()
        result = yield
        self.seconds[item.nodeid] = time.process_time() - began
        return result


class Trials:
    """A pytest plugin that tries mutants.

    Most are swapped into a process that has already collected the tests. The others change what
    happens on import, and so need a pytest run of their own.
    """

    def __init__(self, mutants, verdicts):
        self.mutants, self.verdicts = mutants, verdicts
        self.seconds = json.loads(Path("seconds.json").read_text())
        data = coverage.CoverageData()
        data.read()
        self.reach = {path: data.contexts_by_lineno(str(path)) for path in targets()}
        self.importing = False
        # When each test last killed, shared between processes: neighbours tend to fall to the same.
        self.kills = memoryview(mmap.mmap(-1, 8 * len(self.seconds))).cast("d")
        self.numbers = {test: number for number, test in enumerate(self.seconds)}

    def run(self):
        self.try_all([each for each in self.mutants if not swappable(each)], self.import_and_test)
        if pytest.main(PYTEST, [self]):
            sys.exit("The trials did not finish.")

    def try_all(self, mutants, trial):
        path = targets()[0]
        control = Mutant("no change", path, path.read_text(encoding="utf-8"), range(0), None)
        if os.waitpid(fork(trial, control), 0)[1]:
            sys.exit("The tests fail with no mutant, so a failure would prove nothing.")
        running = {}
        while mutants or running:
            while mutants and len(running) < os.cpu_count():
                running[fork(trial, mutants[-1])] = mutants[-1].name
                mutants.pop()
            pid, status = os.wait()
            name = running.pop(pid)
            self.verdicts[name] = OUTCOMES.get(os.waitstatus_to_exitcode(status), "not tried")
            print(f"{self.verdicts[name]:9} {name}", file=sys.__stderr__, flush=True)

    def confine(self):
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)

    def import_and_test(self, mutant):
        def get_code(loader, name, ordinary=SourceFileLoader.get_code):
            if loader.path == str(mutant.path):
                return compile(mutant.source, loader.path, "exec")
            return ordinary(loader, name)

        self.confine()
        SourceFileLoader.get_code, self.importing = get_code, True
        pytest.main(PYTEST, [self])
        return KILLED  # it could not even be imported

    def swap_and_test(self, mutant):
        self.confine()
        items = self.items
        if mutant.function is not None:
            swap(self.functions[str(mutant.path), mutant.function], mutant)
            reach = self.reach[mutant.path]
            tests = {test for line in mutant.lines for test in reach.get(line, ())}
            items = [item for item in items if item.nodeid in tests]
        self.test(items)

    def test(self, items):
        def promise(item):
            return -self.kills[self.numbers[item.nodeid]], self.seconds[item.nodeid]

        items = sorted(items, key=promise)
        for item, following in zip(items, [*items[1:], None], strict=False):
            limit = 0.5 + 3 * self.seconds[item.nodeid]
            signal.setitimer(signal.ITIMER_PROF, limit)  # processor time, which load leaves alone
            signal.setitimer(signal.ITIMER_REAL, 20 * limit)
            try:
                item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
            except BaseException:
                os._exit(KILLED)
        os._exit(0)

    def pytest_sessionstart(self):
        phases = [hypothesis.Phase.generate]
        hypothesis.settings.register_profile("unshrunk", hypothesis.settings(), phases=phases)
        hypothesis.settings.load_profile("unshrunk")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item, call):
        if call.excinfo is not None:
            self.kills[self.numbers[item.nodeid]] = time.monotonic()
            os._exit(KILLED)

    def pytest_runtestloop(self, session):
        self.items = session.items
        if self.importing:
            return True if session.testsfailed else self.test(self.items)
        gc.unfreeze()  # frozen objects are not listed, and conftest.py has frozen the imports
        self.functions = {
            (each.__code__.co_filename, each.__code__.co_qualname): each
            for each in gc.get_objects()
            if type(each) is FunctionType
        }
        gc.freeze()
        self.try_all(list(filter(swappable, self.mutants)), self.swap_and_test)
        return True


def swappable(mutant):
    # Without its `super()`, a method's code no longer fits its closure.
    same_closure = mutant.source.count("super()") == mutant.path.read_text().count("super()")
    return mutant.function is not None and same_closure


def swap(function, mutant):
    code = compile(mutant.source, str(mutant.path), "exec")
    for name in mutant.function.split("."):
        code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
    # Trio keeps Ctrl-C protection by code object, so the new one needs it again.
    protection = trio._core._ki._CODE_KI_PROTECTION_STATUS_WMAP
    with contextlib.suppress(KeyError):
        protection[code] = protection[function.__code__]
    function.__code__ = code


def targets():
    package = Path("nursery_guard").resolve()
    return [path for pattern in TARGETS for path in sorted(package.glob(pattern))]


def report(verdicts, complete):
    groups = tomllib.loads((HERE / "equivalent.toml").read_text(encoding="utf-8"))
    listed = {name for group in groups["equivalent"] for name in group["mutants"]}
    survivors = {name for name, verdict in verdicts.items() if verdict == "survived"}
    verdicts = verdicts | dict.fromkeys(survivors & listed, "equivalent")
    faults = [f"{v}: {name}" for name, v in verdicts.items() if v in ("survived", "not tried")]
    if complete:
        faults += [f"listed, but no survivor: {name}" for name in sorted(listed - survivors)]
    counts = [f"{count} {verdict}" for verdict, count in Counter(verdicts.values()).most_common()]
    print(*faults, f"{len(verdicts)} mutants: {', '.join(counts)}", sep="\n")
    return bool(faults)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default="", help="only mutants with this in their name")
    parser.add_argument("--again", action="store_true", help="skip those already caught")
    options = parser.parse_args()
    verdicts = json.loads(VERDICTS.read_text()) if VERDICTS.exists() else {}
    caught = {name for name, v in verdicts.items() if v in ("killed", "timed out")}
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    sys.dont_write_bytecode = False
    with tempfile.TemporaryDirectory() as scratch:
        for folder in ("nursery_guard", "tests"):
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(PROJECT / folder, Path(scratch, folder), ignore=ignore)
        shutil.copy(PROJECT / "pyproject.toml", scratch)
        os.chdir(scratch)
        sys.path.insert(0, os.getcwd())
        if os.waitpid(fork(Survey().run), 0)[1]:
            return "The tests must pass first."
        chosen = [m for path in targets() for m in mutants_of(path) if options.text in m.name]
        gc.collect()
        gc.freeze()  # or each fork would spend its time collecting what it inherits
        try:
            Trials([m for m in chosen if not (options.again and m.name in caught)], verdicts).run()
        finally:
            VERDICTS.parent.mkdir(exist_ok=True)
            VERDICTS.write_text(json.dumps(verdicts))
    return report({m.name: verdicts[m.name] for m in chosen}, complete=not options.text)


sys.exit(main())
