"""Builds a denoiser of diffusers from its folder or Hub id, and makes up its inputs."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxfuse.integrations.checkpoints import META, check_depth
from fxfuse.integrations.errors import BadInput, as_bad_input
from fxfuse.integrations.inputs import DEFAULT_BATCH, DEFAULT_LENGTH, within_limit
from fxfuse.integrations.quantised_checkpoints import Quantisation
from fxfuse.integrations.source import Source

DENOISERS = ("transformer", "unet")  # the parts of a pipeline that do nearly all of its work
_TEXT_WIDTHS = ("joint_attention_dim", "text_dim", "text_embed_dim", "caption_channels", "cross_attention_dim")


@dataclass(frozen=True)
class DiffusionCheckpoint:
    source: Source
    fields: Mapping[str, Any]
    model_class: Any

    @property
    def has_weights(self) -> bool:
        return self.source.holds("diffusion_pytorch_model*")

    @property
    def quantisation(self) -> Quantisation | None:
        settings = self.fields.get("quantization_config")
        return Quantisation(self.source, settings) if isinstance(settings, Mapping) and settings else None

    def shell(self, dtype: torch.dtype | None, attention: str | None) -> tuple[Any, str | None]:
        why_plain = (
            f"{found.method}, which diffusers applies only as it loads" if (found := self.quantisation) else None
        )
        return self.build(META, dtype, attention), why_plain

    def build(self, device: torch.device, dtype: torch.dtype | None, attention: str | None) -> Any:
        self._refuse(attention)
        with as_bad_input(f"cannot build {self.source.name}", "Check its config.json."), device:
            model = self.model_class.from_config(dict(self.fields)).eval()
        return model if dtype is None else torch.nn.Module.to(model, dtype)

    def load(self, dtype: torch.dtype | None, attention: str | None) -> tuple[Any, list[str]]:
        self._refuse(attention)
        place = {"revision": self.source.revision, "subfolder": self.source.subfolder}
        with as_bad_input(f"cannot load {self.source.name}", "Check its weight files."):
            model, found = self.model_class.from_pretrained(
                self.source.name, torch_dtype=dtype, output_loading_info=True, **place
            )
        return model.eval(), sorted(found["missing_keys"])

    def _refuse(self, attention: str | None) -> None:
        if attention is not None:
            raise BadInput(
                f"--attention is for transformers models, and {self.source.name} is not one", "Leave it out."
            )


def open_denoiser(source: Source, fields: Mapping[str, Any]) -> DiffusionCheckpoint:
    check_depth(source.name, fields)
    try:
        import diffusers
    except ImportError as error:
        cause = f"{source.name} is a diffusers model, and diffusers is not installed"
        raise BadInput(cause, "Run `pip install diffusers`.") from error
    found = getattr(diffusers, str(name := fields.get("_class_name")), None)
    if not (isinstance(found, type) and issubclass(found, torch.nn.Module)):
        remedy = f"Correct it, or upgrade diffusers from {diffusers.__version__}."
        raise BadInput(f"the config of {source.name} has the unknown _class_name {name!r}", remedy)
    return DiffusionCheckpoint(source, fields, found)


def is_diffusers_model(model: object) -> bool:
    return any(each.__module__.startswith("diffusers.models.") for each in type(model).__mro__)


def denoiser_inputs(model: Any, batch: int | None, length: int | None) -> dict[str, Tensor]:
    """Returns reproducible keyword inputs on the CPU, with `length` tokens of text and about as many of the image."""
    config, batch, length = model.config, batch or DEFAULT_BATCH, length or DEFAULT_LENGTH
    takes, generator = inspect.signature(model.forward).parameters, torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(within_limit(*shape), generator=generator).to(model.dtype)

    if "timestep" not in takes or not (main := next((n for n in ("hidden_states", "sample") if n in takes), None)):
        raise BadInput(f"{type(model).__name__} is not a denoiser", "Return it with its inputs from a file.py:factory.")
    side, patch = math.isqrt(length - 1) + 1, config.get("patch_size") or 2 ** len(config.get("down_block_types", ()))
    if "img_ids" in takes:  # its patches come as a sequence
        inputs = {
            main: noise(batch, length, config.in_channels),
            "img_ids": noise(length, 3),
            "txt_ids": noise(length, 3),
        }
    elif isinstance(patch, int):
        inputs = {main: noise(batch, config.in_channels, side * patch, side * patch)}
    else:  # one frame of a video
        inputs = {main: noise(batch, config.in_channels, patch[0], *(side * each for each in patch[1:]))}
    inputs["timestep"] = torch.rand(batch, generator=generator).to(model.dtype)
    if "encoder_hidden_states" in takes and (width := next(filter(None, map(config.get, _TEXT_WIDTHS)), None)):
        inputs["encoder_hidden_states"] = noise(batch, length, width)
    if "pooled_projections" in takes and config.get("pooled_projection_dim"):
        inputs["pooled_projections"] = noise(batch, config.pooled_projection_dim)
    if "guidance" in takes and config.get("guidance_embeds"):
        inputs["guidance"] = noise(batch)
    if "class_labels" in takes and config.get("num_embeds_ada_norm") and "encoder_hidden_states" not in inputs:
        inputs["class_labels"] = torch.zeros(batch, dtype=torch.int64)
    return inputs
