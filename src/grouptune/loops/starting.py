"""Turns the keywords of `Engine` into a started engine, for a model's name or for a loaded model."""

import random
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from grouptune.backends.choice import choose_device
from grouptune.core.errors import InputError
from grouptune.core.image_settings import ImageSettings
from grouptune.data.chat.codec import Codec
from grouptune.engine.engine import TokenEngine
from grouptune.engine.optimizer import check_optimizer
from grouptune.engine.parallel.workers import launched_workers
from grouptune.engine.plan import EnginePlan
from grouptune.engine.startup.starting import engine_on, load_engine
from grouptune.loops.settings import EngineOptions
from grouptune.models.loading.loaded import info_of
from grouptune.models.loading.pretrained import base_model_name, load_info
from grouptune.models.lora.adapters import Model, unwrap_model
from grouptune.rollouts.text import codec_for

ADAPTER_RATE = 1e-4  # the default of GRPO with an adapter
UNNAMED = "in memory"
Tokenizer: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin


def keys_of_loaded(model: Any) -> dict[str, str]:
    """Return a loaded model's name, device and dtype as [model] keys. Raise InputError if the engine cannot take it."""
    if not hasattr(model, "generation_config"):
        raise InputError(f"give a model's name, or a causal language model of transformers, not {model!r:.60}")
    if not isinstance(model, PeftModel) and any(isinstance(layer, BaseTunerLayer) for layer in model.modules()):
        raise InputError(
            "this model has an adapter's layers in it, perhaps from an earlier engine. To go on training them, pass "
            "their peft.PeftModel, such as `engine.model`. To start afresh, load the model again"
        )
    dtype = str(unwrap_model(model).dtype).removeprefix("torch.")
    return {"name": model.config.name_or_path or UNNAMED, "device": model.device.type, "dtype": dtype}


def start(options: EngineOptions, model: Model | None, tokenizer: Tokenizer | None) -> tuple[TokenEngine, Codec]:
    """Start an engine on the loaded `model`, or else on the one that the options name, and return it with its codec."""
    check_optimizer(options.optimizer, options.steps)
    images, name, revision = options.images or ImageSettings(), options.name, options.revision
    at_loading = {"revision": revision, "quantization": options.quantization, "shard": options.shard}
    if tokenizer:
        at_loading |= {"chat_template": options.chat_template, "images.processor": bool(images.processor)}
    if model is not None and (idle := [key for key, value in at_loading.items() if value]):
        raise InputError(f"{idle[0]} applies while a model or its tokenizer is loaded, and this one is loaded already")
    if not tokenizer:
        if name == UNNAMED:
            raise InputError("this model does not say where its tokenizer is; pass it as `tokenizer`")
        info = load_info(name, options.chat_template, images.processor, options.trust_remote_code, revision=revision)
        tokenizer = info.processor or info.tokenizer
    info = info if model is None else info_of(model, tokenizer)
    if options.images and not info.processor:
        raise InputError(f"`images` does not apply to {name}: {info.why_no_processor}")

    has_adapter = options.adapter or (
        base_model_name(name, revision) if model is None else isinstance(model, PeftModel)
    )
    codec = codec_for(info, options.chat_template_kwargs, images.grid)
    plan = EnginePlan(
        model=options,
        info=replace(info, stop_ids=codec.stop_ids),
        adapter=options.adapter,
        optimizer=options.optimizer.or_rate(ADAPTER_RATE) if has_adapter else options.optimizer,
        images=images,
        workers=launched_workers(options.device),
        seed=options.seed,
        has_images=options.images is not None,
        vocabulary=max(info.tokenizer.get_vocab().values()) + 1,
        keeps_reference=options.keep_reference,
        activation_checkpointing=options.activation_checkpointing,
        token_budget=options.token_budget,
        shard=options.shard,
    )
    # Start-up seeds the generators for a new adapter's weights, and the user's own draws must not notice.
    python, numpy = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus), torch.autocast(choose_device(options.device).type, enabled=False):
            return load_engine(plan) if model is None else engine_on(plan, model), codec
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
