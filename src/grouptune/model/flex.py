"""Attention over a whole packed tree in one FlexAttention kernel, for GPUs."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from grouptune.model.plan import packed_positions
from grouptune.model.tree import Run

BLOCK = 128
COMPILED_SHAPES = 64  # past its limit, the compiler would go on with an attention that holds all scores at once


class FlexPlan:
    """The nodes are packed depth first, so a node is seen by the span from itself to the end of its subtree."""

    def __init__(self, runs: Sequence[Run], device: torch.device) -> None:
        self.positions = packed_positions(runs, device)
        self._nodes = self.positions.shape[-1]
        ends, depths = np.zeros((2, -(-self._nodes // BLOCK) * BLOCK), dtype=np.int32)
        for run in runs:
            if run.start < len(run.path):
                ends[run.path] = run.path[-1] + 1
                depths[run.path] = np.arange(len(run.path))
        self._ends, self._depths = torch.from_numpy(ends).to(device), torch.from_numpy(depths).to(device)
        self._masks: dict[int | None, BlockMask] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, **scores: Any) -> Tensor:
        if window not in self._masks:
            self._masks[window] = self._mask(window)
        return flex(query, key, value, self._masks[window], dynamic=True, **scores).transpose(1, 2)

    def _mask(self, window: int | None) -> BlockMask:
        ends, depths = self._ends, self._depths

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            on_path = (key <= query) & (query < ends[key])
            return on_path if window is None else on_path & (depths[query] - depths[key] < window)

        starts = torch.arange(0, len(ends), BLOCK, device=ends.device)
        needed = (starts <= starts[:, None]) & (starts[:, None] < ends.view(-1, BLOCK).amax(1))  # [queries, keys]
        listed = needed.int().argsort(dim=1, descending=True, stable=True)
        return BlockMask.from_kv_blocks(
            needed.sum(1).int()[None, None],
            listed.int()[None, None],
            BLOCK_SIZE=BLOCK,
            mask_mod=sees,
            seq_lengths=(self._nodes, self._nodes),
        )


def flex(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, dynamic: bool, scale: float, softcap: float | None
) -> Tensor:
    """[batch, heads, tokens, size] each. On the CPU it is not compiled, and serves the tests."""

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        assert softcap is not None
        return torch.tanh(score / softcap) * softcap

    kernel: Any = _compiled(dynamic) if query.is_cuda else flex_attention
    with torch._dynamo.config.patch(recompile_limit=COMPILED_SHAPES):
        output: Any = kernel(query, key, value, capped if softcap else None, mask, scale, enable_gqa=True)
    return output


@cache
def _compiled(dynamic: bool) -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=dynamic)
