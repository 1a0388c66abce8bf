"""Runs the model on the new nodes of the sampler's tree, within the memory that is free."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grouptune.core.episodes import Image
from grouptune.engine.sampling.bursts import Burst
from grouptune.engine.sampling.decode_steps import DecodeRow, DecodeStep, DecodeSteps, pass_inputs
from grouptune.engine.sampling.drafts import MOST_ROWS
from grouptune.engine.sampling.kv_cache import FIRST_SLOTS, CacheWriter, KvCache
from grouptune.engine.sampling.state_slots import StateSlots
from grouptune.models.mixers.protocol import MixerPlan
from grouptune.models.patches.merging import MergedProjections
from grouptune.models.tree_model import TreeModel
from grouptune.tree.prefix_tree import ROOT, SPARE_SLOT, PrefixTree, Run, new_nodes

SPARE_NODE = 0
MEMORY_SHARE = 0.9  # of the free memory, for the cache and the logits. The rest is for a pass's temporaries
LOGIT_COPIES = 4  # how many fp32 copies of the logits a draw holds at once
KEPT_SHARE = 0.05  # of the device's memory. A larger cache is freed after sampling even if that costs new captures


class ModelRunner:
    """Owns the KV cache and the captured decode steps, which last from one call of the sampler to the next.

    A call begins with `start`, which sets the limits `most_sequences`, `most_nodes` and `most_states` that the
    scheduler must keep to, and ends with `finish`.
    """

    def __init__(self, model: TreeModel) -> None:
        self._model, self._backend, self._activations = model, model.policy.backend, model.activations
        self._cache, self._steps = KvCache(self._backend), DecodeSteps(model)
        self._merged = MergedProjections(model.trunk, self._backend)
        self._activation_rows = np.empty(0, dtype=np.int64)  # each node's row in the activation cache
        self._padding = Run(np.array([SPARE_NODE]), 0, model.policy.positions([0], (), 1))
        self._tree, self._memory_share, self._vocabulary = PrefixTree(), MEMORY_SHARE, 0
        self._states: StateSlots | None = None
        self.most_sequences = self.most_nodes = self.most_states = 0

    def start(self, batch_size: int) -> tuple[PrefixTree, StateSlots | None]:
        """Begin a call of the sampler: set its memory limits, and return an empty prefix tree.

        A model with recurrent layers also gets an empty table of their states.
        """
        self._tree = PrefixTree(self._backend.runtime.page_size)
        self._tree.reserve(ROOT, self._tree.page_size)  # the first page, where padding is written
        self._states = StateSlots() if self._model.is_recurrent else None
        self._merged.refresh()
        if not self._cache.by_node.tensors:
            self._measure()
        self._steps.follow_weights()

        by_node, by_slot, logit_bytes = self._cache.by_node, self._cache.by_slot, 4 * LOGIT_COPIES * self._vocabulary
        memory = int(self._memory_share * (self._backend.runtime.free_memory() + self._cache.nbytes))
        self.most_sequences = max(1, min(batch_size, memory // 4 // logit_bytes))
        memory -= self.most_sequences * logit_bytes
        # A sequence holds one state, a second while it forks, and perhaps that of its previous turn.
        self.most_states = min(3 * self.most_sequences + FIRST_SLOTS, memory // 2 // max(1, by_slot.peak_row_bytes))
        self.most_nodes = (memory - self.most_states * by_slot.peak_row_bytes) // by_node.peak_row_bytes
        by_slot.set_limit(self.most_states)
        by_node.set_limit(self.most_nodes)
        return self._tree, self._states

    def finish(self) -> None:
        """End a call of the sampler, and free the KV cache unless keeping it is cheap and saves captures."""
        if self._steps.outlive_caches or self._cache.nbytes > KEPT_SHARE * self._backend.runtime.total_memory():
            self._steps.caches_moved()
            self._cache.free()

    def cache_bytes(self, tokens: int) -> int:
        """Return the memory that the keys, values and activations of this many tokens take, within their limits."""
        return min(tokens, self.most_nodes) * self._cache.by_node.peak_row_bytes + self._activations.bytes_for(tokens)

    def release_memory(self) -> None:
        """Free the cache, the captured steps and all copies of weights. The next call builds them again."""
        self._steps.discard()
        self._cache = KvCache(self._backend)
        self._merged.release_memory()
        self._activations.release_memory()

    def use_less_memory(self) -> None:
        """Free everything after the device ran out of memory, and leave more of it free from now on."""
        self.release_memory()
        self._memory_share = max(MEMORY_SHARE / 4, 0.8 * self._memory_share)

    def can_burst(self, sequences: int) -> bool:
        """Tell whether this many sequences can be decoded in bursts of several tokens, without waiting for the host."""
        capture = self._backend.capture
        return capture is not None and capture.bursts and self._step(sequences) is not None

    def takes_drafts(self, runs: Sequence[Run]) -> bool:
        """Tell whether these runs make a captured decode step that is read by the host, and that has few rows."""
        capture, is_step = self._backend.capture, all(run.is_step for run in runs)
        is_small = 0 < len(runs) < MOST_ROWS < self._steps.too_many
        return capture is not None and not capture.bursts and is_step and is_small

    def padded_rows(self, rows: int) -> int:
        """Return the number of rows that a decode step computes, with its padding, if it is given this many."""
        return (self._backend.capture and self._backend.capture.padded_rows(rows)) or rows

    def compute(self, runs: Sequence[Run], tokens: Sequence[int], images: Sequence[Image]) -> None:
        """Run one forward pass over the new nodes of `runs`, whose ids are `tokens`, and cache the results."""
        self._make_room(runs)
        step = self._step(len(runs)) if all(run.is_step for run in runs) and not images else None
        count = step.inputs.shape[1] if step else self._backend.runtime.padded_size(len(tokens))
        rows = self._activations.take_rows(len(tokens), count)
        self._activation_rows[new_nodes(runs)] = rows[: len(tokens)]
        padded = [*runs, *[self._padding] * (count - len(tokens))]
        inputs = self._backend.runtime.upload(pass_inputs(padded, [*tokens, *[0] * (count - len(tokens))], rows))
        if step:
            step.inputs.copy_(inputs)
            step.plan(padded)
            step.replay()
        else:
            self._forward(inputs, self._model.plan(padded, from_cache=True), images)

    def decode(self, runs: Sequence[Run], burst: Burst) -> None:
        """Queue a burst's decode steps without waiting for the device. Each reads one token and draws the next.

        Run i holds the nodes that are reserved for the burst's completion i. Once they are used up, its row is padding.
        """
        self._make_room(runs)
        step, count = self._step(len(runs)), len(runs)
        assert step is not None
        padded = [*runs, *[self._padding] * (step.inputs.shape[1] - count)]
        counts = np.array([run.new_count for run in padded])
        if not (steps := counts[:count].max()):
            return
        step.plan(padded)
        plan = np.zeros((*step.inputs.shape, steps), dtype=np.int64)  # each step's inputs. Zeros are padding
        unknown = np.zeros(counts.sum(), dtype=np.int64)
        plan[:, np.arange(steps) < counts[:, None]] = pass_inputs(padded, unknown, unknown)
        tokens, nodes = step.inputs[DecodeRow.TOKENS, :count], step.inputs[DecodeRow.NODES, :count]
        rows = torch.arange(count, device=nodes.device)
        is_idle = torch.zeros_like(step.inputs[DecodeRow.NODES], dtype=torch.bool)
        for drawn, inputs in enumerate(self._backend.runtime.upload(plan.transpose(2, 0, 1).copy()), 1):
            step.inputs.copy_(inputs)
            tokens.copy_(burst.latest)
            if self._states:  # a state must stay where its answer ends, for the next turn
                is_idle[:count] |= burst.drew_stop_token() | (nodes == SPARE_NODE)
                for mixer in step.plans:
                    mixer.pause(is_idle)
            step.replay()
            for mixer in step.plans:
                mixer.advance()
            if drawn < burst.length:
                burst.draw(self._logits(nodes), rows)

    def logits(self, nodes: Sequence[int]) -> Tensor:
        """Return the logits that follow each of some computed nodes, perhaps with rows of padding after them."""
        runtime = self._backend.runtime
        return self._logits(runtime.upload(np.resize(nodes, runtime.padded_size(len(nodes)))))

    def remember(self, tokens: Sequence[int], path: NDArray[np.int64]) -> None:
        """Record where a finished sequence's activations are kept, so that the update can reuse them."""
        self._activations.remember(tokens, self._activation_rows[path])

    def discard(self, nodes: Sequence[int]) -> None:
        """Free the stored activations of computed nodes that belong to no answer."""
        self._activations.give_back(self._activation_rows[list(nodes)])

    def _measure(self) -> None:
        """Run the model on padding, which shows the size of a cache row and which projections can be merged."""
        self._cache.reserve(SPARE_NODE + 1, SPARE_SLOT + 1)
        padding = [self._padding] * self._backend.runtime.padded_size(1)
        inputs = pass_inputs(padding, [0] * len(padding), self._activations.take_rows(0, len(padding)))
        self._forward(self._backend.runtime.upload(inputs), self._model.plan(padding, from_cache=True))
        self._vocabulary = self.logits([SPARE_NODE]).shape[1]

    def _logits(self, nodes: Tensor) -> Tensor:
        return self._model.policy.head.logits(self._backend, self._cache.features.index_select(0, nodes))

    def _make_room(self, runs: Sequence[Run]) -> None:
        if self._cache.reserve(self._tree.capacity, self._states.capacity if self._states else 0):
            self._steps.caches_moved()
        if len(self._activation_rows) < self._cache.by_node.capacity:
            self._activation_rows = np.resize(self._activation_rows, self._cache.by_node.capacity)
        self._steps.make_room(max(len(run.path) for run in runs))

    def _step(self, sequences: int) -> DecodeStep | None:
        if self._steps.outlive_caches:  # all sizes at once, so that no later step of the run is held up
            size = 0
            while size < self.most_sequences and (step := self._steps.get(size + 1, self._padding, self._forward)):
                size = step.inputs.shape[1]
        return self._steps.get(sequences, self._padding, self._forward)

    def _forward(self, inputs: Tensor, plans: Sequence[MixerPlan], images: Sequence[Image] = ()) -> None:
        cache = CacheWriter(self._cache, inputs[DecodeRow.NODES])
        positions = (
            inputs[DecodeRow.POSITIONS :]
            if len(inputs) == DecodeRow.POSITIONS + 1
            else inputs[DecodeRow.POSITIONS :, None]
        )
        with (
            self._merged.in_use() as merging,
            self._activations.recording(inputs[DecodeRow.ACTIVATION_ROWS]) as recording,
        ):
            cache.write(
                self._model.features(inputs[DecodeRow.TOKENS], positions, plans, images, cache, [*merging, *recording])
            )
