"""Computes a short causal convolution on a prefix tree, so that each token reads its nearest ancestors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.activations import ACT2FN

from grouptune.models.mixers.protocol import NodeCache
from grouptune.models.mixers.recurrent import Function, RecurrentMixer, SegmentPlan, StepPlan
from grouptune.tree.segments import Segment


class ConvolutionMixer(RecurrentMixer):
    """Runs the short causal convolutions of hybrid models on a prefix tree.

    The state is the inputs of the last `width - 1` tokens. Inputs and outputs are [1, channels, tokens].
    """

    function = "causal_conv1d_fn"

    def on_segments(
        self,
        own: Function,
        plan: SegmentPlan,
        cache: NodeCache | None,
        inputs: Tensor,
        weight: Tensor,  # [channels, width]
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **_: Any,
    ) -> Tensor:
        """Convolve a tree's tokens as one sequence, in which each branch follows a copy of its last ancestors."""
        if dilation != 1:
            raise NotImplementedError("its convolution is dilated")
        tokens, kept = inputs[0].T, weight.shape[1] - 1
        if kept not in plan.memo:
            arrays = _layout(plan.segments, kept, has_cache=cache is not None)
            plan.memo[kept] = [self.backend.runtime.upload(np.array(array, dtype=np.int64)) for array in arrays]
        sequence, places, sources, last_places, targets = plan.memo[kept]
        states = cache.states((kept, len(weight)), tokens.dtype) if cache else None
        history = (
            tokens.new_zeros(kept, len(weight)) if states is None else states.index_select(0, sources).flatten(0, 1)
        )
        laid_out = torch.cat([tokens, history]).index_select(0, sequence)
        if states is not None:
            states[targets] = laid_out.index_select(0, last_places).view(-1, *states.shape[1:])
        return own(laid_out.T[None], weight, bias, activation=activation)[0].T.index_select(0, places).T[None]

    def on_step(
        self,
        own: Function,
        plan: StepPlan,
        cache: NodeCache,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        **_: Any,
    ) -> Tensor:
        states = cache.states((weight.shape[1] - 1, len(weight)), inputs.dtype)
        output = self.backend.kernels.convolve_step(inputs[0].T, weight, bias, states, plan.slots)
        return (ACT2FN[activation](output) if activation else output).T[None]


def _layout(segments: Sequence[Segment], kept: int, has_cache: bool) -> tuple[list[int], ...]:
    """Compute the indices that lay a tree out as one sequence for a convolution, and that save its states.

    They are: the sequence, as rows of the tokens followed by `kept` rows for each source slot; each token's place in
    it; the source slots; the places of the inputs to save as states; and the slots to save them in.
    """
    sources = list(dict.fromkeys(segment.source for segment in segments if segment.parent is None))
    first_rows = {slot: segments[-1].tokens.stop + kept * place * has_cache for place, slot in enumerate(sources)}
    sequence, places, last_places, targets, ends = list[int](), list[int](), list[int](), list[int](), list[int]()
    for number, segment in enumerate(segments):
        if segment.parent is None:
            sequence += range(first_rows[segment.source], first_rows[segment.source] + kept)
        elif segment.parent != number - 1:
            sequence += sequence[ends[segment.parent] - kept : ends[segment.parent]]
        places += range(len(sequence), len(sequence) + len(segment.tokens))
        sequence += segment.tokens
        ends.append(len(sequence))
        if segment.target is not None:
            last_places += range(len(sequence) - kept, len(sequence))
            targets.append(segment.target)
    return sequence, places, sources, last_places, targets
