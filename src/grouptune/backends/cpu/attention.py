"""Computes attention on a prefix tree with the kernels of attention.c, which follow each path's list of nodes."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grouptune.backends.cpu.library import Argument, Library
from grouptune.backends.cpu.runtime import temporary, temporary_like
from grouptune.backends.protocol import AttentionOptions
from grouptune.backends.recomputation import save_for_backward, saved_tensors
from grouptune.backends.reference.attention import BlockPlan
from grouptune.tree.prefix_tree import Run

PIECE_QUERIES = 256  # a longer run is cut, so that the threads get even shares


class PathPlan:
    """Computes attention for a prefix tree's new nodes with the C kernels, from the list of nodes on each path."""

    def __init__(self, library: Library, runs: Sequence[Run], from_cache: bool, is_causal: bool = True) -> None:
        self.library, self._runs, self._from_cache, self._is_causal = library, runs, from_cache, is_causal
        self._nodes = torch.from_numpy(np.concatenate([run.path for run in runs], dtype=np.int64))
        self._pieces = torch.tensor(self._cut(runs))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        is_plain = not options.dropout and options.softcap is None and options.sinks is None and options.scale > 0
        if not is_plain or key.shape != value.shape or not self.library.supports(query, key, value):
            return self._fallback.attend(query, key, value, options)
        arguments = query.contiguous(), key.contiguous(), value.contiguous(), self, options
        return _Attention.apply(*arguments) if torch.is_grad_enabled() else _Attention.forward(None, *arguments)

    def arguments(self, query: Tensor, key: Tensor, options: AttentionOptions) -> tuple[Argument, ...]:
        """Return the arguments that the C attention kernels take after their tensors: node lists, sizes and options."""
        shape = len(self._pieces), query.shape[1], *key.shape[1:]
        return self._pieces, self._nodes, *shape, self._is_causal, options.window or 0, float(options.scale)

    @cached_property
    def _fallback(self) -> BlockPlan:
        return BlockPlan(self._runs, torch.device("cpu"), self._from_cache)

    def _cut(self, runs: Sequence[Run]) -> list[tuple[int, int, int, int]]:
        """Cut the runs into pieces for the threads, and return them as rows of the struct `Piece` in attention.c."""
        pieces, offset, token = [], 0, 0
        for run in runs:
            for start in range(run.start, len(run.path), PIECE_QUERIES):
                queries = min(PIECE_QUERIES, len(run.path) - start)
                pieces.append((offset, start + queries if self._is_causal else len(run.path), token, queries))
                token += queries
            offset += len(run.path)
        return pieces


class DecodePathPlan(PathPlan):
    """Computes a captured decode step's attention on the CPU, from lists of nodes that are overwritten at each step."""

    def __init__(self, library: Library, rows: int, longest_path: int) -> None:
        super().__init__(library, [Run(np.zeros(1, dtype=np.int64), 0)] * rows, from_cache=True)
        self._nodes = torch.empty(rows * longest_path, dtype=torch.int64)

    def update(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        vars(self).pop("_fallback", None)
        paths = [run.path for run in runs]
        np.concatenate(paths, out=self._nodes.numpy()[: sum(map(len, paths))])
        self._pieces.numpy()[:] = self._cut(runs)

    def advance(self) -> None:
        raise NotImplementedError("the CPU decodes no bursts")


class _Attention(torch.autograd.Function):
    """Gives autograd the C kernels for attention and its gradients."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: PathPlan, options: AttentionOptions
    ) -> Tensor:
        output, normalisers = temporary_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        plan.library.call("attend", query, key, value, output, normalisers, *plan.arguments(query, key, options))
        if ctx:
            save_for_backward(ctx, query, key, value, output, normalisers)
            ctx.plan, ctx.options = plan, options
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, *_ = saved = saved_tensors(ctx)
        gradients = temporary_like(query), *temporary((2, *key.shape), torch.float32).zero_()
        arguments = ctx.plan.arguments(query, key, ctx.options)
        ctx.plan.library.call("attend_backward", upstream.contiguous(), *gradients, *saved, *arguments)
        return *gradients, None, None
