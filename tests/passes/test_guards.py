"""The part of `make guards` that is quick enough for every run."""

import ast

from tests.guards import GUARDED, MAX_UNNOTICED, Guards


def test_each_reason_stands_above_one_guard_and_there_are_not_too_many():
    guards = Guards()
    for guards.path in GUARDED:
        guards.visit(ast.parse(guards.path.read_text()))
    assert 0 < len(guards.reasons()) <= MAX_UNNOTICED
