"""Turns the MODEL argument and its flags into a module and the inputs of one call."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from fxfuse import private
from fxfuse.api import restore
from fxfuse.cli.factory import Inputs, call_factory, names_factory
from fxfuse.cli.flags import Request
from fxfuse.cli.terminal import Terminal
from fxfuse.frontend import abilities
from fxfuse.frontend.analysis import Analysis, analyse, copies_for_tracing
from fxfuse.inspection.layers import find_layers
from fxfuse.integrations import substitutes
from fxfuse.integrations.checkpoints import META
from fxfuse.integrations.dequantising import dequantising, settle
from fxfuse.integrations.diffusion import denoiser_inputs, is_diffusers_model
from fxfuse.integrations.errors import BadInput, as_bad_input
from fxfuse.integrations.formats import CONFIGS, open_any
from fxfuse.integrations.inputs import decode_inputs, made_up_inputs
from fxfuse.integrations.library import is_transformers_model, no_bars_in_a_pipe
from fxfuse.integrations.quantised import linears
from fxfuse.integrations.quantised_tensors import quantised_parameters, stored_bytes, value_count
from fxfuse.integrations.source import Source
from fxfuse.ir.expr import dtype_name
from fxfuse.options import Options
from fxfuse.private import dynamo
from fxfuse.reports.remarks import Remark
from fxfuse.reports.text import counted

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_SHOWN_PLAIN = (
    "the checkpoint is quantized with {}; its layers are plain here, and `optimize` may fuse less than this, "
    "which a file.py:factory that loads it would show"
)


@dataclass(frozen=True)
class Subject:
    model: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_step: bool = False
    remarks: tuple[Remark, ...] = ()  # on the model itself, which no trace gives

    @property
    def dtypes(self) -> set[torch.dtype]:
        return {parameter.dtype for parameter in self.model.parameters() if parameter.is_floating_point()}

    @property
    def layers(self) -> set[str]:
        return set(find_layers(self.model))

    @property
    def facts(self) -> str:
        named = [*(("input", value) for value in self.args), *self.kwargs.items()]
        inputs = [f"{name} {list(value.shape)}" for name, value in named if isinstance(value, torch.Tensor)]
        parameters = counted(sum(map(value_count, self.model.parameters())), "parameter")
        return ", ".join([parameters, *sorted(map(dtype_name, self.dtypes)), *["decode"] * self.is_step, *inputs])

    def __str__(self) -> str:
        return f"{type(self.model).__name__}: {self.facts}"


def pick_device(name: str | None) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    present = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name is not None and name not in present:
        raise BadInput(f"this machine has no --device {name!r}", f"Choose one of {', '.join(present)}.")
    return torch.device(name or ("cuda" if gpus else "cpu"))


def load_subject(terminal: Terminal, request: Request, device: torch.device) -> Subject:
    """Loads the model and its inputs. On `META` no weights are loaded, unless the user's factory loads them."""
    abilities.require(abilities.FUSING)
    if request.revision is not None and (names_factory(request.model) or os.path.exists(_folder_or_id(request.model))):
        raise BadInput(f"--revision is for a Hub id, and {request.model} is on this machine", "Leave it out.")
    dtype = getattr(torch, request.dtype_name) if request.dtype_name else None
    torch.manual_seed(0)
    with terminal.progress(f"Loading {request.model}"), no_bars_in_a_pipe():
        if names_factory(request.model):
            (model, inputs), why_plain = _from_factory(request, device, dtype), None
        else:
            (model, why_plain), inputs = _from_checkpoint(terminal, request, device, dtype), None
        if inputs is None:
            with as_bad_input("cannot make up the inputs", "Return them with the model from a file.py:factory."):
                make = denoiser_inputs if is_diffusers_model(model) else made_up_inputs
                inputs = (), make(model, request.batch, request.length)
        target = None if device == META else device
        with as_bad_input(f"cannot move the model to {device}", "Pick another --device, or a narrower --dtype."):
            subject = Subject(model if target is None else model.to(target), *_moved(inputs, target, dtype))
    try:
        linears.check(model)
    except ValueError as error:
        raise BadInput(str(error), "Download it again, or quantise the model again.") from error
    settle(model)
    remarks = [Remark("declined", "graph", "", "", _SHOWN_PLAIN.format(why_plain))] if why_plain else []
    subject = replace(subject, remarks=(*remarks, *linears.remarks_on(model)))
    return _after_prefill(terminal, subject) if request.decode else subject


def traced(terminal: Terminal, subject: Subject, options: Options, *, dynamic: bool) -> Analysis:
    """Traces and analyses the model. A failing pass only gives a remark, so any exception is blamed on the model."""
    name = type(subject.model).__name__
    with (
        terminal.progress(f"Tracing {name}"),
        as_bad_input(f"{name} fails on its inputs", "Return inputs that suit it from a file.py:factory."),
        substitutes.installed(subject.model, options),
    ):
        found = analyse(subject.model, subject.args, subject.kwargs, options, dynamic=dynamic, keeps_history=True)
    found.note(subject.remarks)
    return found


