"""Runs a language model on the packed nodes of a prefix tree instead of on padded sequences."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from grouptune.backends.budget import Budget
from grouptune.core.episodes import Image
from grouptune.models.mixers.protocol import MixerPlan, NodeCache
from grouptune.models.mixers.recurrent import RecurrentMixer
from grouptune.models.mixers.registry import mixers_for
from grouptune.models.patches.activation_cache import ActivationCache
from grouptune.models.patches.install import Patch, Stage, wrapping
from grouptune.models.policy import Policy
from grouptune.tree.prefix_tree import Run

POSITIONS = "position_ids"


class TreeModel:
    """Owns the forward pass over tree nodes, and the activation cache, that the tree scorer and sampler share."""

    def __init__(self, policy: Policy, activation_budget: Budget | None = None) -> None:
        self.policy = policy
        self.mixers = mixers_for(policy.model, policy.backend)
        self.is_recurrent = any(isinstance(mixer, RecurrentMixer) for mixer in self.mixers)
        self.trunk = policy.model.get_decoder() if policy.vision else policy.model.base_model
        # Some models count their tokens instead of passing the given positions on, as BART's decoder does.
        tables = (layer for layer in self.trunk.modules() if isinstance(layer, nn.Embedding))
        self._position_tables = [each for each in tables if POSITIONS in inspect.signature(each.forward).parameters]
        self.activations = ActivationCache(self.trunk, policy.backend, activation_budget)

    def plan(self, runs: Sequence[Run], from_cache: bool) -> list[MixerPlan]:
        return [mixer.plan(runs, from_cache) for mixer in self.mixers]

    def features(
        self,
        tokens: Tensor,  # [tokens]
        positions: Tensor,  # [1, tokens], or [axes, 1, tokens]
        plans: Sequence[MixerPlan],
        images: Sequence[Image] = (),
        cache: NodeCache | None = None,
        patches: Sequence[Patch] = (),
    ) -> Tensor:
        """Run one forward pass over the planned tree nodes, and return the output head's input: [tokens, width]."""
        vision = self.policy.vision
        inputs: dict[str, Any] = vision.embed(tokens[None], images) if vision else {"input_ids": tokens[None]}
        inputs[POSITIONS] = positions
        mixing = [patch for plan in plans for patch in plan.patches(cache)]
        placing = [_at_positions(table, positions) for table in self._position_tables]
        return self.policy.features(self.trunk, inputs, [*placing, *mixing, *patches])


def _at_positions(table: nn.Module, positions: Tensor) -> Patch:
    """Return a patch that makes a position table look up `positions`, instead of those that the model counted."""

    def look_up(own: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if (counted := kwargs.get(POSITIONS)) is not None:
            kwargs[POSITIONS] = positions.view_as(counted)
        return own(*args, **kwargs)

    return wrapping(Stage.MIXERS, table, "forward", look_up)
