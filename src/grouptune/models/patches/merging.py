"""Speeds up sampling by computing the linear layers that read the same input in one matrix product.

A decode step is limited by kernel launches and not by arithmetic. With LoRA, a block's seven projections take 42
launches, and merged they take twelve.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.nn.functional as F
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from grouptune.backends.backend import Backend
from grouptune.backends.protocol import FastPath
from grouptune.backends.reference.int8 import Int8Weight
from grouptune.models.patches.install import Patch, Stage, replacing
from grouptune.models.patches.layers import plain_linear_layers
from grouptune.models.patches.low_rank import active_adapters, plain_lora_layers

ALIGNMENT = 8  # columns. cuBLAS uses its fastest kernels on rows that start at multiples of 16 bytes


class MergedProjections:
    """Owns a merged copy of the linear layers' weights. The first forward pass shows which layers share an input."""

    def __init__(self, trunk: nn.Module, backend: Backend) -> None:
        self._mergeable = mergeable_layers(trunk) if FastPath.MERGING in backend.fast_paths else []
        self._groups: list[_MergedLayers] | None = None

    @contextmanager
    def in_use(self) -> Iterator[list[Patch]]:
        """Yield the patches for one forward pass.

        The first pass only observes, and later ones use the merged layers.
        """
        if self._groups is not None:
            yield [patch for group in self._groups for patch in group.patches()]
            return
        siblings, calls, latest = list[list[nn.Module]](), Counter[nn.Module](), None

        def observe(layer: nn.Module, forward: Callable[..., Any], inputs: Tensor, *args: Any, **more: Any) -> Any:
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
    """Return the linear layers that can be merged: plain ones and those with plain LoRA, unless they are quantised."""
    inner = {part for layer in trunk.modules() if isinstance(layer, BaseTunerLayer) for part in layer.modules()}
    layers = [*(layer for layer in plain_linear_layers(trunk) if layer not in inner), *plain_lora_layers(trunk)]
    return [layer for layer in layers if not isinstance(layer.weight, Int8Weight)]


def _is_worth_merging(layers: Sequence[Any]) -> bool:
    is_alike = len({layer.weight.dtype for layer in layers}) == 1
    return is_alike and (len(layers) > 1 or isinstance(layers[0], BaseTunerLayer))


class _MergedLayers:
    """Computes several linear layers on one input in one product, and all their LoRA adapters in two more.

    The adapters' A matrices are stacked, and their B matrices form one block-diagonal matrix. As in the scorer, the
    layers' product adds the update before it rounds. BA is never added to the weight, which would round it away.
    """

    def __init__(self, layers: Sequence[Any]) -> None:
        self.layers, self._widths = layers, [len(layer.weight) for layer in layers]
        ranks = sum(len(down.weight) for layer in layers for down in getattr(layer, "lora_A", {}).values())
        first, width, ranks = layers[0].weight, sum(self._widths), ranks + -ranks % ALIGNMENT
        self._weight, self._down = (first.new_zeros(rows, first.shape[1]) for rows in (width, ranks))
        self._bias = first.new_zeros(width) if any(layer.bias is not None for layer in layers) else None
        self._up = first.new_zeros(width, ranks)
        self._inputs: Tensor | None = None
        self._unclaimed: dict[int, Tensor] = {}  # outputs that their layers have not yet asked for, by index
        self.refresh()

    def patches(self) -> Iterator[Patch]:
        for index, layer in enumerate(self.layers):
            yield replacing(Stage.MERGING, layer, "forward", partial(self._output, index))

    def refresh(self) -> None:
        row = rank = 0
        self._up.zero_()
        for layer in self.layers:
            rows = slice(row, row := row + len(layer.weight))
            self._weight[rows] = layer.weight
            if self._bias is not None and layer.bias is not None:
                self._bias[rows] = layer.bias
            for name in active_adapters(layer):
                ranks = slice(rank, rank := rank + len(layer.lora_A[name].weight))
                self._down[ranks] = layer.lora_A[name].weight
                self._up[rows, ranks] = layer.lora_B[name].weight * layer.scaling[name]

    def _product(self, inputs: Tensor) -> Tensor:
        if not len(self._down):
            return F.linear(inputs, self._weight, self._bias)
        flat = inputs.reshape(-1, inputs.shape[-1])
        outputs = (flat @ self._down.T @ self._up.T).addmm_(flat, self._weight.T).view(*inputs.shape[:-1], -1)
        return outputs if self._bias is None else outputs + self._bias

    def _output(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or index not in self._unclaimed:
            self._inputs, self._unclaimed = inputs, dict(enumerate(self._product(inputs).split(self._widths, -1)))
        output = self._unclaimed.pop(index)
        if not self._unclaimed:
            self._inputs = None
        return output
