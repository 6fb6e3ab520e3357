"""That an optimised model is still the user's model, where devices and CUDA graphs have a say."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import peft
import torch
import transformers

import fxfuse
from benchmarks import models, serving
from benchmarks.bench import Bench, require_generated, require_no_setback, require_same
from benchmarks.cases import Case, Outcome, require
from benchmarks.replay_checks import optimized, replays, reserved, rows, stack
from fxfuse.replay.recording import Recording
from fxfuse.runtime import tuner
from fxfuse.runtime.schedules import Launch, launches


def usage_cases(bench: Bench) -> list[Case]:
    """All in fp32, where a stale value cannot hide in the tolerance."""
    runs: list[tuple[Any, ...]] = [(changes,), (moves,), (copies,), (interrupted,), (lora,), (seq2seq,)]
    runs += [(generate, mode) for mode in (_MODES if bench.gpu else ["beams"])]
    runs += [(stream, name) for name in (["encoder", *serving.CACHES] if bench.gpu else ["encoder"])]
    return [Case("/".join(["usage", check.__name__, *args]), partial(check, bench, *args)) for check, *args in runs]


class _Twins:
    def __init__(self, bench: Bench, untouched: Any) -> None:
        self.bench, self.theirs, self.ours = bench, untouched, optimized(bench, untouched, kernels="triton")
        self.error = 0.0
        self.launches: list[Launch] = []

    def change(self, edit: Callable[[Any], Any]) -> list[Any]:
        return [_seeded(edit, model) for model in (self.ours, self.theirs)]

    def check(self, use: Callable[[Any], Any], at_least: int = 2) -> None:
        """Enough calls for one to run as usual, one to be captured, and one to be replayed."""
        with replays(self.bench, at_least), launches() as seen:
            for _ in range(3):
                self.error = max(self.error, require_same(*self.change(use)))
        if not (self.bench.gpu and at_least):  # a replay repeats launches that an earlier check may have seen
            require_generated(seen, "auto")
        self.launches += seen

    def outcome(self) -> Outcome:
        require_no_setback(fxfuse.report(self.ours))
        return Outcome({"error": self.error, "launches": require_generated(self.launches, "auto")})


def _seeded(function: Callable[[Any], Any], model: Any) -> Any:
    torch.manual_seed(1)
    return function(model)


def _scaled_state(model: Any) -> dict[str, torch.Tensor]:
    return {name: tensor * 1.1 for name, tensor in model.state_dict().items()}


def changes(bench: Bench) -> Outcome:
    """Each comes after a replay, which knows addresses and not tensors."""
    twins, x = _Twins(bench, stack(bench)), rows(bench, 5)
    handles: list[Any] = []
    edits: list[Callable[[Any], Any]] = [
        lambda model: None,
        lambda model: model[1].weight.data.mul_(1.5),
        lambda model: setattr(model[1], "bias", torch.nn.Parameter(model[1].bias + 1)),
        lambda model: model.__setitem__(4, torch.nn.Linear(x.shape[1], x.shape[1], device=bench.device)),
        lambda model: model.load_state_dict(_scaled_state(model)),
        lambda model: model.load_state_dict(_scaled_state(model), assign=True),
        lambda model: handles.append(model[1].register_forward_hook(lambda module, args, output: output * 3)),
        lambda model: handles.pop(0).remove(),
        lambda model: model.half().float(),
    ]
    for edit in edits:
        twins.change(edit)
        twins.check(lambda model: model(x))
    return twins.outcome()


def moves(bench: Bench) -> Outcome:
    """To the CPU and back, and to a second GPU and across both where there is one."""
    twins, x = _Twins(bench, stack(bench)), rows(bench, 5)
    others = [torch.device("cuda", 1)] * (bench.gpu and torch.cuda.device_count() > 1)
    for device in (bench.device, torch.device("cpu"), *others, bench.device):
        twins.change(lambda model, device=device: model.to(device))  # type: ignore[misc]
        twins.check(lambda model: model(x.to(model[1].weight.device)), at_least=2 * (device.type == "cuda"))
    with warnings.catch_warnings(action="ignore", category=fxfuse.UnfusedWarning):
        require_same(torch.nn.DataParallel(twins.ours)(x), twins.theirs(x))
    return twins.outcome()


def copies(bench: Bench) -> Outcome:
    """A copy must not replay the first model's graphs, and a deleted model must give all its memory back."""
    twins, x = _Twins(bench, stack(bench)), rows(bench, 5)
    twins.check(lambda model: model(x))
    first, twins.ours = twins.ours, copy.deepcopy(twins.ours)
    first[1].weight.zero_()
    twins.check(lambda model: model(x))
    weights = sum(parameter.nbytes for parameter in first.parameters())
    reserved()
    before = torch.cuda.memory_allocated()
    del first
    reserved(), reserved()  # the first collection makes Dynamo drop the graphs, which the second frees
    require(before - torch.cuda.memory_allocated() >= weights * bench.gpu, "a deleted model keeps its weights")
    twins.check(lambda model: model(x))
    return twins.outcome()


