"""Tells by its config files whether a folder or Hub id is transformers', PEFT's or diffusers', and opens it."""

from __future__ import annotations

from dataclasses import replace

from fxfuse.integrations.adapter_checkpoints import AdapterCheckpoint, open_adapter
from fxfuse.integrations.checkpoints import Checkpoint, checkpoint_of
from fxfuse.integrations.diffusion import DENOISERS, DiffusionCheckpoint, open_denoiser
from fxfuse.integrations.errors import BadInput
from fxfuse.integrations.source import CONFIG, Source

ADAPTER_CONFIG, PIPELINE_CONFIG = "adapter_config.json", "model_index.json"
CONFIGS = (CONFIG, ADAPTER_CONFIG, PIPELINE_CONFIG)


def open_any(source: Source, *, trust_remote_code: bool) -> Checkpoint | AdapterCheckpoint | DiffusionCheckpoint:
    file, fields = source.read(*CONFIGS)
    if file == ADAPTER_CONFIG:
        return open_adapter(source, fields, trust_remote_code=trust_remote_code)
    if file == PIPELINE_CONFIG:
        if (part := next((each for each in DENOISERS if each in fields), None)) is None:
            raise BadInput(f"the pipeline {source.name} has no transformer or unet", "Name the folder of one model.")
        source = replace(source, subfolder=part)
        _, fields = source.read(CONFIG)
    if "_class_name" in fields and "model_type" not in fields:
        return open_denoiser(source, fields)
    return checkpoint_of(source, fields, trust_remote_code=trust_remote_code)
