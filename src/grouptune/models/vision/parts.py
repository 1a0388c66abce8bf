"""Divides a vision-language model into encoder, connector and language model, which may learn at different rates."""

import re
from collections.abc import Collection
from enum import StrEnum

from torch import nn
from transformers import PreTrainedModel

from grouptune.models.vision.families import tower_modules

CONNECTOR_NAME = re.compile("connector|projector|merger|embed_vision")


class Part(StrEnum):
    """Names a part of a vision-language model that can be frozen or given its own learning rate."""

    ENCODER = "vision encoder"  # and every other part of the tower that is not the connector
    CONNECTOR = "connector"
    LANGUAGE_MODEL = "language model"


def connector_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return by name the layers that project the vision encoder's output into the language model."""
    found: dict[str, nn.Module] = {}
    for name, module in tower_modules(model).items():
        children = {f"{name}.{child}": inner for child, inner in module.named_children()}
        inner = {path: child for path, child in children.items() if CONNECTOR_NAME.search(path)}
        found |= {name: module} if CONNECTOR_NAME.search(name) else inner
    return found


def freeze_parts(model: PreTrainedModel, parts: Collection[Part]) -> None:
    """Stop training the given parts of a vision-language model, with any adapter in them."""
    for parameter in parameters_of(model, parts).values():
        parameter.requires_grad_(False)


def parameters_of(model: PreTrainedModel, parts: Collection[Part]) -> dict[str, nn.Parameter]:
    """Return by name the parameters in the given parts of a vision-language model, with any adapter's."""
    tower, connector = (
        {parameter for module in modules.values() for parameter in module.parameters()}
        for modules in (tower_modules(model), connector_modules(model))
    )

    def part_of(parameter: nn.Parameter) -> Part:
        return Part.CONNECTOR if parameter in connector else Part.ENCODER if parameter in tower else Part.LANGUAGE_MODEL

    return {name: parameter for name, parameter in model.named_parameters() if part_of(parameter) in parts}
