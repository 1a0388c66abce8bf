"""What the tree asks of a kind of layer that mixes tokens. The others treat each token alone, and need nothing."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from grouptune.models.patching import Patch
from grouptune.tree.prefix_tree import Run


class NodeCache(Protocol):
    """Where layers keep what later tokens will read, during one pass of the sampler."""

    def write(self, values: Tensor) -> Tensor:
        """Keep a row for each new node, and return the rows of all nodes. Each pass must write in the same order."""


class MixerPlan(Protocol):
    """A mixer's view of the new nodes of one forward pass."""

    def keywords(self, cache: NodeCache | None) -> dict[str, Any]:
        """Arguments for the model's `forward`, which carries them to the layers, in a repeated backward pass too."""


class MixerDecodePlan(MixerPlan, Protocol):
    def update(self, runs: Sequence[Run]) -> None:
        """Become the plan for these runs of one new node each, at the addresses that a captured step reads."""


class Mixer(Protocol):
    """Made from the text config and the backend. `registry.py` says which of the config's layer types it serves."""

    def patches(self) -> list[Patch]:
        """What makes these layers follow a plan in place of the order of the tokens."""

    def plan(self, runs: Sequence[Run], from_cache: bool) -> MixerPlan: ...

    def plan_decoding(self, rows: int, longest_path: int, nodes: int) -> MixerDecodePlan:
        """As `Backend.plan_decoding`."""
