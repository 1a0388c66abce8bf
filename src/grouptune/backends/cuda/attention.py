"""Launches the attention kernels for a packed tree, for new tokens over the KV cache, and for a captured step."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import cdiv, next_power_of_2

from grouptune.backends.cuda.cards import LEAST_TILE, Card, Tiles, attention_tiles, fits_backward
from grouptune.backends.cuda.kernels import attention as kernels
from grouptune.backends.cuda.movable import handle, movable, move
from grouptune.backends.cuda.tables import TileLayout, cuts_between_groups, even_cuts, make_tables, most_tiles
from grouptune.backends.cuda.tracing import one_operation
from grouptune.backends.protocol import AttentionOptions, AttentionPlan
from grouptune.tree.listing import list_keys
from grouptune.tree.prefix_tree import Run

MOST_SPLITS = 16  # of a tile's keys. Each split writes its own output, which must be merged
PROGRAMS_PER_MULTIPROCESSOR = 2  # so that one computes while the other waits for memory
MERGED_ROWS = 4
KEY_GRADIENT_ROWS = 32  # that kernel has two accumulators, which leave fewer registers for scores

Upload = Callable[[NDArray[Any]], Tensor]


class DeviceTables(NamedTuple):
    """Holds the attention kernels' tables on the device, with the depth of each query in the tree."""

    keys: Tensor
    tiles: Tensor
    blocks: Tensor
    spans: Tensor
    query_depths: Tensor


class AttentionCall(NamedTuple):
    """Holds the arguments of an attention kernel other than the layer's own tensors."""

    tables: DeviceTables
    tiles: Tiles
    scale: float
    softcap: float | None
    window: int | None
    splits: int


