"""Checks a quantised checkpoint, and gives a model on the meta device the layers that loading it would."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import quantizers

from fxfuse.integrations import stored_scales, weights
from fxfuse.integrations.errors import BadInput, as_bad_input
from fxfuse.integrations.headers import Headers, headers_of
from fxfuse.integrations.quantised import fp8_experts
from fxfuse.integrations.quantised.stored import is_sound
from fxfuse.integrations.source import Source
from fxfuse.ir.limits import FP8
from fxfuse.reports.text import summary

# The methods whose layers fxfuse knows, with what transformers needs to load each.
_PACKAGES = {"bitsandbytes": ("bitsandbytes", "accelerate"), "torchao": ("torchao",), "fp8": ("accelerate",)}


class CannotShow(Exception):
    """The quantised layers cannot be built without their weights. The message says why."""


@dataclass(frozen=True)
class Quantisation:
    source: Source
    settings: Mapping[str, Any]  # the config's `quantization_config`

    @property
    def method(self) -> str:
        is_bitsandbytes = self.settings.get("load_in_4bit") or self.settings.get("load_in_8bit")  # in old ones
        return str(self.settings.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "an unnamed method"))

    def check_loadable(self) -> None:
        found = f"{self.source.name} is quantised with {self.method}"
        if package := self._absent_package():
            raise BadInput(f"{found}, and {package} is not installed", f"Run `pip install {package}`.")
        # transformers would only warn, and load the codes as weights.
        if self.method not in (*_PACKAGES, *quantizers.auto.AUTO_QUANTIZER_MAPPING):
            raise BadInput(f"{found}, which transformers does not know", "Upgrade it, or name another checkpoint.")

    def checked_headers(self) -> Headers:
        headers = headers_of(self.source) if self.method in _PACKAGES else Headers()
        remedy = "Download it again, or quantise the model again."
        with as_bad_input(f"cannot read how {self.source.name} is quantised", remedy):
            if reason := stored_scales.why_damaged(headers, self.method, self.settings):
                raise BadInput(f"the quantised checkpoint {self.source.name} {reason}", remedy)
        return headers

    def apply(self, model: Any) -> None:
        """Quantises a model on the meta device as a GPU would hold it. After `CannotShow`, the model is of no use."""
        if self.method not in _PACKAGES:
            raise CannotShow("whose layers fxfuse leaves to their library")
        headers = self.checked_headers()
        if package := self._absent_package():
            raise CannotShow(f"and {package} is not installed")
        if self.method == "torchao" and not headers.shapes:
            raise CannotShow("whose layouts only the headers of safetensors files would tell")
        with as_bad_input(f"the quantization_config of {self.source.name} is not valid", "Correct its config.json."):
            settings = quantizers.AutoQuantizationConfig.from_dict(dict(self.settings))
            quantiser = quantizers.AutoHfQuantizer.from_config(settings, pre_quantized=True)
        try:
            with torch.device("meta"):
                _replace_layers(model, quantiser)
            keys = weights.renamed(model, [*headers.shapes, *headers.metadata], model.state_dict())[0]
            {"bitsandbytes": _bitsandbytes, "torchao": _torchao, "fp8": _block_fp8}[self.method](model, headers, keys)
        except CannotShow:
            raise
        except Exception as error:
            raise CannotShow(f"whose layers cannot be built without weights ({summary(error)})") from error

    def _absent_package(self) -> str | None:
        return next((each for each in _PACKAGES.get(self.method, ()) if not importlib.util.find_spec(each)), None)


def quantisation_of(source: Source, config: Any) -> Quantisation | None:
    """`from_pretrained` applies a config's quantisation, but `from_config` does not."""
    for part in (config, config.get_text_config(decoder=True)):
        if isinstance(fields := getattr(part, "quantization_config", None), Mapping) and fields:
            return Quantisation(source, fields)
    return None


def _replace_layers(model: Any, quantiser: Any) -> None:
    dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
    quantiser.preprocess_model(model=model, dtype=model.dtype, device_map=None, checkpoint_files=None)
    for name, parameter in model.named_parameters():  # the new layers have the default dtype
        if parameter.dtype == torch.float32 and name in dtypes:
            parameter.data = parameter.data.to(dtypes[name])
    model.hf_quantizer = quantiser
    quantiser.postprocess_model(model)
    model.eval()


def _bitsandbytes(model: Any, headers: Headers, keys: Mapping[str, str]) -> None:
    import bitsandbytes as bnb

    for path, module in model.named_modules():
        if isinstance(module, bnb.nn.Linear8bitLt):
            module.state.CB, module.state.SCB = module.weight.data, torch.empty(module.out_features, device="meta")
        elif isinstance(module, bnb.nn.Linear4bit):
            weight: Any = module.weight
            weight.data, weight.quant_state = bnb.functional.quantize_4bit(
                torch.empty(module.out_features, module.in_features, dtype=model.dtype, device="meta"),
                blocksize=stored_scales.block_of(headers, keys.get(f"{path}.weight", "")),
                compress_statistics=weight.compress_statistics,
                quant_type=weight.quant_type,
                quant_storage=weight.quant_storage,
            )
            module.quant_state, weight.bnb_quantized = weight.quant_state, True


def _torchao(model: Any, headers: Headers, keys: Mapping[str, str]) -> None:
    from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict

    stored = unflatten_tensor_state_dict({key: headers.on_meta(key) for key in headers.shapes}, headers.metadata)[0]
    names = {key: name for name, key in keys.items()}
    for key, tensor in stored.items():
        if type(tensor) is not torch.Tensor:
            path, _, name = names[key].rpartition(".")
            setattr(model.get_submodule(path), name, torch.nn.Parameter(tensor, requires_grad=False))


def _block_fp8(model: Any, headers: Headers, keys: Mapping[str, str]) -> None:
    for name, parameter in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        is_read = fp8_experts.are_experts(module) and all(map(is_sound, fp8_experts.read(module, model.dtype)))
        if parameter.dtype in FP8 and not (is_read or isinstance(module, torch.nn.Linear)):
            raise CannotShow(f"and transformers runs {name} on kernels that need a GPU")
