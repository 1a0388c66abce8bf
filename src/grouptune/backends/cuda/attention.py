"""Attention in one FlexAttention kernel: over a whole packed tree, and over the pages of a decode step."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from grouptune.backends.protocol import AttentionOptions
from grouptune.backends.reference.attention import BlockPlan
from grouptune.tree.prefix_tree import Run

BLOCK = 128  # nodes in a block of the mask, and in a page of the KV cache
COMPILED_SHAPES = 256  # past its limit, the compiler would go on with an attention that holds all scores at once


class FlexPlan:
    """An `AttentionPlan` for a tree packed depth first, where a node is seen from itself to the end of its subtree."""

    def __init__(self, runs: Sequence[Run], device: torch.device) -> None:
        self._runs, self._nodes = runs, sum(run.new_count for run in runs)
        ends, depths = np.zeros((2, -(-self._nodes // BLOCK) * BLOCK), dtype=np.int32)
        for run in runs:
            if run.new_count:
                ends[run.path] = run.path[-1] + 1
                depths[run.path] = np.arange(len(run.path))
        self._ends, self._depths = torch.from_numpy(ends).to(device), torch.from_numpy(depths).to(device)
        self._masks: dict[int | None, BlockMask] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.dropout or options.sinks is not None:
            return self._fallback.attend(query, key, value, options)
        if options.window not in self._masks:
            self._masks[options.window] = self._mask(options.window)
        output = _flex(_heads_first(query), key, value, self._masks[options.window], options, dynamic=True)
        return output[0].transpose(0, 1)

    @cached_property
    def _fallback(self) -> BlockPlan:
        return BlockPlan(self._runs, self._ends.device, from_cache=False)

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


class PagedPlan:
    """A `DecodePlan`. Each row has a block table: the pages of its path, and how many slots of each it sees."""

    def __init__(self, rows: int, nodes: int, device: torch.device) -> None:
        self._nodes = nodes
        self._table, self._slots_seen, self._distance = (
            torch.zeros((rows, nodes // BLOCK), dtype=torch.int32, device=device) for _ in range(3)
        )
        self._page_counts = torch.ones((rows, 1, 1), dtype=torch.int32, device=device)
        self._masks: dict[int | None, BlockMask] = {}

    def update(self, runs: Sequence[Run]) -> None:
        table, slots_seen, distance = np.zeros((3, *self._table.shape), dtype=np.int32)
        page_counts = np.zeros(self._page_counts.shape, dtype=np.int32)
        for row, run in enumerate(runs):
            depths = np.flatnonzero(run.path % BLOCK == 0)  # a path enters each of its pages at the first slot
            pages = run.path[depths] // BLOCK
            table[row, : len(pages)], page_counts[row] = pages, len(pages)
            slots_seen[row, pages] = np.diff(depths, append=len(run.path))
            distance[row, pages] = len(run.path) - 1 - depths  # from that slot to the row's token
        tensors = self._table, self._slots_seen, self._distance, self._page_counts
        for tensor, values in zip(tensors, (table, slots_seen, distance, page_counts), strict=True):
            tensor.copy_(torch.from_numpy(values))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.sinks is not None:
            raise NotImplementedError("its attention has no sinks")
        if options.window not in self._masks:
            self._masks[options.window] = self._mask(options.window or self._nodes)
        by_row = query[:, :, None].contiguous()  # [rows, heads, 1, size]
        return _flex(by_row, key, value, self._masks[options.window], options, dynamic=False)[:, :, 0]

    def _mask(self, window: int) -> BlockMask:
        slots_seen, distance = self._slots_seen, self._distance

        def sees(row: Tensor, head: Tensor, query: Tensor, node: Tensor) -> Tensor:
            page, slot = node // BLOCK, node % BLOCK
            return (slot < slots_seen[row, page]) & (distance[row, page] - slot < window)

        return BlockMask.from_kv_blocks(
            self._page_counts,
            self._table[:, None, None],
            BLOCK_SIZE=BLOCK,
            mask_mod=sees,
            seq_lengths=(1, self._nodes),
            compute_q_blocks=False,
        )


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)[None]


def _flex(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, options: AttentionOptions, dynamic: bool
) -> Tensor:
    """The query and the result are [batch, heads, tokens, size]. On the CPU it is not compiled, and serves tests."""
    softcap = options.softcap

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        assert softcap is not None
        return torch.tanh(score / softcap) * softcap

    kernel: Any = _compiled(dynamic) if query.is_cuda else flex_attention
    tensors = query, _heads_first(key), _heads_first(value)
    with torch._dynamo.config.patch(recompile_limit=COMPILED_SHAPES):
        output: Any = kernel(*tensors, capped if softcap else None, mask, options.scale, enable_gqa=True)
    return output


@cache
def _compiled(dynamic: bool) -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=dynamic)