def _after_prefill(terminal: Terminal, subject: Subject) -> Subject:
    """Returns `subject` as a decode step. No config gives every cache's shape, so the model itself fills one."""
    if is_diffusers_model(subject.model):
        raise BadInput(f"{type(subject.model).__name__} does not decode on a cache", "Leave out --decode.")
    model, _, prompt, mode = copies_for_tracing(subject.model, (), subject.kwargs)
    if mode is None:
        model = dequantising(model, Options())
    else:  # a library's matmul may need values or a GPU
        for name, _ in quantised_parameters(subject.model):
            if isinstance(linear := model.get_submodule(name.rpartition(".")[0]), torch.nn.Linear):
                vars(linear)["forward"] = lambda x, width=linear.out_features: x.new_empty(*x.shape[:-1], width)
    with (
        terminal.progress("Filling the cache"),
        as_bad_input(f"cannot fill a cache for {type(model).__name__}", "Leave out --decode, or try another --dtype."),
        mode or contextlib.nullcontext(),
    ):
        return replace(subject, args=(), kwargs=decode_inputs(model, prompt), is_step=True)


def _from_checkpoint(
    terminal: Terminal, request: Request, device: torch.device, dtype: torch.dtype | None
) -> tuple[Any, str | None]:
    """Returns the model and, on `META`, why it is plain though the checkpoint is quantised."""
    source = Source(_folder_or_id(request.model), request.revision)
    checkpoint = open_any(source, trust_remote_code=request.trust_remote_code)
    quantisation = checkpoint.quantisation
    if device == META:
        return checkpoint.shell(dtype, request.attention)
    if not checkpoint.has_weights:
        _check_memory(checkpoint.build(META, dtype, request.attention))
        model = checkpoint.build(device, dtype, request.attention)
        plain = f" They are not quantised with {quantisation.method}." if quantisation else ""
        terminal.notice(f"{source.name} holds no weights, so they are random, from a fixed seed.{plain}")
        return model, None
    shell, why_plain = checkpoint.shell(dtype, request.attention)
    if why_plain is None:  # or its size says nothing
        _check_memory(shell)
    model, missing = checkpoint.load(dtype, request.attention)
    if missing:
        terminal.notice(f"{source.name} lacks {counted(len(missing), 'weight')}, now random: {missing[0]}, ...")
    if quantisation and quantisation.method == "fp8" and not any(quantised_parameters(model)):
        terminal.notice(
            f"transformers has dequantised {source.name}, as it does without a GPU of compute capability 8.9. "
            "Only plain linears run here, and no kernel reads FP8."
        )
    return model, None


def _check_memory(shell: torch.nn.Module) -> None:
    """Refuses weights that exceed this machine's memory, or the system would kill the process minutes later."""
    needed, present = sum(map(stored_bytes, shell.parameters())), psutil.virtual_memory().total
    if needed > present:
        raise BadInput(
            f"the weights take {needed / 1e9:,.0f} GB, and this machine has {present / 1e9:,.0f} GB of memory",
            "Lower the number of layers in a copy of config.json. `fxfuse inspect` needs no weights.",
        )


def _folder_or_id(text: str) -> str:
    path = Path(os.path.expanduser(text))
    if text and os.path.isdir(path):
        return str(path)
    if os.path.isfile(path):
        if path.name in CONFIGS:
            return str(path.parent)
        if path.suffix.lower() == ".json":
            return str(path)
        raise BadInput(f"{text} is a file", "Name the folder that holds config.json, a Hub id, or file.py:factory.")
    if not _HUB_ID.fullmatch(text) or path.suffix.lower() == ".json":
        raise BadInput(
            f"there is no folder or file {text!r}", "MODEL is a folder, a config.json, a Hub id, or file.py:factory."
        )
    return text


def _from_factory(request: Request, device: torch.device, dtype: torch.dtype | None) -> tuple[Any, Inputs | None]:
    model: Any
    model, inputs = call_factory(request.model)
    kind = type(model).__name__
    if isinstance(model, torch.jit.ScriptModule) or dynamo.is_compiled_wrapper(model):
        raise BadInput(f"{request.model} returned a compiled model", "Return it as it was before compiling.")
    if inputs is None and not (is_transformers_model(model) or is_diffusers_model(model)):
        raise BadInput(f"{request.model} returned a {kind} without inputs", "Return (model, args) or (model, kwargs).")
    if inputs is not None and (request.batch or request.length or request.decode):
        raise BadInput(f"{request.model} returns its own inputs", "Leave out --batch, --length and --decode.")
    if device != META and any(parameter.is_meta for parameter in model.parameters()):
        raise BadInput(f"{request.model} returned a model on the meta device", "Running it takes real weights.")
    if request.attention is not None:
        if not is_transformers_model(model):
            raise BadInput(f"--attention is for transformers models, and {kind} is not one", "Leave it out.")
        with as_bad_input(f"{kind} cannot use --attention {request.attention}", "Leave it out."):
            model.set_attn_implementation(request.attention)
    # A model that is already optimised would be compared with itself.
    model = restore(model).eval()
    if dtype is not None and (found := next(quantised_parameters(model), None)):
        raise BadInput(f"--dtype cannot cast {found[0]}, which is quantised", f"Set the dtype in {request.model}.")
    return (model if dtype is None else model.to(dtype)), inputs


def _moved(inputs: Inputs, device: torch.device | None, dtype: torch.dtype | None) -> Inputs:
    leaves, structure = private.tree_flatten(inputs)
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            leaves[index] = leaf.detach().to(device=device, dtype=dtype if leaf.is_floating_point() else None)
    return private.tree_unflatten(leaves, structure)
