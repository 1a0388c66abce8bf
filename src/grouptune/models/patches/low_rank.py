"""Computes a LoRA adapter inside its base layer's matrix products.

peft adds the low-rank update to the base layer's rounded output, so a small update, as early in training, often changes
nothing. Here the base layer's product adds the update to its fp32 sums, before it rounds them. The update is then never
a tensor of its own, in either pass.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from peft.tuners import lora
from torch import Tensor, nn

from grouptune.backends.backend import Backend
from grouptune.backends.reference.linear import Lora
from grouptune.models.patches.install import Patch, Stage, wrapping


def plain_lora_layers(model: nn.Module) -> list[Any]:
    """Return a model's LoRA layers on plain linear layers, without 4-bit ones, DoRA or adapters that have a bias."""
    layers: list[Any] = [layer for layer in model.modules() if type(layer) is lora.Linear]
    linear = (layer for layer in layers if type(layer.base_layer) is nn.Linear)
    return [layer for layer in linear if not layer.lora_variant and not any(layer.lora_bias.values())]


def active_adapters(layer: Any) -> list[str]:
    """Return the names of the LoRA adapters whose updates a layer now adds to its output. A plain layer has none."""
    if not isinstance(layer, lora.Linear) or layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def lora_patches(model: nn.Module, backend: Backend) -> Iterator[Patch]:
    """Yield patches that add each LoRA update inside its base layer's matrix product."""
    for layer in plain_lora_layers(model):
        if "forward" not in vars(layer) | vars(layer.base_layer):  # or a library has patched it
            yield wrapping(Stage.KERNELS, layer, "forward", partial(_adapted, layer))
            yield wrapping(Stage.KERNELS, layer.base_layer, "forward", partial(_base, layer.base_layer, backend))


def _adapted(layer: Any, own: Callable[..., Tensor], inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs or len(names := active_adapters(layer)) != 1:
        return own(inputs, *args, **kwargs)
    [name] = names
    down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
    if inputs.dtype != down.dtype:
        return own(inputs)
    dropped = layer.lora_dropout[name](inputs)
    return layer.base_layer(inputs, Lora(down, up, layer.scaling[name], None if dropped is inputs else dropped))


def _base(layer: Any, backend: Backend, own: Callable[..., Tensor], inputs: Tensor, lora: Lora | None = None) -> Tensor:
    """Compute the linear layer under a LoRA adapter, together with that adapter if it is given."""
    return backend.kernels.linear(inputs, layer.weight, layer.bias, lora) if lora else own(inputs)
