"""Builds a transformers model from a Hub id, a local folder or a config file, with or without its weights."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download

from fxfuse.integrations.errors import BadInput, as_bad_input
from fxfuse.reports.text import summary

MAX_LAYERS = 512
_LAYER_COUNT = re.compile(r"(n|num)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depths?")
_WEIGHT_FILES = ("*.safetensors", "*.safetensors.index.json", "pytorch_model*.bin", "pytorch_model*.bin.index.json")
_USE_FACTORY = "Pass a model of your own as file.py:factory."


@dataclass(frozen=True)
class Checkpoint:
    """A transformers checkpoint whose config has been read. `model_class` may be an Auto class."""

    name: str
    config: Any
    model_class: Any
    trust_remote_code: bool

    @property
    def has_weights(self) -> bool:
        """Whether there are weight files. A Hub repository is assumed to have them, and a lone config file has none."""
        folder = Path(self.name)
        return not folder.exists() or any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES)

    def build(self, device: torch.device, dtype: torch.dtype | None, attention: str | None) -> Any:
        """Builds the model with freshly initialised weights, or with none on the meta device."""
        settings = self._settings(dtype or self.config.dtype or torch.float32, attention)
        construct = self.model_class.from_config if self._is_auto else self.model_class._from_config
        with as_bad_input(f"cannot build {self.name}", "Check its config.json, and --attention if given."), device:
            return construct(self.config, **settings).eval()

    def load(self, dtype: torch.dtype | None, attention: str | None) -> tuple[Any, list[str]]:
        """Loads the model on the CPU. Also returns the names of the weights that were missing, and so are random."""
        settings = self._settings(dtype or "auto", attention)
        with as_bad_input(f"cannot load {self.name}", "Check its weight files, and --attention if given."):
            model, found = self.model_class.from_pretrained(
                self.name, config=self.config, output_loading_info=True, **settings
            )
        return model.eval(), sorted(found["missing_keys"])

    @property
    def _is_auto(self) -> bool:
        return not issubclass(self.model_class, transformers.PreTrainedModel)

    def _settings(self, dtype: torch.dtype | str, attention: str | None) -> dict[str, Any]:
        trust = {"trust_remote_code": self.trust_remote_code} if self._is_auto else {}
        return {"dtype": dtype, "attn_implementation": attention, **trust}


def open_checkpoint(name: str, *, trust_remote_code: bool = False) -> Checkpoint:
    """Reads and validates a checkpoint's config, without loading any weights."""
    fields = _config_fields(name)
    _check_depth(name, fields)
    model_type, own_code = fields.get("model_type"), fields.get("auto_map") or {}
    if not (isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING):
        if "AutoConfig" not in own_code:
            problem = "no model_type" if model_type is None else f"the unknown model_type {model_type!r}"
            raise BadInput(
                f"the config of {name} has {problem}",
                f"Correct it, or upgrade transformers from {transformers.__version__}. {_USE_FACTORY}",
            )
        if not trust_remote_code:
            raise BadInput(f"{name} is defined by code of its own", "Read that code, then pass --trust-remote-code.")
    with as_bad_input(f"the config of {name} is not valid", "Correct that value in its config.json."):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    return Checkpoint(name, config, _model_class(config, own_code if trust_remote_code else {}), trust_remote_code)


def quantization_method(config: Any) -> str | None:
    """Returns the quantisation method in `config`, or None. `from_pretrained` applies it, but not `from_config`."""
    for part in (config, config.get_text_config(decoder=True)):
        if isinstance(fields := getattr(part, "quantization_config", None), Mapping) and fields:
            # The oldest checkpoints of bitsandbytes name no method.
            return str(fields.get("quant_method", "bitsandbytes"))
    return None


def _config_fields(name: str) -> dict[str, Any]:
    path = Path(name)
    if path.is_dir():
        path /= transformers.CONFIG_NAME
        if not path.is_file():
            raise BadInput(f"the folder {name} holds no config.json", "Name a folder that save_pretrained wrote.")
    elif not path.is_file():
        path = _download_config(name)
    with as_bad_input(f"cannot read {path} as JSON", "Correct the file, and save it as plain UTF-8."):
        fields = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(fields, dict):
        raise BadInput(f"{path} holds no JSON object", "Use a config.json that save_pretrained wrote.")
    return fields


def _download_config(name: str) -> Path:
    """Downloads config.json from the Hub, and turns the client's long errors into short ones."""
    try:
        return Path(hf_hub_download(name, transformers.CONFIG_NAME))
    except hub_errors.GatedRepoError as error:
        raise BadInput(f"{name} is gated", "Accept its terms on the Hub, then run `hf auth login`.") from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise BadInput(
            f"{name} is neither a local folder nor a model on the Hub",
            "Check the spelling. A private model needs `hf auth login`.",
        ) from error
    except hub_errors.RemoteEntryNotFoundError as error:
        raise BadInput(f"{name} has no config.json on the Hub", _USE_FACTORY) from error
    except Exception as error:
        cause = error.__cause__ or error
        if (response := getattr(cause, "response", None)) is not None:
            raise BadInput(
                f"{name} is not a local folder, and the Hub answers {response.status_code} for it",
                "Check the spelling and your access, or try again later.",
            ) from error
        raise BadInput(
            f"{name} is not a local folder, and the Hub cannot be reached ({summary(cause)})",
            "Check the network and HF_HUB_OFFLINE, or name a local folder.",
        ) from error


def _check_depth(name: str, fields: Mapping[str, Any]) -> None:
    """Refuses an absurd number of layers, before a config class builds a list with an entry for each."""
    for key, value in fields.items():
        if isinstance(value, Mapping):
            _check_depth(name, value)
        elif _LAYER_COUNT.fullmatch(key):
            count = sum(n for n in (value if isinstance(value, list) else [value]) if isinstance(n, int | float))
            if count > MAX_LAYERS or (count < 0 and key in ("num_hidden_layers", "num_layers", "n_layer", "n_layers")):
                raise BadInput(
                    f"the config of {name} has {key} = {value}, and the limit is 0 to {MAX_LAYERS} layers",
                    "Correct it. Like layers fuse alike, so a few show as much as all.",
                )


def _model_class(config: Any, own_code: dict[str, Any]) -> Any:
    """Returns the class that the weights were saved from, or else the Auto class with the most likely head."""
    saved = config.architectures or []
    autos = [auto for auto in own_code if auto.startswith("AutoModel") and hasattr(transformers, auto)]
    if autos:
        exact = [auto for auto in autos if str(own_code[auto]).rpartition(".")[2] in saved]
        return getattr(transformers, (exact or autos)[0])
    for name in saved:
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    if type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return transformers.AutoModelForSpeechSeq2Seq
    # Encoders such as BERT have a causal head too, which is not what their checkpoints hold.
    is_encoder = config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModel
