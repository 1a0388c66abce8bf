"""The three parts of a vision-language model that can learn at rates of their own."""

import re
from collections.abc import Collection
from enum import StrEnum

from torch import nn
from transformers import PreTrainedModel

from grouptune.models.vision.families import tower_modules
from grouptune.recipe.settings import Recipe

CONNECTOR_NAME = re.compile("connector|projector|merger|embed_vision")


class Part(StrEnum):
    ENCODER = "vision encoder"  # with all else of the tower that is no connector
    CONNECTOR = "connector"
    LANGUAGE_MODEL = "language model"


def peak_rates(recipe: Recipe) -> dict[Part, float]:
    """The learning rate of each part that the recipe trains. The other parts are frozen."""
    settings, is_trained = recipe.optimizer, recipe.images.tower == "trained"
    encoder = settings.learning_rate if settings.tower_learning_rate is None else settings.tower_learning_rate
    rates = {Part.LANGUAGE_MODEL: settings.learning_rate}
    if is_trained:
        rates |= {Part.ENCODER: encoder, Part.CONNECTOR: encoder}
    if settings.connector_learning_rate is not None:
        rates[Part.CONNECTOR] = settings.connector_learning_rate
    return {part: rate for part, rate in rates.items() if rate} or rates  # a dry run has gradients, and no rate


def rates_by_parameter(model: PreTrainedModel, recipe: Recipe) -> dict[str, float]:
    """The peak rate of each parameter, by name, whose part does not learn at `optimizer.learning_rate`."""
    own = {part: rate for part, rate in peak_rates(recipe).items() if rate != recipe.optimizer.learning_rate}
    return {name: rate for part, rate in own.items() for name in parameters_of(model, [part])}


def connector_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """By name, the layers between the vision encoder and the language model. Qwen keeps them inside its encoder."""
    found: dict[str, nn.Module] = {}
    for name, module in tower_modules(model).items():
        children = {f"{name}.{child}": inner for child, inner in module.named_children()}
        inner = {path: child for path, child in children.items() if CONNECTOR_NAME.search(path)}
        found |= {name: module} if CONNECTOR_NAME.search(name) else inner
    return found


def parameters_of(model: PreTrainedModel, parts: Collection[Part]) -> dict[str, nn.Parameter]:
    """The parameters of these parts by name, with those of any adapter in them."""
    tower, connector = (
        {parameter for module in modules.values() for parameter in module.parameters()}
        for modules in (tower_modules(model), connector_modules(model))
    )

    def part_of(parameter: nn.Parameter) -> Part:
        return Part.CONNECTOR if parameter in connector else Part.ENCODER if parameter in tower else Part.LANGUAGE_MODEL

    return {name: parameter for name, parameter in model.named_parameters() if part_of(parameter) in parts}
