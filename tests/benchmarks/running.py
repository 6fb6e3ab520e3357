"""Runs a part's sample in the test's own process, which saves a worker's imports."""

import pickle
from collections import deque

import torch

from benchmarks.parts import parts


def run_part(bench, name):
    """The details of each case, and of each case that those find."""
    (part,) = (part for part in parts(bench) if part.name == name)
    queue, details = deque(part.cases), {}
    while queue:
        case = pickle.loads(pickle.dumps(queue.popleft()))
        with torch.no_grad():
            outcome = case.run()
        details[case.name] = outcome.details
        queue.extend(outcome.cases)
        torch.compiler.reset()  # as a worker does
    return details
