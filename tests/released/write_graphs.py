"""The script that wrote this folder's saved graphs of format 1, on torch 2.11. Never write them again.

`calls.json.gz` does not depend on torch's archives. It holds calls of the ops with their results, and all stored names.
"""

import dataclasses
import gzip
import json
from pathlib import Path

import torch

import fxfuse
from fxfuse import compat
from fxfuse.codegen.router.reference import STEPS
from fxfuse.ir.expr import PRIMITIVES, Expr, dtype_name
from fxfuse.runtime.saved import codec
from fxfuse.runtime.saved.records import CLASSES
from tests.released import write_pickles
from tests.saved import cases

FOLDER = Path(__file__).parent


def default_of(field):
    if field.default is dataclasses.MISSING:
        return None
    return field.default.name if isinstance(field.default, Expr) else repr(field.default)


def names():
    """Everything that a file may name, each with what it must go on meaning."""
    found = {f"primitive {name}": codec._ARITY[name] for name in PRIMITIVES}
    found |= {f"variable {name}": True for name in sorted(codec._NAMED_VARIABLES)}
    found |= {f"step {name}": True for name in STEPS}
    for key, cls in CLASSES.items():
        found |= {f"class {key}": True} | {f"field {key} {f.name}": default_of(f) for f in dataclasses.fields(cls)}
    for name in (name for names in compat.SAVED_OPS.values() for name in names):
        schema = getattr(torch.ops.fxfuse, name).default._schema
        found[f"op {name}"] = [f"{each.type} {each.name}" for each in schema.arguments if not each.has_default_value()]
    return found


def as_json(value):
    if isinstance(value, torch.Tensor):
        return {"dtype": dtype_name(value.dtype), "values": value.tolist()}
    if isinstance(value, torch.device):
        return {"device": value.type}
    return list(map(as_json, value)) if isinstance(value, list | tuple) else value


def from_json(data):
    if isinstance(data, dict):
        return data.get("device") or torch.tensor(data["values"], dtype=getattr(torch, data["dtype"]))
    return list(map(from_json, data)) if isinstance(data, list) else data


class Recorder(torch.fx.Interpreter):
    calls = []  # noqa: RUF012

    def call_function(self, target, args, kwargs):
        if not str(target).startswith("fxfuse."):
            return super().call_function(target, args, kwargs)
        # Coarse numbers keep the file small. Ids that are held as the bits of a float must stay as they are.
        args = torch.fx.node.map_aggregate(args, coarse)
        given, result = as_json(args), target(*args)
        self.calls.append([str(target).split(".")[1], given, as_json(result)])
        return result


def coarse(value):
    is_number = isinstance(value, torch.Tensor) and value.is_floating_point() and value.abs().max() > 1e-30
    return (value * 8).round() / 8 if is_number else value


def main():
    torch.manual_seed(0)
    for name in cases.CASES:
        _, inputs, fused = cases.rewritten(name)
        with torch.no_grad():
            Recorder(fused).run(*inputs)
    _, inputs, fused = cases.rewritten("layer", precision="int4")
    with torch.no_grad():
        Recorder(fused).run(*inputs)
    text = json.dumps({"names": names(), "calls": Recorder.calls})
    (FOLDER / "calls.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))

    inputs = write_pickles.inputs()
    fused = fxfuse.rewrite(torch.export.export(write_pickles.build(), inputs).module(), inputs, **cases.OPTIONS)
    torch.save(fused, FOLDER / "rewritten.pt")
    program = torch.export.export(fused, inputs)
    for node in program.graph.nodes:  # the rest holds the paths of source files
        node.meta = {key: node.meta[key] for key in ("val", "torch_fn") if key in node.meta}
        if node.op == "call_function":
            node.meta["nn_module_stack"] = {}
    torch.export.save(program, FOLDER / "exported.pt2")


if __name__ == "__main__":
    main()
