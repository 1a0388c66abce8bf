"""Reads the config and the tokenizer of the model that an `Engine` is given, by name or already loaded."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from grouptune.core.errors import InputError
from grouptune.core.image_settings import ImageSettings
from grouptune.core.validation import validate_settings
from grouptune.models.loading.loaded import disable_stock_checkpointing, info_of, take_over
from grouptune.models.loading.pretrained import ModelInfo, load_info
from grouptune.models.lora.adapters import Model, lora_config, unwrap_model
from grouptune.models.settings import AdapterSettings, ModelSettings
from grouptune.models.vision.families import tower_parameters
from grouptune.runs.folder import model_source

Tokenizer: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin


def describe_named(name: str, keys: Mapping[str, Any], images: ImageSettings) -> tuple[ModelSettings, ModelInfo]:
    """Check the [model] keys for a model that is still to be loaded, and read its tokenizer and config."""
    settings = validate_settings(ModelSettings, {**keys, "name": name})
    settings = settings.model_copy(update={"name": model_source(settings.name)})
    trusted, revision = settings.trust_remote_code, settings.revision
    return settings, load_info(settings.name, settings.chat_template, images.processor, trusted, revision=revision)


def describe_loaded(
    model: Model, tokenizer: Tokenizer | None, keys: Mapping[str, Any], images: ImageSettings
) -> tuple[ModelSettings, ModelInfo]:
    """Check the [model] keys for a loaded model, whose own device and dtype are the defaults, and describe it."""
    if not hasattr(model, "generation_config"):
        raise InputError(f"give a model's name, or a causal language model of transformers, not {model!r:.60}")
    if idle := [key for key in ("revision", "quantization", *["chat_template"] * bool(tokenizer)) if keys.get(key)]:
        raise InputError(f"{idle[0]} applies while a model or its tokenizer is loaded, and this one is loaded already")
    name = model.config.name_or_path
    own = {"device": model.device.type, "dtype": str(unwrap_model(model).dtype).removeprefix("torch.")}
    settings = validate_settings(ModelSettings, {**own, **keys, "name": name or "in memory"})
    if tokenizer is None:
        if not name:
            raise InputError("this model does not say where its tokenizer is; pass it as `tokenizer`")
        saved = load_info(name, settings.chat_template, images.processor, settings.trust_remote_code)
        tokenizer = saved.processor or saved.tokenizer
    return settings, info_of(model, tokenizer)


def prepare_loaded(model: Model, device: torch.device, adapter: AdapterSettings | None, images: ImageSettings) -> Model:
    """Move a loaded model to the device, add any new adapter, and freeze its vision tower unless that is trained."""
    disable_stock_checkpointing(model)
    model = take_over(model, device, lora_config(adapter) if adapter else None)
    for parameter in tower_parameters(unwrap_model(model)) if images.tower == "frozen" else ():
        parameter.requires_grad_(False)
    return model


@contextmanager
def kept_random_state() -> Iterator[None]:
    """Put the random generators of Python, NumPy and PyTorch's CPU back to their present state after the block."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
