"""Computes LoRA in 16 bits so that a small adapter is not rounded away.

peft adds the low-rank update to the base layer's rounded output, so a small update, as early in training, often changes
nothing. Here the base layer's product adds the update to its fp32 sums, before it rounds them.
"""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from grouptune.backends.backend import Backend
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
    """Yield patches that add each LoRA update inside its base layer's matrix product. In fp32 there are none."""
    for layer in plain_lora_layers(model) if backend.dtype != torch.float32 else ():
        if "forward" not in vars(layer) | vars(layer.base_layer):  # or a library has patched it
            yield wrapping(Stage.KERNELS, layer, "forward", partial(_adapted, layer))
            yield wrapping(Stage.KERNELS, layer.base_layer, "forward", partial(_base, layer.base_layer, backend))


def _adapted(layer: Any, own: Callable[..., Tensor], inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs or not (names := active_adapters(layer)) or inputs.dtype != layer.lora_A[names[0]].weight.dtype:
        return own(inputs, *args, **kwargs)
    updates = (layer.lora_B[n](layer.lora_A[n](layer.lora_dropout[n](inputs)) * layer.scaling[n]) for n in names)
    outputs: Tensor = layer.base_layer(inputs, reduce(torch.add, updates))
    return outputs if layer.bias is None else outputs + layer.bias  # adding it to the update would round that away


def _base(layer: Any, backend: Backend, own: Callable[..., Tensor], inputs: Tensor, *update: Tensor) -> Tensor:
    """Compute the linear layer under a LoRA adapter, adding the adapter's `update`, if given, in place of the bias."""
    return backend.kernels.linear(inputs, layer.weight, update[0]) if update else own(inputs)
