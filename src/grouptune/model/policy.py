"""A causal language model that scores episodes: on their prefix tree if it can, else the stock way."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from grouptune.episodes import Episode
from grouptune.model.attention import TREE_ATTENTION, TreePass, layer_windows, using_attention
from grouptune.model.head import Head
from grouptune.model.layers import recomputing
from grouptune.model.layout import Layout, cut_padded, cut_tree, padded_layout, tree_layout
from grouptune.model.plan import KeyValueStore, Plan


@dataclass(frozen=True)
class Policy:
    model: PreTrainedModel
    head: Head
    shares: bool
    recomputes: bool = False  # activation checkpointing

    @property
    def device(self) -> torch.device:
        return self.model.device

    def micro_batches(self, episodes: Sequence[Episode], budget: int) -> list[list[int]]:
        return (cut_tree if self.shares else cut_padded)(episodes, budget)

    def lay_out(self, episodes: Sequence[Episode]) -> Layout:
        return (tree_layout if self.shares else padded_layout)(episodes, self.device)

    def logprobs(self, layout: Layout, temperature: float = 1.0) -> Tensor:
        """The log-probs of the chosen tokens, one episode after another, in fp32."""
        return self.head.logprobs(self.predicting_features(layout), layout.rows, layout.targets, temperature)

    def predicting_features(self, layout: Layout) -> Tensor:
        return self.features(layout).index_select(0, layout.predicting)

    def features(self, layout: Layout) -> Tensor:
        """What the head reads: [positions, width]."""
        if layout.plan is not None:
            return self.tree_features(layout.input_ids, layout.plan)
        return self._forward(input_ids=layout.input_ids, attention_mask=layout.attention_mask)

    def tree_features(self, input_ids: Tensor, plan: Plan, store: KeyValueStore | None = None) -> Tensor:
        config = self.model.config.get_text_config()
        tree_pass = TreePass(plan, layer_windows(config), store)
        with using_attention(config, TREE_ATTENTION):
            return self._forward(input_ids=input_ids, position_ids=plan.positions, tree_pass=tree_pass)

    def _forward(self, **inputs: object) -> Tensor:
        with recomputing(self.model) if self.recomputes and torch.is_grad_enabled() else nullcontext():
            if self.head.projection is None:
                return self.model(**inputs, use_cache=False).logits.flatten(0, 1)
            features = self.model.base_model(**inputs, use_cache=False).last_hidden_state
        return features.to(self.head.projection.weight.dtype).flatten(0, 1)
