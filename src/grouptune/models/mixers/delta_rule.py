"""Computes the gated delta rule (Yang, Kautz and Hatamizadeh, 2024, arXiv:2412.06464) on a prefix tree."""

from typing import Any

import torch
from torch import Tensor

from grouptune.models.mixers.protocol import NodeCache
from grouptune.models.mixers.recurrent import Function, RecurrentMixer, SegmentPlan, StepPlan, chunk_for

CHUNK = 64


class DeltaRuleMixer(RecurrentMixer):
    """Runs gated delta rule layers, such as Qwen3.5's, on a prefix tree.

    The state is [heads, key size, value size] in fp32. The arguments have flash-linear-attention's names.
    """

    function = "torch_chunk_gated_delta_rule"

    def on_segments(
        self,
        own: Function,
        plan: SegmentPlan,
        cache: NodeCache | None,
        query: Tensor,  # [1, tokens, key heads, key size]
        key: Tensor,
        value: Tensor,  # [1, tokens, heads, value size]
        g: Tensor,  # [1, tokens, heads]: the log of the decay
        beta: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        **_: Any,
    ) -> tuple[Tensor, None]:
        if not use_qk_l2norm_in_kernel or g.ndim != 3:
            raise NotImplementedError("its delta rule is of another kind")

        def recur(first: Tensor | None, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Any:
            options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
            return own(q, k, v, g=g, beta=beta, chunk_size=chunk_for(q.shape[1], CHUNK), initial_state=first, **options)

        states = _states(cache, key, value) if cache else None
        return plan.scan(recur, [query[0], key[0], value[0]], [g[0], beta[0]], states)[None], None

    def on_step(
        self,
        own: Function,
        plan: StepPlan,
        cache: NodeCache,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        **_: Any,
    ) -> tuple[Tensor, None]:
        inputs = query[0], key[0], value[0], g[0].float(), beta[0].float()
        output = self.backend.kernels.recur_step(*inputs, _states(cache, key, value), plan.slots, is_delta_rule=True)
        return output[None], None


def _states(cache: NodeCache, key: Tensor, value: Tensor) -> Tensor:
    return cache.states((value.shape[2], key.shape[3], value.shape[3]), torch.float32)
