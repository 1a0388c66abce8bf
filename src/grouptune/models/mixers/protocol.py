"""What the tree asks of a kind of layer that mixes tokens. The others treat each token alone, and need nothing."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from grouptune.models.patches.install import Patch
from grouptune.tree.prefix_tree import Run


class NodeCache(Protocol):
    """Where layers keep what later tokens will read, during one pass of the sampler."""

    def write(self, values: Tensor) -> Tensor:
        """Keep a row for each new node, and return the rows of all nodes. Each pass must write in the same order."""

    def states(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """[slots, *shape]: the next recurrent layer's states. Each pass must ask in the same order."""


class MixerPlan(Protocol):
    """A mixer's view of the new nodes of one forward pass."""

    def patches(self, cache: NodeCache | None) -> list[Patch]:
        """What makes the mixer's layers follow this plan in place of the order of the tokens."""


class MixerDecodePlan(MixerPlan, Protocol):
    """As `DecodePlan`: its tensors keep their addresses, so that a captured step can read them."""

    def update(self, runs: Sequence[Run]) -> None: ...

    def pause(self, is_idle: Tensor) -> None:
        """From now on, these rows change no state."""

    def advance(self) -> None: ...


class Mixer(Protocol):
    """`registry.py` says which models and layer types it serves."""

    def plan(self, runs: Sequence[Run], from_cache: bool) -> MixerPlan: ...

    def plan_decoding(self, rows: int, longest_path: int) -> MixerDecodePlan:
        """As `Backend.plan_decoding`."""
