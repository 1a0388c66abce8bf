"""Defines the interface of a mixer, which adapts one kind of token-mixing layer to the prefix tree."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from grouptune.models.patches.install import Patch
from grouptune.tree.prefix_tree import Run


class NodeCache(Protocol):
    """Stores the keys, values and recurrent states that later tokens read during sampling."""

    def write(self, values: Tensor) -> Tensor:
        """Store one layer's values for the new nodes, and return those of all nodes. Layers must keep their order."""

    def states(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return the next recurrent layer's stored states, as [slots, *shape]. Layers must keep their order."""


class MixerPlan(Protocol):
    """Holds what one kind of token-mixing layer needs to know about the tree nodes of one forward pass."""

    def patches(self, cache: NodeCache | None) -> list[Patch]:
        """Return the patches that make the layers follow the tree instead of the order of the tokens."""


class MixerDecodePlan(MixerPlan, Protocol):
    """Plans a decode step in tensors that keep their addresses, so that a captured graph can be replayed."""

    def update(self, runs: Sequence[Run]) -> None: ...

    def pause(self, is_idle: Tensor) -> None:
        """Stop the batch rows that are marked as idle from changing their recurrent states in later decode steps."""

    def advance(self) -> None: ...


class Mixer(Protocol):
    """Adapts one kind of token-mixing layer, such as attention or a convolution, to run on the prefix tree."""

    def plan(self, runs: Sequence[Run], from_cache: bool) -> MixerPlan: ...

    def plan_decoding(self, rows: int, longest_path: int) -> MixerDecodePlan:
        """Return a reusable plan for decode steps that add one token to each of `rows` sequences."""
