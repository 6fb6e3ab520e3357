"""Breaks each guard of the patterns and passes in turn, and lists those that no test notices.

    python -m tests.guards [--again LISTING] [--tries N] [-v] [pytest's arguments]

A guard is one condition under which a rule refuses. One run notes which tests make each guard refuse. Those tests then
run again with that guard switched off, the quickest first, until one fails. A guard that no test can notice must say
why, in a comment on the line above it that starts with "Untested:". The run fails if one does not, or if too many do.
"""

import ast
import builtins
import gc
import importlib
import importlib.machinery
import multiprocessing
import re
import signal
import sys
import time
from collections import defaultdict
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

ROOT = Path(__file__).parents[1]
GUARDED = sorted(path for folder in ("patterns", "passes") for path in (ROOT / "fxfuse" / folder).rglob("*.py"))
TESTS = ["tests/near_misses", "tests/patterns", "tests/passes", "tests/training/test_autograd.py"]
TESTS += ["tests/training/test_loss.py", "tests/usage/test_report.py", "tests/usage/test_unseen.py"]
MAX_UNNOTICED = 20
TRIES_WITH_A_REASON = 5  # a guard that only saves time may refuse in every test
LONGEST_TEST_S = 300
SPARE_CPU_S = 5  # beyond twice a test's own time, before it counts as an endless loop
REFUSALS = ("None", "False", "[]", "{}", "Miss", "miss", "declined", "_declined", "_CannotReorient")


@dataclass(frozen=True)
class Guard:
    path: Path
    line: int
    condition: str

    def __str__(self):
        return f"{self.path.relative_to(ROOT)}:{self.line}: {self.condition}"


class Guards(ast.NodeTransformer):
    """Passes each guard's condition through `check`."""

    def __init__(self):
        self.places, self.refused, self.broken, self.path = [], set(), None, None

    def install(self):
        assert not any(name.startswith(("fxfuse.patterns", "fxfuse.passes")) for name in sys.modules)
        codes, get_code = {}, importlib.machinery.SourceFileLoader.get_code
        for path in GUARDED:
            self.path = path
            codes[str(path)] = compile(ast.fix_missing_locations(self.visit(ast.parse(path.read_text()))), path, "exec")

        def instrumented(loader, name):
            return codes.get(loader.get_filename(name)) or get_code(loader, name)

        builtins._guard, importlib.machinery.SourceFileLoader.get_code = self.check, instrumented
        assert Path(importlib.import_module("fxfuse.patterns").__file__) in GUARDED, "fxfuse is another checkout's"

    def check(self, number, value, refusing):
        if bool(value) != refusing:
            return value
        self.refused.add(number)
        return not refusing if number == self.broken else value

    def reasons(self):
        """From the comments, by the number of the guard."""
        found = {}
        for path in GUARDED:
            source = path.read_text()
            for comment in re.finditer(r"^ *# Untested: (.+\n(?: *#.*\n)*)", source, re.MULTILINE):
                line = source.count("\n", 0, comment.end()) + 1
                below = [number for number, guard in enumerate(self.places) if (guard.path, guard.line) == (path, line)]
                assert len(below) == 1, f"{path}:{line} follows a reason, so it must hold exactly one guard"
                found[below[0]] = " ".join(comment[1].replace("#", "").split())
        return found

    def wrapped(self, test, refusing):
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or if refusing else ast.And):
            return ast.BoolOp(test.op, [self.wrapped(value, refusing) for value in test.values])
        self.places.append(Guard(self.path, test.lineno, ast.unparse(test)))
        arguments = [ast.Constant(len(self.places) - 1), test, ast.Constant(refusing)]
        return ast.Call(ast.Name("_guard", ast.Load()), arguments, [])

    def visit_If(self, node):
        if refuses(node.body[-1]):
            node.test = self.wrapped(node.test, True)
        return self.generic_visit(node)

    def visit_Return(self, node):
        result = node.value
        if isinstance(result, ast.IfExp) and is_refusal(result.body) != is_refusal(result.orelse):
            result.test = self.wrapped(result.test, is_refusal(result.body))
        elif isinstance(result, ast.BoolOp) and isinstance(result.op, ast.And):
            node.value = self.wrapped(result, False)
        return node


def refuses(statement):
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Yield):
        return is_refusal(statement.value.value)
    if isinstance(statement, ast.Return | ast.Raise):
        return is_refusal(statement.value if isinstance(statement, ast.Return) else statement.exc)
    return isinstance(statement, ast.Continue | ast.Break)


def is_refusal(result):
    return result is None or ast.unparse(getattr(result, "func", result)) in REFUSALS


