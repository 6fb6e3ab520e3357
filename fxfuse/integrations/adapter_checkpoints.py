"""Builds a transformers model with a PEFT adapter, from the adapter's folder or Hub id."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from fxfuse.integrations.checkpoints import META, Checkpoint, open_checkpoint
from fxfuse.integrations.errors import BadInput, as_bad_input
from fxfuse.integrations.quantised_checkpoints import Quantisation
from fxfuse.integrations.source import Source

_HEADS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


@dataclass(frozen=True)
class AdapterCheckpoint:
    """The adapter's layers go into the base model, which stays a transformers model."""

    source: Source
    base: Checkpoint
    settings: Any  # PEFT's config

    @property
    def has_weights(self) -> bool:
        return self.base.has_weights and self.source.holds("adapter_model.*")

    @property
    def quantisation(self) -> Quantisation | None:
        return self.base.quantisation

    def shell(self, dtype: torch.dtype | None, attention: str | None) -> tuple[Any, str | None]:
        model, why_plain = self.base.shell(dtype, attention)
        return self._adapted(model, META), why_plain

    def build(self, device: torch.device, dtype: torch.dtype | None, attention: str | None) -> Any:
        return self._adapted(self.base.build(device, dtype, attention), device)

    def _adapted(self, model: Any, device: torch.device) -> Any:
        with self._as_bad_input(), device:
            model.add_adapter(self.settings)
        return model.eval()

    def load(self, dtype: torch.dtype | None, attention: str | None) -> tuple[Any, list[str]]:
        model, missing = self.base.load(dtype, attention)
        with self._as_bad_input():
            model.load_adapter(self.source.name, adapter_kwargs={"revision": self.source.revision})
        # The adapter brings the head of its own task.
        saved = [f"{name}." for name in getattr(self.settings, "modules_to_save", None) or ()]
        return model.eval(), [name for name in missing if not any(each in name for each in saved)]

    def _as_bad_input(self) -> Any:
        cause = f"the adapter {self.source.name} does not fit its base model {self.base.source.name}"
        return as_bad_input(cause, "Check its adapter_config.json and its weights.")


def open_adapter(source: Source, fields: Mapping[str, Any], *, trust_remote_code: bool) -> AdapterCheckpoint:
    try:
        import peft
    except ImportError as error:
        raise BadInput(
            f"{source.name} is a PEFT adapter, and PEFT is not installed", "Run `pip install peft`."
        ) from error
    with as_bad_input(f"the adapter_config.json of {source.name} is not valid", "Correct it, or upgrade PEFT."):
        settings: Any = peft.PeftConfig.from_pretrained(source.name, revision=source.revision)
    if settings.is_prompt_learning:
        raise BadInput(f"{source.name} is a learnt prompt, which changes no layer", "Name its base model instead.")
    remedy = "Set base_model_name_or_path in its adapter_config.json to that model's folder or Hub id."
    if not isinstance(name := fields.get("base_model_name_or_path"), str) or not name:
        raise BadInput(f"the adapter {source.name} names no base model", remedy)
    try:
        base = open_checkpoint(name, revision=fields.get("revision"), trust_remote_code=trust_remote_code)
    except BadInput as error:
        raise BadInput(f"{source.name} adapts {name}, but {error.cause}", f"{error.remedy} {remedy}") from error
    if head := _HEADS.get(str(fields.get("task_type"))):
        base = replace(base, model_class=getattr(transformers, head))
    return AdapterCheckpoint(source, base, settings)
