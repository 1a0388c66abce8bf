"""Speeds up sampling by computing the linear layers that read the same input in one matrix product.

A decode step is limited by kernel launches and not by arithmetic. With LoRA, a block's seven projections take 42
launches, and merged they take eight.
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

from grouptune.backends.backend import Backend
from grouptune.backends.protocol import FastPath
from grouptune.models.patches.install import Patch, Stage, replacing
from grouptune.models.patches.layers import plain_linear_layers

ALIGNMENT = 8  # columns. cuBLAS uses its fastest kernels on rows that start at multiples of 16 bytes


class MergedProjections:
    """Owns a merged copy of the linear layers' weights. The first forward pass shows which layers share an input."""

    def __init__(self, trunk: nn.Module, backend: Backend) -> None:
        self._mergeable = mergeable_layers(trunk) if FastPath.MERGING in backend.fast_paths else []
        self._groups: list[_MergedLayers] | None = None

    @contextmanager
    def in_use(self) -> Iterator[list[Patch]]:
        """Wrap one forward pass, and yield the patches that the pass must install."""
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
            calls[layer] += 2 if args or more else 1  # only a layer with a single plain call is merged
            return forward(inputs, *args, **more)

        yield [Patch(Stage.MERGING, layer, "forward", partial(partial, observe, layer)) for layer in self._mergeable]
        groups = ([layer for layer in layers if calls[layer] == 1] for layers in siblings)
        self._groups = [_MergedLayers(layers) for layers in groups if _is_worth_merging(layers)]

    def refresh(self) -> None:
        """Copy the model's present weights into the merged matrices, in place, where captured steps read them."""
        for group in self._groups or ():
            group.refresh()

    def release_memory(self) -> None:
        """Free the merged matrices. The next forward pass makes them again."""
        self._groups = None


def mergeable_layers(trunk: nn.Module) -> list[nn.Module]:
    """Return the linear layers that can be merged: plain ones and those with plain LoRA, but not 4-bit ones or DoRA."""
    adapted = [layer for layer in trunk.modules() if isinstance(layer, BaseTunerLayer)]
    inner = {part for layer in adapted for part in layer.modules()}
    return [*(layer for layer in plain_linear_layers(trunk) if layer not in inner), *filter(_is_plain_lora, adapted)]


def _is_plain_lora(layer: Any) -> bool:
    is_linear = type(layer) is lora.Linear and type(layer.base_layer) is nn.Linear
    return is_linear and not layer.lora_variant and not any(layer.lora_bias.values())


def _is_worth_merging(layers: Sequence[Any]) -> bool:
    is_alike = len({layer.weight.dtype for layer in layers}) == 1
    return is_alike and (len(layers) > 1 or isinstance(layers[0], BaseTunerLayer))


class _MergedLayers:
    """Computes several linear layers on one input in one product, and all their LoRA adapters in one more.

    The adapters' A matrices are extra rows of the merged weight, and their B matrices form one block-diagonal matrix.
    BA is never added to the weight, because in bf16 that would round most of a young adapter away.
    """

    def __init__(self, layers: Sequence[Any]) -> None:
        self.layers, self._widths = layers, [len(layer.weight) for layer in layers]
        ranks = sum(len(down.weight) for layer in layers for down in getattr(layer, "lora_A", {}).values())
        first, width, ranks = layers[0].weight, sum(self._widths), ranks + -ranks % ALIGNMENT
        self._weight = first.new_zeros(width + ranks, first.shape[1])
        self._bias = first.new_zeros(width + ranks) if any(layer.bias is not None for layer in layers) else None
        self._up = first.new_zeros(width, ranks)
        self._inputs: Tensor | None = None
        self._unclaimed: dict[int, Tensor] = {}  # the outputs for those inputs, by the layer's index
        self.refresh()

    def patches(self) -> Iterator[Patch]:
        for index, layer in enumerate(self.layers):
            yield replacing(Stage.MERGING, layer, "forward", partial(self._output, index))

    def refresh(self) -> None:
        downs, row, rank = self._weight[len(self._up) :], 0, 0
        self._up.zero_()
        for layer in self.layers:
            rows = slice(row, row := row + len(layer.weight))
            self._weight[rows] = layer.weight
            if self._bias is not None and layer.bias is not None:
                self._bias[rows] = layer.bias
            if isinstance(layer, lora.Linear) and not layer.disable_adapters and not layer.merged:
                for name in filter(layer.lora_A.__contains__, layer.active_adapters):
                    ranks = slice(rank, rank := rank + len(layer.lora_A[name].weight))
                    downs[ranks] = layer.lora_A[name].weight
                    self._up[rows, ranks] = layer.lora_B[name].weight * layer.scaling[name]

    def _output(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or index not in self._unclaimed:
            outputs, low_rank = F.linear(inputs, self._weight, self._bias).split(list(self._up.shape), dim=-1)
            if self._up.numel():
                outputs.view(-1, len(self._up)).addmm_(low_rank.flatten(0, -2), self._up.T)
            self._inputs, self._unclaimed = inputs, dict(enumerate(outputs.split(self._widths, dim=-1)))
        output = self._unclaimed.pop(index)
        if not self._unclaimed:
            self._inputs = None
        return output
