"""Builds a transformers model from a Hub id, a local folder or a config file, with or without its weights."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from fxfuse.integrations.errors import BadInput, as_bad_input
from fxfuse.integrations.quantised_checkpoints import CannotShow, Quantisation, quantisation_of
from fxfuse.integrations.source import CONFIG, USE_FACTORY, Source

MAX_LAYERS = 512
META = torch.device("meta")
_LAYER_COUNT = re.compile(r"(n|num)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depths?")
_NEEDS_LIBRARY = "Install what that method needs."
_WEIGHT_FILES = ("*.safetensors", "*.safetensors.index.json", "pytorch_model*.bin", "pytorch_model*.bin.index.json")


@dataclass(frozen=True)
class Checkpoint:
    """A transformers checkpoint whose config has been read. `model_class` may be an Auto class."""

    source: Source
    config: Any
    model_class: Any
    trust_remote_code: bool

    @property
    def has_weights(self) -> bool:
        return self.source.holds(*_WEIGHT_FILES)

    @property
    def quantisation(self) -> Quantisation | None:
        return quantisation_of(self.source, self.config)

    def shell(self, dtype: torch.dtype | None, attention: str | None) -> tuple[Any, str | None]:
        """Builds on the meta device what `load` gives. Also returns why quantised layers are plain in it, if so."""
        model = self.build(META, dtype, attention)
        if (quantisation := self.quantisation) is None:
            return model, None
        try:
            quantisation.apply(model)
        except CannotShow as error:
            return self.build(META, dtype, attention), f"{quantisation.method}, {error}"
        return model, None

    def build(self, device: torch.device, dtype: torch.dtype | None, attention: str | None) -> Any:
        """Builds the model with freshly initialised weights, or with none on the meta device."""
        settings = self._settings(dtype or self.config.dtype or torch.float32, attention)
        construct = self.model_class.from_config if self._is_auto else self.model_class._from_config
        with (
            as_bad_input(f"cannot build {self.source.name}", "Check its config.json, and --attention if given."),
            device,
        ):
            return construct(copy.deepcopy(self.config), **settings).eval()

    def load(self, dtype: torch.dtype | None, attention: str | None) -> tuple[Any, list[str]]:
        """Loads the model on the CPU. Also returns the names of the weights that were missing, and so are random."""
        settings = self._settings(dtype or "auto", attention)
        what, remedy = self.source.name, "Check its weight files, and --attention if given."
        if quantisation := self.quantisation:
            quantisation.check_loadable()
            quantisation.checked_headers()
            what, remedy = f"{what}, which is quantised with {quantisation.method}", f"{_NEEDS_LIBRARY} {remedy}"
            if quantisation.method == "fp8":  # its scales are checked only in such files
                settings["use_safetensors"] = True
            elif quantisation.method == "bitsandbytes":  # or transformers would pick the first GPU
                settings["device_map"] = "cpu"
        with as_bad_input(f"cannot load {what}", remedy):
            model, found = self.model_class.from_pretrained(
                self.source.name,
                config=self.config,
                revision=self.source.revision,
                output_loading_info=True,
                **settings,
            )
        if quantisation:  # the files are here now, even if the Hub gave no headers before
            quantisation.checked_headers()
        return model.eval(), sorted(found["missing_keys"])

    @property
    def _is_auto(self) -> bool:
        return not issubclass(self.model_class, transformers.PreTrainedModel)

    def _settings(self, dtype: torch.dtype | str, attention: str | None) -> dict[str, Any]:
        trust = {"trust_remote_code": self.trust_remote_code} if self._is_auto else {}
        return {"dtype": dtype, "attn_implementation": attention, **trust}


def open_checkpoint(name: str, *, revision: str | None = None, trust_remote_code: bool = False) -> Checkpoint:
    """Reads and validates a checkpoint's config, without loading any weights."""
    source = Source(name, revision)
    return checkpoint_of(source, source.read(CONFIG)[1], trust_remote_code=trust_remote_code)


def checkpoint_of(source: Source, fields: Mapping[str, Any], *, trust_remote_code: bool) -> Checkpoint:
    check_depth(name := source.name, fields)
    model_type, own_code = fields.get("model_type"), fields.get("auto_map") or {}
    if not (isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING):
        if "AutoConfig" not in own_code:
            problem = "no model_type" if model_type is None else f"the unknown model_type {model_type!r}"
            raise BadInput(
                f"the config of {name} has {problem}",
                f"Correct it, or upgrade transformers from {transformers.__version__}. {USE_FACTORY}",
            )
        if not trust_remote_code:
            raise BadInput(f"{name} is defined by code of its own", "Read that code, then pass --trust-remote-code.")
    with as_bad_input(f"the config of {name} is not valid", "Correct that value in its config.json."):
        config = transformers.AutoConfig.from_pretrained(
            name, revision=source.revision, trust_remote_code=trust_remote_code
        )
    return Checkpoint(source, config, _model_class(config, own_code if trust_remote_code else {}), trust_remote_code)


def check_depth(name: str, fields: Mapping[str, Any]) -> None:
    """Refuses an absurd number of layers, before a config class builds a list with an entry for each."""
    for key, value in fields.items():
        if isinstance(value, Mapping):
            check_depth(name, value)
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
