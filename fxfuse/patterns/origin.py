"""Finds the module and the source line of the user's model that a node came from."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

import torch
from torch.fx import Node

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)
_TORCH, _OURS = (os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))


def module_of(node: Node, paths: Mapping[int, str]) -> str:
    """Returns the path of the node's innermost module. `paths` maps the `id`s in Dynamo's module stack to paths."""
    stack = node.meta.get("nn_module_stack")
    if not stack:
        return ""
    for key in reversed(stack):
        identity = key.partition("@")[0]
        if identity.isdigit() and int(identity) in paths:
            return paths[int(identity)]
    name, _ = next(reversed(stack.values()))
    return re.sub(r"^(L\['\w+'\]|fn)\.?", "", name)


def source_of(node: Node) -> str:
    """Returns `file:line` of the node's innermost stack frame, preferring frames outside torch."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith(_OURS)]
    own = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return ":".join(own[-1]) if own else ""