class KernelPlan:
    """Computes attention on a prefix tree with the Triton kernels, for the update and for prefill."""

    def __init__(
        self, runs: Sequence[Run], card: Card, upload: Upload, fallback: Callable[[], AttentionPlan], from_cache: bool
    ) -> None:
        self._card, self._upload, self._make_fallback = card, upload, fallback
        self._is_decoding = from_cache and all(run.new_count == 1 for run in runs)
        self._listing = list_keys(runs, self._is_decoding)
        self._tables: dict[TileLayout, DeviceTables] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        is_too_wide = torch.is_grad_enabled() and not fits_backward(self._card, _width(query, value), query.dtype)
        if is_too_wide or options.dropout or not query.dtype == key.dtype == value.dtype:
            return self._fallback.attend(query, key, value, options)
        tiles = attention_tiles(self._card, _width(query, value), query.dtype)
        layout = TileLayout(query.shape[1] // key.shape[1], tiles.rows, tiles.block, options.window)
        if layout not in self._tables:
            self._tables[layout] = self._make_tables(layout)
        splits = self._splits(cdiv(len(query) * layout.ratio, tiles.rows) * key.shape[1])
        softcap = float(options.softcap) if options.softcap else None
        call = AttentionCall(self._tables[layout], tiles, float(options.scale), softcap, options.window, splits)
        arguments = query.contiguous(), key.contiguous(), value.contiguous(), options.sinks, call
        return _Attention.apply(*arguments) if torch.is_grad_enabled() else _output(*arguments)

    @cached_property
    def _fallback(self) -> AttentionPlan:
        return self._make_fallback()

    def _make_tables(self, layout: TileLayout) -> DeviceTables:
        cuts = (cuts_between_groups if self._is_decoding else even_cuts)(self._listing, layout)
        arrays = *make_tables(self._listing, layout, cuts), self._listing.query_depths
        return DeviceTables(*map(self._upload, arrays))

    def _splits(self, programs: int) -> int:
        """Choose how many GPU programs share each tile's keys. Unsplit, a decode step has too few to fill the GPU."""
        wanted = PROGRAMS_PER_MULTIPROCESSOR * self._card.multiprocessors // programs
        return max(2, min(MOST_SPLITS, wanted)) if self._is_decoding else 1


class CapturedPlan(KernelPlan):
    """Computes a captured decode step's attention. Its tables can be reallocated, so paths may have any length."""

    def __init__(self, rows: int, card: Card, upload: Upload) -> None:
        padding = [Run(np.zeros(1, dtype=np.int64), 0)] * rows
        super().__init__(padding, card, upload, _no_fallback, from_cache=True)
        self._query_depths = upload(self._listing.query_depths)

    def update(self, runs: Sequence[Run]) -> None:
        self._listing = list_keys(runs, is_decoding=True)
        self._query_depths.copy_(self._upload(self._listing.query_depths))
        for layout, tables in self._tables.items():
            keys, tiles, blocks = self._uploaded(layout)
            move(tables.keys, keys)
            move(tables.blocks, blocks)
            tables.tiles.copy_(tiles)

    def advance(self) -> None:
        self._query_depths += 1

    def _make_tables(self, layout: TileLayout) -> DeviceTables:
        keys, tiles, blocks = self._uploaded(layout)
        return DeviceTables(movable(keys), tiles, movable(blocks), tiles[:0], self._query_depths)

    def _uploaded(self, layout: TileLayout) -> tuple[Tensor, Tensor, Tensor]:
        keys, tiles, blocks, _ = make_tables(self._listing, layout, cuts_between_groups(self._listing, layout))
        empty_tiles = most_tiles(len(self._query_depths), layout) - len(tiles)  # a graph's grid is fixed
        return self._upload(keys), self._upload(np.pad(tiles, ((0, empty_tiles), (0, 0)))), self._upload(blocks)


def _no_fallback() -> AttentionPlan:
    raise NotImplementedError("its queries, keys and values differ in dtype")


def _width(query: Tensor, value: Tensor) -> int:
    return max(LEAST_TILE, next_power_of_2(max(query.shape[2], value.shape[2])))


def _shapes(query: Tensor, value: Tensor, tiles: Tiles) -> dict[str, int]:
    """Return the compile-time arguments that all three attention kernels take."""
    heads = {"KEY_HEADS": value.shape[1], "RATIO": query.shape[1] // value.shape[1]}
    sizes = {"SIZE": query.shape[2], "VALUE_SIZE": value.shape[2], "WIDTH": _width(query, value)}
    return (
        heads | sizes | {"ROWS": tiles.rows, "BLOCK": tiles.block, "num_warps": tiles.warps, "num_stages": tiles.stages}
    )


def _forward(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, call: AttentionCall
) -> tuple[Tensor, Tensor]:
    """Launch the forward kernels, and return attention's output and the softmax normalisers of each split."""
    tables, rows, size = call.tables, query.shape[0] * query.shape[1], value.shape[2]
    output = query.new_empty((*query.shape[:2], size))
    parts = query.new_empty((call.splits, rows, size), dtype=torch.float32) if call.splits > 1 else output
    normalisers = query.new_empty((call.splits, *query.shape[:2]), dtype=torch.float32)
    lists = tables.tiles, handle(tables.blocks), handle(tables.keys), tables.query_depths
    kernels.attend[len(tables.tiles), value.shape[1], call.splits](
        *(query, handle(key), handle(value), sinks, parts, normalisers, *lists),
        *(call.scale, call.softcap, call.window, rows),
        **_shapes(query, value, call.tiles),
    )
    if call.splits > 1:
        kernels.merge_splits[(cdiv(rows, MERGED_ROWS),)](
            parts, normalisers, output, call.splits, rows, size, next_power_of_2(size), MERGED_ROWS
        )
    return output, normalisers


@one_operation
def _output(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, call: AttentionCall) -> Tensor:
    return _forward(query, key, value, sinks, call)[0]


class _Attention(torch.autograd.Function):
    """Gives autograd the Triton kernels for attention and its gradients."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, call: AttentionCall
    ) -> Tensor:
        output, normalisers = _forward(query, key, value, sinks, call)
        ctx.save_for_backward(query, key, value, sinks, output, normalisers[0])
        ctx.call = call
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, normalisers = ctx.saved_tensors
        call, tables, upstream = ctx.call, ctx.call.tables, upstream.contiguous()
        query_grad, key_grad, value_grad, deltas = map(torch.empty_like, (query, key, value, normalisers))
        common = tables.keys, tables.query_depths, call.scale, call.softcap, call.window
        kernels.query_gradient[len(tables.tiles), value.shape[1]](
            *(query, key, value, output, normalisers, upstream, query_grad, deltas, tables.tiles, tables.blocks),
            *common,
            **_shapes(query, value, call.tiles),
        )
        rows, block, warps, stages = call.tiles
        kernels.key_gradients[len(tables.spans), value.shape[1]](
            *(query, key, value, normalisers, upstream, deltas, key_grad, value_grad, tables.spans),
            *common,
            **_shapes(query, value, Tiles(min(rows, KEY_GRADIENT_ROWS), block, warps, min(stages, 2))),
        )
        sinks_grad = None
        if ctx.needs_input_grad[3]:
            weights = (sinks.float() * kernels.LOG2_E.value - normalisers).exp2()  # [queries, heads]
            sinks_grad = -(weights * deltas).sum(0).to(sinks.dtype)
        return query_grad, key_grad, value_grad, sinks_grad, None
