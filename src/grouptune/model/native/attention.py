"""Attention that follows each path's list of nodes, with no mask and no copy of the keys."""

import ctypes
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from grouptune.model.native.library import fits, kernels
from grouptune.model.plan import Plan, packed_positions, plan_runs
from grouptune.model.tree import Run

TOWER_ATTENTION = "grouptune_tower"
PIECE_QUERIES = 192  # a longer run is cut, so that the threads get even shares


class Paths:
    """The plan for the new nodes of `runs`."""

    def __init__(self, runs: Sequence[Run], causal: bool = True) -> None:
        self._runs, self._causal = runs, causal
        self.positions = packed_positions(runs, torch.device("cpu"))
        self._nodes = np.concatenate([run.path for run in runs], dtype=np.int64)
        self._pieces, offset, token = array("q"), 0, 0  # as `Piece` in attention.c
        for run in runs:
            for start in range(run.start, len(run.path), PIECE_QUERIES):
                queries = min(PIECE_QUERIES, len(run.path) - start)
                self._pieces.extend((offset, start + queries if causal else len(run.path), token, queries))
                token += queries
            offset += len(run.path)
        self._lists = _struct(self._pieces.buffer_info()[0], self._nodes.ctypes.data, len(self._pieces) // 4)

    def padded(self, tokens: int) -> "Paths":
        """With more tokens, which attend to nothing. Their outputs are arbitrary."""
        wider = Paths(self._runs)
        # For the portable attention, which wants a path for each token.
        wider._runs = [
            *self._runs,
            *[replace(self._runs[0], path=self._runs[0].path[:1], start=0)] * (tokens - self.positions.shape[-1]),
        ]
        wider.positions = F.pad(self.positions, (0, tokens - self.positions.shape[-1]))
        return wider

    def follow(self, other: "Paths") -> None:
        """Become `other`, at the addresses that a recorded pass reads. That must outlive the pass."""
        self.positions[..., : other.positions.shape[-1]] = other.positions
        self._lists[:] = other._lists[:]

    @cached_property
    def portable(self) -> Plan:
        """For the layers that the kernel does not fit."""
        return plan_runs(self._runs, torch.device("cpu"))

    def problem(self, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Any:
        """As `Problem` in attention.c. The tensors are [tokens, heads, size]."""
        tensors = [number for t in (query, key, value) for number in (t.data_ptr(), *t.stride()[:2])]
        return _struct(
            *tensors, ctypes.addressof(self._lists), query.shape[1], *key.shape[1:], self._causal, window or 0
        )


def _struct(*fields: int) -> Any:
    return (ctypes.c_long * len(fields))(*fields)


def fits_attention(query: Tensor, key: Tensor, value: Tensor) -> bool:
    is_dense = query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    return is_dense and key.shape == value.shape and fits(query, key, value)


def attend(paths: Paths, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float) -> Tensor:
    """From [tokens or nodes, heads, size] to [1, tokens, heads, size]."""
    arguments = query, key, value, paths, window, scale
    return _Attention.apply(*arguments) if torch.is_grad_enabled() else _Attention.forward(None, *arguments)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, paths: Paths, window: int | None, scale: float
    ) -> Tensor:
        result, problem = query.new_empty((1, *query.shape)), paths.problem(query, key, value, window)
        kernels().attend(problem, result.data_ptr(), scale)
        if ctx:
            ctx.save_for_backward(query, key, value)
            ctx.paths, ctx.window, ctx.scale = paths, window, scale
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        upstream, problem = upstream.contiguous(), ctx.paths.problem(query, key, value, ctx.window)
        gradients = query.new_empty(query.shape), *torch.zeros((2, *key.shape), dtype=torch.float32)
        pointers = (tensor.data_ptr() for tensor in (upstream, *gradients))
        kernels().attend_backward(problem, *pointers, ctx.scale)
        return *gradients, None, None, None


def tower_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """For a vision tower, in which all patches of a tile see each other: [tiles, heads, patches, size]."""
    is_plain = attention_mask is None and not options.get("dropout") and query.shape == key.shape
    if not is_plain or options.get("is_causal", module.is_causal) or not fits_attention(query, key, value):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    tiles, heads, patches, size = query.shape
    paths = Paths([Run(path, 0) for path in np.arange(tiles * patches).reshape(tiles, patches)], causal=False)
    query, key, value = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    output = attend(paths, query, key, value, None, options.get("scaling") or size**-0.5)
    return output.view(tiles, patches, heads, size), None


AttentionInterface.register(TOWER_ATTENTION, tower_attention)
AttentionMaskInterface.register(TOWER_ATTENTION, sdpa_mask)