class Trial:
    """A pytest plugin."""

    def __init__(self):
        self.child, self.failed = None, False

    def pytest_addoption(self, parser):
        parser.addoption("--again", type=Path, help="break only the guards that this earlier output lists")
        parser.addoption("--tries", type=int, help="the most tests to run against one guard; by default, all")

    def pytest_runtestloop(self, session):
        assert not session.testsfailed, "some tests could not be collected"
        chosen, reasons, option = dict(enumerate(GUARDS.places)), GUARDS.reasons(), session.config.option
        if option.again:
            listed = set(map(unnumbered, option.again.read_text().splitlines()))
            chosen = {number: guard for number, guard in chosen.items() if unnumbered(str(guard)) in listed}
        ITEMS.extend(session.items)
        passes(ITEMS[0])  # so that each child starts with what a first compilation imports
        gc.collect()
        gc.freeze()  # or a child's first collection copies all of the parent's memory
        triggers, unnoticed = self.triggers(), set()
        witnesses = session.config.cache.get("guards/witnesses", {})  # the tests that noticed in earlier runs go first
        for number, guard in chosen.items():
            name = unnumbered(str(guard))
            ranked = sorted(triggers[number], key=lambda test: (ITEMS[test[1]].nodeid != witnesses.get(name), test))
            tried = ranked[: TRIES_WITH_A_REASON if number in reasons else option.tries]
            witness = next((ITEMS[index].nodeid for cost, index in tried if self.notices(index, cost, number)), None)
            if witness is None:
                unnoticed.add(number)
                verdict = f"unnoticed by {len(tried)} of {len(triggers[number])}" if tried else "never refuses"
                print(f"{verdict:24}{guard}\n{'':28}{reasons.get(number, 'It gives no reason.')}", flush=True)
                continue
            witnesses[name] = witness
            session.config.cache.set("guards/witnesses", witnesses)
            if option.verbose >= 0:
                print(f"{witness} notices {guard.path.name}:{guard.line}: {guard.condition}", flush=True)
        self.end_child()
        unexplained = len(unnoticed - reasons.keys())
        self.failed = unexplained > 0 or len(unnoticed) > MAX_UNNOTICED
        print(
            f"The tests notice {len(chosen) - len(unnoticed)} of {len(chosen)} broken guards. "
            f"{len(unnoticed)} are unnoticed (at most {MAX_UNNOTICED} may be), {unexplained} of them without a reason."
        )
        return True

    def triggers(self):
        """For each guard, the tests that make it refuse, each after its time."""
        found = defaultdict(list)
        for index, item in enumerate(ITEMS):
            if (ran := self.in_child(index, LONGEST_TEST_S, None)) is None:
                pytest.exit(f"{item.nodeid} fails with no guard broken", 1)
            seconds, refused = ran
            for number in refused:
                found[number].append((seconds, index))
        return found

    def notices(self, index, seconds, number):
        """The test must also pass again with the guard back, or an earlier one has damaged the child."""
        for _ in range(2):
            if self.in_child(index, 2 * seconds + SPARE_CPU_S, number):
                return False
            if self.in_child(index, LONGEST_TEST_S, None):
                return True
            self.end_child()
        pytest.exit(f"{ITEMS[index].nodeid} fails when it runs again, with no guard broken", 1)

    def in_child(self, *case):
        """A broken guard may loop for ever or let a kernel write out of bounds. A child serves until that ends it."""
        self.child = self.child or ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        try:
            return self.child.submit(run_without, *case).result()
        except BrokenProcessPool:
            self.end_child()
            return None

    def end_child(self):
        if self.child:
            self.child.shutdown()
        self.child = None


GUARDS, ITEMS = Guards(), []  # which a child inherits


def unnumbered(line):
    """A guard keeps its name when its line moves."""
    return re.sub(r".*?(fxfuse/\S+):\d+:", r"\1", line, count=1)


def passes(item):
    item._initrequest()
    return not any(report.failed for report in runtestprotocol(item, log=False, nextitem=item.session))


def run_without(index, limit, number):
    """If the test passes within `limit` CPU seconds without that guard: its time, and the guards that refused."""
    GUARDS.broken, GUARDS.refused, start = number, set(), time.process_time()
    signal.setitimer(signal.ITIMER_PROF, limit)
    return (time.process_time() - start, GUARDS.refused) if passes(ITEMS[index]) else None


def main():
    GUARDS.install()
    arguments = ["-q", "--tb=no", "--no-summary", "-m", "", "-o", f"testpaths={' '.join(TESTS)}"]
    return pytest.main([*arguments, *sys.argv[1:]], plugins=[trial := Trial()]) or trial.failed


if __name__ == "__main__":
    sys.exit(main())
