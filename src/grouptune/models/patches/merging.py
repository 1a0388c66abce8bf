"""For sampling: one matrix product for the linear layers that read the same input, with their LoRA merged in.

A decode step is short of launches and not of arithmetic. With LoRA, a block's seven projections are 42 of them.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.nn.functional as F
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from grouptune.backends.protocol import Backend, FastPath
from grouptune.models.patches.install import Patch, Stage, replacing
from grouptune.models.patches.layers import plain_linear_layers


class MergedProjections:
    """Holds a copy of the weights. The first pass shows which layers read the same input, and later ones use that."""

    def __init__(self, trunk: nn.Module, backend: Backend) -> None:
        self._layers = mergeable_layers(trunk) if FastPath.MERGING in backend.fast_paths else []
        self._groups: list[_Group] | None = None

    @contextmanager
    def in_use(self) -> Iterator[list[Patch]]:
        """Around a forward pass, which must install the patches that this yields."""
        if self._groups is not None:
            yield [patch for group in self._groups for patch in group.patches()]
            return
        siblings, calls, latest = list[list[nn.Module]](), Counter[nn.Module](), None

        def observe(
            layer: nn.Module, forward: Callable[..., Tensor], inputs: Tensor, *args: Any, **more: Any
        ) -> Tensor:
            nonlocal latest
            if inputs is not latest:
                siblings.append([])
            siblings[-1].append(layer)
            latest = inputs
            calls[layer] += 2 if args or more else 1
            return forward(inputs, *args, **more)

        yield [Patch(Stage.MERGING, layer, "forward", partial(partial, observe, layer)) for layer in self._layers]
        groups = ([layer for layer in layers if calls[layer] == 1] for layers in siblings)
        self._groups = [_Group(layers) for layers in groups if _is_worth_merging(layers)]

    def refresh(self) -> None:
        """Take up the model's present weights, at the addresses that captured steps read."""
        for group in self._groups or ():
            group.refresh()

    def release_memory(self) -> None:
        self._groups = None


def mergeable_layers(trunk: nn.Module) -> list[nn.Module]:
    """Plain linear layers, and those with plain LoRA. Quantised ones and DoRA keep their own code."""
    adapted = [layer for layer in trunk.modules() if isinstance(layer, BaseTunerLayer)]
    inner = {part for layer in adapted for part in layer.modules()}
    return [*(layer for layer in plain_linear_layers(trunk) if layer not in inner), *filter(_is_plain_lora, adapted)]


def _is_plain_lora(layer: Any) -> bool:
    is_linear = type(layer) is lora.Linear and type(layer.base_layer) is nn.Linear
    return is_linear and not layer.lora_variant and not any(layer.lora_bias.values())


def _is_worth_merging(layers: Sequence[Any]) -> bool:
    is_alike = len({layer.weight.dtype for layer in layers}) == 1
    return is_alike and (len(layers) > 1 or isinstance(layers[0], BaseTunerLayer))


class _Group:
    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers, self._widths = layers, [len(layer.weight) for layer in layers]
        first = layers[0].weight
        self._weight = first.new_empty(sum(self._widths), first.shape[1])
        self._bias = first.new_zeros(sum(self._widths)) if any(layer.bias is not None for layer in layers) else None
        self._inputs: Tensor | None = None
        self._unclaimed: dict[int, Tensor] = {}  # the outputs for those inputs, by the layer's place in the group
        self.refresh()

    def patches(self) -> Iterator[Patch]:
        for place, layer in enumerate(self._layers):
            yield replacing(Stage.MERGING, layer, "forward", partial(self._output, place))

    def refresh(self) -> None:
        for layer, weight in zip(self._layers, self._weight.split(self._widths), strict=True):
            weight.copy_(layer.weight)
            if isinstance(layer, BaseTunerLayer) and not layer.disable_adapters and not layer.merged:
                for name in layer.lora_A.keys() & set(layer.active_adapters):
                    down, up = (part[name].weight.to(weight.dtype) for part in (layer.lora_A, layer.lora_B))
                    weight.addmm_(up, down, alpha=layer.scaling[name])
        if self._bias is not None:
            for layer, bias in zip(self._layers, self._bias.split(self._widths), strict=True):
                bias.zero_() if layer.bias is None else bias.copy_(layer.bias)

    def _output(self, place: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or place not in self._unclaimed:
            outputs = F.linear(inputs, self._weight, self._bias).split(self._widths, dim=-1)
            self._inputs, self._unclaimed = inputs, dict(enumerate(outputs))
        output = self._unclaimed.pop(place)
        if not self._unclaimed:
            self._inputs = None
        return output
