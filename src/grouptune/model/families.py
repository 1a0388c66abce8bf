"""The parts of a vision-language model, and how its processor is loaded."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoProcessor,
    PreTrainedConfig,
    PreTrainedModel,
    ProcessorMixin,
)

from grouptune.errors import InputError, first_line, suggestion

# These put the tower's output in the placeholders' places, and are plain causal models from there on.
SHARING_FAMILIES = ("idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl")


def takes_images(config: PreTrainedConfig) -> bool:
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def placeholders(config: PreTrainedConfig) -> tuple[int, ...]:
    """The ids that stand for an image, and for other media."""
    ids = (getattr(config, f"{medium}_token_id", None) for medium in ("image", "video", "audio"))
    return tuple(token for token in ids if token is not None) if takes_images(config) else ()


def tower_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """All that is not the language model: the vision encoder, and what joins the two."""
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
    """Matches the names of the tower's layers."""
    names = tower_modules(model)
    return rf"({'|'.join(map(re.escape, names))})(\..*)?" if names else None


def load_processor(name: str, options: Mapping[str, Any], **hub: Any) -> ProcessorMixin | str:
    """Or why there is none, which matters only once a row has an image."""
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
        processor.image_processor = type(own).from_dict(own.to_dict() | dict(options))
    return processor
