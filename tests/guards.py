"""Breaks each guard of the patterns and passes in turn, and lists those that no test notices.

    python -m tests.guards [--again LISTING] [--tries N] [pytest's arguments]

A guard is one condition under which a rule refuses. One run notes which tests make each guard refuse, and then the
quickest of those run again with that guard switched off. `--again` takes only the guards of an earlier listing.
"""

import ast
import builtins
import gc
import importlib
import importlib.machinery
import os
import re
import signal
import sys
import time
from collections import defaultdict
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

ROOT = Path(__file__).parents[1]
GUARDED = sorted(path for folder in ("patterns", "passes") for path in (ROOT / "fxfuse" / folder).rglob("*.py"))
TESTS = ["tests/near_misses", "tests/patterns", "tests/passes", "tests/test_limits.py"]
TIMEOUT_S = 60
REFUSALS = ("None", "False", "[]", "Miss", "miss", "declined", "_declined", "_Unturnable")


class Guards(ast.NodeTransformer):
    """Passes each guard's condition through `check`."""

    def __init__(self):
        self.places, self.refused, self.broken, self.path = [], set(), None, None

    def install(self):
        assert not any(name.startswith(("fxfuse.patterns", "fxfuse.passes")) for name in sys.modules)
        codes, get_code = {}, importlib.machinery.SourceFileLoader.get_code
        for path in GUARDED:
            self.path = path.relative_to(ROOT)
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

    def wrapped(self, test, refusing):
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or if refusing else ast.And):
            return ast.BoolOp(test.op, [self.wrapped(value, refusing) for value in test.values])
        self.places.append(f"{self.path}:{test.lineno}: {ast.unparse(test)}")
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

    def __init__(self, guards):
        self.guards, self.repeatable = guards, set()

    def pytest_addoption(self, parser):
        parser.addoption("--again", type=Path, help="break only the guards that this earlier output lists")
        parser.addoption("--tries", type=int, default=3, help="the most tests to run against one guard")

    def pytest_runtestloop(self, session):
        assert not session.testsfailed, "some tests could not be collected"
        chosen = dict(enumerate(self.guards.places))
        if listing := session.config.getoption("again"):
            listed = set(map(unnumbered, listing.read_text().splitlines()))
            chosen = {number: place for number, place in chosen.items() if unnumbered(place) in listed}
        triggers, tries, unnoticed = self.triggers(session.items), session.config.getoption("tries"), 0
        gc.collect()
        gc.freeze()  # or each child's first collection copies all of the parent's memory
        for number, place in chosen.items():
            quickest = [item for _, item in sorted(triggers[number], key=lambda pair: pair[0])[:tries]]
            if not any(self.notices(item, number) for item in quickest):
                unnoticed += 1
                verdict = f"unnoticed by {len(quickest)} of {len(triggers[number])}" if quickest else "never refuses"
                print(f"{verdict:22}{place}", flush=True)
        print(f"The tests notice {len(chosen) - unnoticed} of {len(chosen)} broken guards.")
        return True

    def triggers(self, items):
        """For each guard, the tests that make it refuse, with their times."""
        found = defaultdict(list)
        for item in items:
            self.guards.refused, start = set(), time.process_time()
            if not passes(item):
                pytest.exit(f"{item.nodeid} fails with no guard broken", 1)
            for number in self.guards.refused:
                found[number].append((time.process_time() - start, item))
        return found

    def notices(self, item, number):
        if not self.fails(item, number):
            return False
        if item not in self.repeatable and self.fails(item, None):
            pytest.exit(f"{item.nodeid} fails when it runs again, with no guard broken", 1)
        self.repeatable.add(item)
        return True

    def fails(self, item, number):
        """In a child, since a broken guard may loop for ever or let a kernel write out of bounds."""
        if (child := os.fork()) == 0:
            try:
                signal.alarm(TIMEOUT_S)
                self.guards.broken = number
                os._exit(not passes(item))
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1] != 0


def unnumbered(line):
    """A guard keeps its name when its line moves."""
    return re.sub(r".*?(fxfuse/\S+):\d+:", r"\1", line, count=1)


def passes(item):
    item._initrequest()
    return not any(report.failed for report in runtestprotocol(item, log=False))


def main():
    guards = Guards()
    guards.install()
    arguments = ["-q", "--tb=no", "--disable-warnings", "-m", "", "-o", f"testpaths={' '.join(TESTS)}"]
    return pytest.main([*arguments, *sys.argv[1:]], plugins=[Trial(guards)])


if __name__ == "__main__":
    sys.exit(main())
