"""`python -m tests.guards`: breaks each guard of the patterns and passes in turn, and lists those that no test notices.

A guard is one condition under which a rule refuses. One run notes which tests make each guard refuse, and then the
quickest of those run again with that guard switched off.
"""

import ast
import builtins
import importlib.machinery
import os
import signal
import sys
import time
from collections import defaultdict
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

ROOT = Path(__file__).parents[1]
GUARDED = (ROOT / "fxfuse/patterns", ROOT / "fxfuse/passes")
TESTS = ["tests/patterns", "tests/passes"]
TRIES, TIMEOUT_S = 3, 60
REFUSALS = ("Miss", "miss", "declined", "_declined", "_Unturnable")


class Guards(ast.NodeTransformer):
    def __init__(self):
        self.places, self.refused, self.broken, self.path = [], set(), None, None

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
        self.generic_visit(node)
        if refuses(node.body[-1]):
            node.test = self.wrapped(node.test, True)
        return node

    def visit_Return(self, node):
        if isinstance(node.value, ast.IfExp) and refuses(ast.Return(node.value.orelse)):
            node.value.test = self.wrapped(node.value.test, False)
        return node

    def pytest_runtestloop(self, session):
        triggers = defaultdict(list)
        for item in session.items:
            self.refused, start = set(), time.process_time()
            assert passes(item), f"{item.nodeid} fails with no guard broken"
            for number in self.refused:
                triggers[number].append((time.process_time() - start, item.nodeid, item))
        unnoticed = 0
        for number, place in enumerate(self.places):
            if not any(self.fails(item, number) for *_, item in sorted(triggers[number])[:TRIES]):
                unnoticed += 1
                print("unnoticed" if triggers[number] else "never refuses", place, flush=True)
        print(f"The tests notice {len(self.places) - unnoticed} of {len(self.places)} broken guards.")
        return True

    def fails(self, item, number):
        if (child := os.fork()) == 0:
            signal.alarm(TIMEOUT_S)
            self.broken = number
            os._exit(not passes(item))
        return os.waitpid(child, 0)[1] != 0


def refuses(statement):
    if isinstance(statement, ast.Return | ast.Raise):
        result = statement.value if isinstance(statement, ast.Return) else statement.exc
        text = "None" if result is None else ast.unparse(getattr(result, "func", result))
        return text in ("None", "False", "[]", *REFUSALS)
    return isinstance(statement, ast.Continue | ast.Break)


def passes(item):
    item._initrequest()
    return all(report.passed for report in runtestprotocol(item, log=False))


def main():
    guards, get_code = Guards(), importlib.machinery.SourceFileLoader.get_code

    def instrumented(loader, name):
        path = Path(loader.get_filename(name))
        if not any(path.is_relative_to(folder) for folder in GUARDED):
            return get_code(loader, name)
        guards.path = path.relative_to(ROOT)
        return compile(ast.fix_missing_locations(guards.visit(ast.parse(path.read_text()))), path, "exec")

    builtins._guard, importlib.machinery.SourceFileLoader.get_code = guards.check, instrumented
    return pytest.main(["-q", "-s", *(sys.argv[1:] or TESTS)], plugins=[guards])


if __name__ == "__main__":
    sys.exit(main())
