"""Computes Mamba-2's state space scan (Dao and Gu, 2024, arXiv:2405.21060) on a prefix tree."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from grouptune.models.mixers.protocol import MixerPlan, NodeCache
from grouptune.models.mixers.recurrent import Function, RecurrentMixer, SegmentPlan, StepPlan, chunk_for
from grouptune.models.patches.install import Patch, Stage, replacing

WHOLE_LAYER = "mamba2_split_conv1d_scan_combined"  # mamba-ssm's fused layer, which is skipped if it returns None


class StateSpaceMixer(RecurrentMixer):
    """Runs Mamba-2 layers on a prefix tree.

    The state is [heads, state size, head size] in fp32. The arguments have the paper's names.
    """

    function = "mamba2_chunk_scan"

    def patches(self, replacement: Function, plan: MixerPlan, cache: NodeCache | None) -> list[Patch]:
        in_parts = [replacing(Stage.MIXERS, source, WHOLE_LAYER, lambda *_, **__: None) for source in self.sources]
        return [*super().patches(replacement, plan, cache), *in_parts]

    def on_segments(
        self,
        own: Function,
        plan: SegmentPlan,
        cache: NodeCache | None,
        x: Tensor,  # [1, tokens, heads, head size]
        dt: Tensor,  # [1, tokens, heads]
        A: Tensor,  # [heads]
        B: Tensor,  # [1, tokens, groups, state size]
        C: Tensor,
        chunk_size: int,
        D: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        def recur(first: Tensor | None, x: Tensor, B: Tensor, C: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
            chunk, first = chunk_for(x.shape[1], chunk_size), None if first is None else first.mT.contiguous()
            output, last = own(x, steps, A, B, C, chunk_size=chunk, D=D, initial_states=first, return_final_states=True)
            return output, last.mT

        states = _states(cache, x, B) if cache else None
        return plan.scan(recur, [x[0], B[0], C[0]], [_time_steps(dt[0], **options)], states)[None]

    def on_step(
        self,
        own: Function,
        plan: StepPlan,
        cache: NodeCache,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        steps, states = _time_steps(dt[0], **options), _states(cache, x, B)
        output = self.backend.kernels.recur_step(
            C[0], B[0], x[0], steps * A, steps, states, plan.slots, is_delta_rule=False
        )
        return (output if D is None else torch.addcmul(output, x[0], D[:, None]))[None]


def _time_steps(
    dt: Tensor,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    z: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Apply Mamba-2's bias, softplus and limits to its time steps ahead of the scan, so that padding can have 0."""
    if z is not None:
        raise NotImplementedError("its scan is gated")
    steps = dt.float() if dt_bias is None else dt.float() + dt_bias
    return (F.softplus(steps) if dt_softplus else steps).clamp(*dt_limit)


def _states(cache: NodeCache, x: Tensor, B: Tensor) -> Tensor:
    return cache.states((x.shape[2], B.shape[3], x.shape[3]), torch.float32)
