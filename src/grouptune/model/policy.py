"""A causal language model that scores episodes: on their prefix tree if it can, else the stock way."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from grouptune.episodes import Episode, Image
from grouptune.model.attention import TREE_ATTENTION, TreePass, layer_windows, using_attention
from grouptune.model.flex import FlexPlan
from grouptune.model.head import Head
from grouptune.model.layers import forwards_for_now, recomputing
from grouptune.model.layout import Layout, cut_padded, cut_tree, padded_layout, tree_layout
from grouptune.model.native.attention import Paths
from grouptune.model.native.linear import embedding, is_plain_embedding
from grouptune.model.plan import Kernel, KeyValueStore, Plan, plan_runs
from grouptune.model.shards import Shards
from grouptune.model.tree import Run
from grouptune.model.vision import Vision


@dataclass(frozen=True)
class Policy:
    model: PreTrainedModel
    head: Head
    shares: bool
    recomputes: bool = False  # activation checkpointing
    vision: Vision | None = None
    shards: Shards | None = None
    fused: bool = False  # scores with FlexAttention
    paged: bool = False  # samples with the decode graph
    # On the stock path: whether a batch reads each prompt once, reads each row, or must have a single row.
    batching: Literal["prompts", "rows", "single"] = "prompts"
    native: Mapping[nn.Module, Callable[..., Any]] = field(default_factory=dict)  # forwards that use the CPU kernels

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def trunk(self) -> nn.Module:
        """The layers that every token passes on its way to the head."""
        return self.model.get_decoder() if self.vision and self.shares else self.model.base_model

    def one_step(self) -> AbstractContextManager[None]:
        return self.vision.tower.one_step() if self.vision else nullcontext()

    def gathered(self) -> AbstractContextManager[None]:
        """Around sampling, in which workers make different numbers of passes."""
        return self.shards.gathered() if self.shards else nullcontext()

    def micro_batches(self, episodes: Sequence[Episode], budget: int) -> list[list[int]]:
        return (cut_tree if self.shares else cut_padded)(episodes, budget)

    def lay_out(self, episodes: Sequence[Episode]) -> Layout:
        if self.shares:
            planner = partial(FlexPlan, device=self.device) if self.fused else self.plan
            return tree_layout(episodes, self.device, self.positions, planner)
        return padded_layout(episodes, self.device)

    def plan(self, runs: Sequence[Run]) -> Plan | Paths:
        return Paths(runs) if self.native else plan_runs(runs, self.device)

    def natively(self) -> AbstractContextManager[None]:
        table = self.model.get_input_embeddings()
        return forwards_for_now(
            self.native or ({table: partial(embedding, table)} if is_plain_embedding(table) else {})
        )

    def positions(self, tokens: Sequence[int], images: Sequence[Image], length: int) -> NDArray[np.int64] | None:
        return self.vision.positions(tokens, images, length) if self.vision else None

    def logprobs(self, layout: Layout, temperature: float = 1.0) -> Tensor:
        """The log-probs of the chosen tokens, one episode after another, in fp32."""
        return self.head.logprobs(self.predicting_features(layout), layout.rows, layout.targets, temperature)

    def predicting_features(self, layout: Layout) -> Tensor:
        return self.features(layout).index_select(0, layout.predicting)

    def features(self, layout: Layout) -> Tensor:
        """What the head reads: [positions, width]."""
        if layout.plan is not None:
            return self.tree_features(layout.input_ids, layout.plan, layout.images)
        return self._forward(**self.stock_inputs(layout.input_ids, layout.images), attention_mask=layout.attention_mask)

    def stock_inputs(self, input_ids: Tensor, images: Sequence[Image]) -> dict[str, Tensor]:
        return self.vision.stock_inputs(input_ids, images) if self.vision else {"input_ids": input_ids}

    def tree_features(
        self,
        input_ids: Tensor,
        plan: Plan | Paths | Kernel,
        images: Sequence[Image],
        store: KeyValueStore | None = None,
    ) -> Tensor:
        config = self.model.config.get_text_config()
        tree_pass = TreePass(plan, layer_windows(config), store)
        inputs: dict[str, Any] = {"input_ids": input_ids}
        if self.vision:
            with self.natively():
                inputs = self.vision.embed(input_ids, images)
        with using_attention(config, TREE_ATTENTION):
            return self._forward(**inputs, position_ids=plan.positions, tree_pass=tree_pass)

    def _forward(self, **inputs: Any) -> Tensor:
        recomputes = self.recomputes and torch.is_grad_enabled()
        with self.natively(), recomputing(self.model, self.natively) if recomputes else nullcontext():
            if self.head.projection is None:
                return self.model(**inputs, use_cache=False).logits.flatten(0, 1)
            features = self.trunk(**inputs, use_cache=False).last_hidden_state
        return features.to(self.head.projection.weight.dtype).flatten(0, 1)
