"""Holds what the mixers of recurrent layers share: the plans for tree segments and for decode steps.

transformers builds such a layer around a few functions in the model's source file. Only those are replaced.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from grouptune.backends.backend import Backend
from grouptune.backends.protocol import FastPath
from grouptune.models.mixers.protocol import MixerDecodePlan, MixerPlan, NodeCache
from grouptune.models.patches.install import Patch, Stage
from grouptune.tree.prefix_tree import EMPTY_SLOT, SPARE_SLOT, Run
from grouptune.tree.segments import Segment, batch_segments, cut_segments

LEAST_CHUNK = 16  # that flash-linear-attention and mamba-ssm take

Function = Callable[..., Any]


class RecurrentMixer:
    """Adapts a kind of recurrent layer to the prefix tree, by replacing one function in the model's source file.

    A subclass names that `function`, and defines `on_segments` for a tree and `on_step` for a decode step. Both get the
    model's own function, the plan and the cache, and then that function's arguments.
    """

    function: ClassVar[str]

    def __init__(self, sources: Sequence[ModuleType], backend: Backend) -> None:
        self.sources, self.backend = sources, backend

    def plan(self, runs: Sequence[Run], from_cache: bool) -> MixerPlan:
        if from_cache and all(run.is_step for run in runs):
            plan = self.plan_decoding(len(runs), 0)
            plan.update(runs)
            return plan
        return SegmentPlan(self, cut_segments(runs))

    def plan_decoding(self, rows: int, longest_path: int) -> MixerDecodePlan:
        return StepPlan(self, rows)

    def patches(self, replacement: Function, plan: MixerPlan, cache: NodeCache | None) -> list[Patch]:
        def replaced(own: Function) -> Function:
            chosen = own if FastPath.INSTALLED_KERNELS in self.backend.fast_paths else torch_code(own)
            return partial(replacement, chosen, plan, cache)

        return [Patch(Stage.MIXERS, source, self.function, replaced) for source in self.sources]

    on_segments: Function
    on_step: Function


class StepPlan:
    """Plans a recurrent layer's decode step, in which row r reads state `slots[0, r]` and writes `slots[1, r]`."""

    def __init__(self, mixer: RecurrentMixer, rows: int) -> None:
        self._mixer = mixer
        self.slots = torch.empty((2, rows), dtype=torch.long, device=mixer.backend.device)

    def patches(self, cache: NodeCache | None) -> list[Patch]:
        return self._mixer.patches(self._mixer.on_step, self, cache)

    def update(self, runs: Sequence[Run]) -> None:
        targets = [run.slots.get(run.path[run.start], SPARE_SLOT) if run.new_count else SPARE_SLOT for run in runs]
        sources = [run.source or EMPTY_SLOT for run in runs]
        self.slots.copy_(self._mixer.backend.runtime.upload(np.array([sources, targets])))

    def pause(self, is_idle: Tensor) -> None:
        self.slots[1].masked_fill_(is_idle, SPARE_SLOT)

    def advance(self) -> None:
        self.slots[0] = self.slots[1]


class SegmentPlan:
    """Plans a recurrent layer's pass over a tree, whose unbranched segments each start from their parent's state."""

    def __init__(self, mixer: RecurrentMixer, segments: Sequence[Segment]) -> None:
        self._mixer, self.segments = mixer, segments
        self.memo: dict[object, Any] = {}  # indices that the first layer computes, and the others reuse

    def patches(self, cache: NodeCache | None) -> list[Patch]:
        return self._mixer.patches(self._mixer.on_segments, self, cache)

    def scan(
        self,
        recur: Callable[..., tuple[Tensor, Tensor]],
        inputs: Sequence[Tensor],
        gates: Sequence[Tensor],
        states: Tensor | None,
    ) -> Tensor:
        """Run a recurrence over a tree's segments, one depth at a time as a padded batch, and return each output.

        `recur(first states or None, *inputs, *gates)` gets [segments, length, ...] and returns the outputs and the last
        states. It must leave a state as it is where the gates are 0. `states` are the cache's, by slot.
        """
        if _Batches not in self.memo:
            self.memo[_Batches] = _Batches(self.segments, self._mixer.backend)
        batches: _Batches = self.memo[_Batches]
        # One gather for all batches: each gather's backward pass allocates a gradient for the whole tree.
        padded = [values.index_select(0, batches.tokens) for values in (*inputs, *gates)]
        padded[len(inputs) :] = [gate * batches.is_real[:, None] for gate in padded[len(inputs) :]]
        parts = zip(*(values.split(batches.sizes) for values in padded), strict=True)

        outputs, lasts = [], list[Tensor]()
        for (above, rows), count, part in zip(batches.starts, batches.counts, parts, strict=True):
            origin = _joined(lasts[above]) if above else states
            first = None if origin is None else origin.index_select(0, rows)
            output, last = recur(first, *(values.unflatten(0, (count, -1)) for values in part))
            outputs.append(output.flatten(0, 1))
            lasts.append(last)
        if states is not None:  # only now, because a target may be another segment's source
            for last, (rows, slots) in zip(lasts, batches.saves, strict=True):
                if len(rows):
                    states[slots] = last.index_select(0, rows).to(states.dtype)
        return _joined(outputs).index_select(0, batches.places)


class _Batches:
    """Holds the indices that arrange a tree's segments into padded batches for a recurrent scan."""

    def __init__(self, segments: Sequence[Segment], backend: Backend) -> None:
        def on_device(values: Any) -> Tensor:
            return backend.runtime.upload(np.array(values, dtype=np.int64))

        batches = batch_segments(segments)
        depths = [segments[batch[0]].depth for batch in batches]
        tokens, row_in_depth = list[int](), dict[int, int]()
        # For each batch: the batches that hold its parents' states, and its rows in those, or else its cache slots.
        self.starts: list[tuple[slice | None, Tensor]] = []
        self.saves: list[Tensor] = []  # [2, kept]: rows of the batch, and their slots
        for number, (batch, depth) in enumerate(zip(batches, depths, strict=True)):
            members = [segments[index] for index in batch]
            earlier = sum(map(len, batches[depths.index(depth) : number]))
            row_in_depth |= {index: earlier + row for row, index in enumerate(batch)}
            for segment in members:
                tokens += [*segment.tokens, *[-1] * (len(members[0].tokens) - len(segment.tokens))]
            rows = [each.source if each.parent is None else row_in_depth[each.parent] for each in members]
            above = slice(depths.index(depth - 1), depths.index(depth)) if depth else None
            self.starts.append((above, on_device(rows)))
            kept = [(row, each.target) for row, each in enumerate(members) if each.target is not None]
            self.saves.append(on_device(np.reshape(kept, (-1, 2)).T.copy()))
        self.counts = [len(batch) for batch in batches]
        self.sizes = [len(batch) * len(segments[batch[0]].tokens) for batch in batches]
        self.tokens, self.is_real = on_device(np.maximum(tokens, 0)), backend.runtime.upload(np.array(tokens) >= 0)
        self.places = on_device(np.argsort(tokens)[tokens.count(-1) :])  # of each token among the padded ones


def torch_code(function: Function) -> Function:
    """Return the plain PyTorch function inside transformers' wrappers, which would prefer an installed kernel."""
    if isinstance(function, torch.nn.Module):  # as the `kernels` package wraps it, where that is installed
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def chunk_for(length: int, usual: int) -> int:
    """Choose a scan's chunk size for segments of this length. Short ones get a small chunk, to save padding."""
    return min(usual, max(LEAST_CHUNK, 1 << (length - 1).bit_length()))


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
