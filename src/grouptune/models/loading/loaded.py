"""Takes over a model that the user has loaded, for an `Engine` or for a script's trainer."""

from dataclasses import replace

import torch
from peft import PeftConfig, PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from grouptune.core.errors import InputError
from grouptune.models.loading.pretrained import NO_VISION, ModelInfo, describe_model
from grouptune.models.lora.adapters import Model, add_adapter, has_virtual_tokens, is_quantised, unwrap_model
from grouptune.models.vision.families import takes_images


def take_over(model: Model, device: torch.device, adapter: PeftConfig | None, skips_tower: bool = False) -> Model:
    """Move a loaded model to the device and add any new adapter, or raise InputError if it cannot be trained so."""
    if isinstance(model, PeftModel) and adapter is not None:
        raise InputError("the model has an adapter already. Ask for no new one to train that one, or merge it first")
    if isinstance(model, PreTrainedModel) and model._hf_peft_config_loaded:
        raise InputError("the adapter was loaded by transformers. Pass its folder's name, or a peft.PeftModel")
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise InputError("the model is spread over several devices; load it without device_map")
    if not is_quantised(model):
        model.to(device)
    return model if adapter is None else add_adapter(model, adapter, skips_tower)


def disable_stock_checkpointing(model: Model) -> bool:
    """Turn off transformers' activation checkpointing, which would bypass the tree, and return whether it was on."""
    if is_on := any(getattr(module, "gradient_checkpointing", False) for module in model.modules()):
        unwrap_model(model).gradient_checkpointing_disable()
    return is_on


def info_of(model: Model, words: PreTrainedTokenizerBase | ProcessorMixin) -> ModelInfo:
    """Describe a loaded model with its tokenizer or processor: its stop tokens, context length and image support."""
    tokenizer = getattr(words, "tokenizer", words)
    processor = "it was given a tokenizer, and images need its processor" if words is tokenizer else words
    processor = processor if takes_images(model.config) else NO_VISION
    info = describe_model(model.config, model.generation_config, tokenizer, processor)
    if info.context_length and has_virtual_tokens(model):
        return replace(info, context_length=info.context_length - model.active_peft_config.num_virtual_tokens)
    return info
