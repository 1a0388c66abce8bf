"""Finds the vision tower of a vision-language model, and loads the model's processor."""

import math
import re
from collections.abc import Mapping
from typing import Any

import PIL.Image
from torch import nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoProcessor,
    PreTrainedConfig,
    PreTrainedModel,
    ProcessorMixin,
)

from grouptune.core.errors import InputError, first_line, suggestion

# The families that can share tokens: once image features replace the placeholders, they are plain causal models.
SHARING_FAMILIES = ("idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def takes_images(config: PreTrainedConfig) -> bool:
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def placeholders(config: PreTrainedConfig) -> tuple[int, ...]:
    """Return the ids of the tokens that stand for an image, a video or audio in a prompt, the image's first."""
    ids = (getattr(config, f"{medium}_token_id", None) for medium in ("image", "video", "audio"))
    return tuple(token for token in ids if token is not None) if takes_images(config) else ()


def tower_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return by name the modules outside the language model, such as the vision encoder and its projector."""
    if not takes_images(model.config):
        return {}
    language = (model.get_decoder(), model.get_output_embeddings())
    return {
        f"{prefix}.{name}".removeprefix("."): child
        for prefix, parent in model.named_modules()
        if parent in (model, model.base_model)
        for name, child in parent.named_children()
        if child not in (model.base_model, *language)
    }


def tower_parameters(model: PreTrainedModel) -> list[nn.Parameter]:
    return [parameter for module in tower_modules(model).values() for parameter in module.parameters()]


def tower_pattern(model: PreTrainedModel) -> str | None:
    """Return a regex that matches the names of the vision tower's modules, or None if there is no tower."""
    names = tower_modules(model)
    return rf"({'|'.join(map(re.escape, names))})(\..*)?" if names else None


def load_processor(name: str, options: Mapping[str, Any], **hub: Any) -> ProcessorMixin | str:
    """Load a model's image processor with `options` applied, or return the reason why it cannot be loaded.

    The reason becomes an error only once a row has an image.
    """
    try:
        processor = AutoProcessor.from_pretrained(name, **{"trust_remote_code": False} | hub)
    except (ImportError, OSError, ValueError) as error:
        if isinstance(error, ImportError) or "torchvision" in str(error).lower():
            return f"the processor of {name} needs torchvision: install grouptune with the extra 'vision'"
        return f"the processor of {name} cannot be loaded: {first_line(error)}"
    if not isinstance(processor, ProcessorMixin):
        return f"{name} has no image processor files"
    if options:
        own = processor.image_processor
        known = own.valid_kwargs.__annotations__
        if unknown := sorted(options.keys() - known.keys()):
            raise InputError(f"images.processor has no option {unknown[0]!r}. {suggestion(unknown[0], known)}")
        for key, value in options.items():
            if isinstance(getattr(own, key, None), bool) and not isinstance(value, bool):
                raise InputError(f"images.processor.{key} must be true or false, without quotes")
        try:
            processor.image_processor = type(own).from_dict(own.to_dict() | dict(options))
            processor.image_processor([[PIL.Image.new("RGB", (64, 48))]])
        except Exception as error:  # processors do not check their options, and fail in any way
            raise InputError(f"images.processor: the processor fails with these options: {first_line(error)}") from None
        if "max_image_size" in options:
            _update_tokens_per_tile(processor, own.max_image_size["longest_edge"])
    return processor


def _update_tokens_per_tile(processor: ProcessorMixin, usual_edge: int) -> None:
    """Set the number of placeholders per tile to suit a changed tile size.

    SmolVLM's tower takes tiles of any size, but its processor writes a fixed number for each.
    """
    pixels = usual_edge // math.isqrt(processor.image_seq_len)  # along one token's side
    edge = processor.image_processor.max_image_size["longest_edge"]
    if edge % pixels:
        raise InputError(f"images.processor.max_image_size: longest_edge must be a multiple of {pixels}, not {edge}")
    processor.image_seq_len = (edge // pixels) ** 2