def interrupted(bench: Bench) -> Outcome:
    """Ctrl-C in the middle of a tuning, and then of a capture."""
    twins, x = _Twins(bench, stack(bench)), rows(bench, 67)

    def interrupt(*_: Any) -> None:
        raise KeyboardInterrupt

    def capture_interrupted(self: Recording, function: Any, *args: Any, stock: Any = Recording.__init__) -> None:
        stock(self, lambda *inputs: interrupt(function(*inputs)), *args)

    interruptions = 0
    for owner, name, fault in ((tuner, "disagreement", interrupt), (Recording, "__init__", capture_interrupted)):
        with mock.patch.object(owner, name, fault):
            try:
                twins.ours(x), twins.ours(x)
            except KeyboardInterrupt:
                interruptions += 1
    require(interruptions or not bench.gpu, "nothing was interrupted")  # a stored schedule is not tuned again
    twins.check(lambda model: model(x))
    return Outcome(twins.outcome().details | {"interruptions": interruptions})


def lora(bench: Bench) -> Outcome:
    twins = _Twins(bench, bench.build("llama", "fp32", layers=2))
    config = partial(peft.LoraConfig, r=4, target_modules="all-linear", init_lora_weights=False)
    inputs, base = models.padded_batch(twins.ours, 3, 37) | {"use_cache": False, "logits_to_keep": 1}, twins.ours
    twins.ours, twins.theirs = twins.change(lambda model: peft.get_peft_model(model, config()).eval())
    edits: list[Callable[[Any], Any]] = [
        lambda model: None,
        lambda model: model.merge_adapter(),
        lambda model: model.unmerge_adapter(),
        lambda model: (model.add_adapter("other", config()), model.set_adapter("other"), model.eval()),
        lambda model: model.disable_adapter_layers(),
    ]
    for edit in edits if bench.gpu else edits[:1]:
        twins.change(edit)
        twins.check(lambda model: model(**inputs))
    twins.ours = base
    return twins.outcome()


_SCORED = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None, "pad_token_id": 0}
_MODES: dict[str, dict[str, Any]] = {
    "beams": {"num_beams": 2},
    "static": {"cache_implementation": "static"},
    "lookup": {"prompt_lookup_num_tokens": 2},
}


def generate(bench: Bench, mode: str) -> Outcome:
    """transformers' own loops, which keep outputs from step to step."""
    twins = _Twins(bench, bench.build("gpt2", "fp32", layers=2))
    inputs = models.padded_batch(twins.ours, 1 if mode == "lookup" else 3, 37) | {
        "max_new_tokens": 8 if bench.gpu else 1
    }
    twins.check(lambda model: model.generate(**inputs, **_SCORED, **_MODES[mode]), at_least=2 * (mode == "static"))
    return twins.outcome()


def seq2seq(bench: Bench) -> Outcome:
    """The encoder's output must outlast the replays that follow it."""
    sizes = {"num_layers": 2} if bench.gpu else {"num_layers": 1, "d_model": 32, "d_ff": 32, "d_kv": 16, "num_heads": 2}
    config = transformers.T5Config(**sizes, vocab_size=99, decoder_start_token_id=0)
    with bench.device:
        twins = _Twins(bench, models.randomise(transformers.T5ForConditionalGeneration(config)).eval())
    inputs = models.padded_batch(twins.ours, 3, 37) | {"max_new_tokens": 6 if bench.gpu else 1}
    twins.check(lambda model: model.generate(**inputs, **_SCORED), at_least=0)
    require(any(r.kind == "fused" and "encoder." in r.module for r in fxfuse.report(twins.ours).remarks), "no encoder")
    return twins.outcome()


def stream(bench: Bench, name: str) -> Outcome:
    """`benchmarks.serving`, with nothing tuned, which would take longer than a case may."""
    model = models.build("bert" if name == "encoder" else "llama", layers=1).to(bench.device)
    options: dict[str, Any] = {"compiler": bench.compiler, "tune": False}
    if name == "encoder":
        served = serving.encoder(model, 500 if bench.gpu else 20, **options)
    else:
        served = serving.generation(model, name, **options)
    require(served.passed, f"too many graphs, or memory grows: {served}")
    return Outcome(vars(served))
