"""Runs the model on the new nodes of the sampler's tree. Decode steps are captured where the backend can."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from grouptune.core.episodes import Image
from grouptune.engine.sampling.completions import Burst
from grouptune.engine.sampling.decode_steps import (
    ACTIVATION_ROWS,
    NODES,
    POSITIONS,
    TOKENS,
    DecodeStep,
    DecodeSteps,
    pass_inputs,
)
from grouptune.engine.sampling.kv_cache import CacheWriter, KvCache
from grouptune.engine.sampling.state_slots import StateSlots
from grouptune.models.mixers.protocol import MixerPlan
from grouptune.models.patches.merging import MergedProjections
from grouptune.models.tree_model import TreeModel
from grouptune.tree.prefix_tree import PrefixTree, Run, new_nodes, new_positions

STATES_SHARE = 0.25  # of the free memory, for a state for each sequence. Forks and growth may triple that
KEPT_SHARE = 0.05  # of the device's memory. A larger cache is freed after sampling even if that costs new captures


class ModelRunner:
    """Owns the KV cache and the captured steps, which last from one call of the sampler to the next."""

    def __init__(self, model: TreeModel) -> None:
        self._model, self._backend, self._activations = model, model.policy.backend, model.activations
        self._cache, self._steps = KvCache(self._backend), DecodeSteps(model)
        self._merged = MergedProjections(model.trunk, self._backend)
        self._activation_rows = np.empty(0, dtype=np.int64)  # by node. Nodes are used again, and those rows are not
        self._weight_addresses: list[int] = []
        self._tree, self._spare_node, self._batch_size = PrefixTree(), 0, 1
        self.states: StateSlots | None = None  # of the present tree, if the model has any
        self._most_sequences: int | None = None
        self._padding = Run(np.zeros(1, dtype=np.int64), 0)

    @contextmanager
    def new_tree(self, batch_size: int) -> Iterator[PrefixTree]:
        """Around one call of the sampler. Yields the empty tree whose nodes are the rows of the KV cache."""
        model, backend = self._model.policy.model, self._backend
        addresses = [tensor.data_ptr() for tensor in chain(model.parameters(), model.buffers())]
        if addresses != self._weight_addresses:  # sharding moves them, and so may a user's callback
            self._weight_addresses = addresses
            self._steps.forget()
        self._merged.refresh()
        self._tree, self._batch_size = PrefixTree(backend.page_size), batch_size
        self.states = StateSlots() if self._model.is_recurrent else None
        self._spare_node = self._tree.new_page()  # padding is written there
        self._padding = Run(np.array([self._spare_node]), 0, self._model.policy.positions([0], (), 1))
        try:
            yield self._tree
        except BaseException:
            self.release_memory()  # a pass or a move may be half done
            raise
        if backend.captures_outlive_caches or self._cache.nbytes > KEPT_SHARE * backend.total_memory():
            self._steps.caches_moved()
            self._cache.free()

    def release_memory(self) -> None:
        self._steps.forget()
        self._cache = KvCache(self._backend)
        self._merged.release_memory()
        self._activations.release_memory()

    @property
    def most_sequences(self) -> int:
        """The batch size, or fewer if their recurrent states would not fit. The first pass shows how large one is."""
        if self._most_sequences is None and (state_bytes := self._cache.by_slot.row_bytes):
            self._most_sequences = max(1, int(STATES_SHARE * self._backend.free_memory()) // state_bytes)
        return min(self._batch_size, self._most_sequences or (1 if self.states else self._batch_size))

    def can_burst(self, sequences: int) -> bool:
        return self._backend.decodes_in_bursts and self._step(sequences) is not None

    def compute(self, runs: Sequence[Run], tokens: Sequence[int], images: Sequence[Image]) -> None:
        """One forward pass over the new nodes of `runs`, whose ids are `tokens`."""
        self._make_room(runs)
        step = self._step(len(runs)) if all(run.is_step for run in runs) and not images else None
        count = step.inputs.shape[1] if step else self._backend.padded_size(len(tokens))
        rows = self._activations.take_rows(len(tokens), count)
        self._activation_rows[new_nodes(runs)] = rows[: len(tokens)]
        padded = [*runs, *[self._padding] * (count - len(tokens))]
        inputs = self._backend.upload(pass_inputs(padded, [*tokens, *[0] * (count - len(tokens))], rows))
        if step:
            step.inputs.copy_(inputs)
            step.plan(padded)
            step.replay()
        else:
            self._forward(inputs, self._model.plan(padded, from_cache=True), images)

    def decode(self, runs: Sequence[Run], burst: Burst) -> None:
        """Compute the new nodes of `runs` one after the other, each on the burst's latest token, and draw from each.

        Nothing waits for the device. The row of an answer that has ended goes on as padding.
        """
        self._make_room(runs)
        step, count = self._step(len(runs)), len(runs)
        assert step is not None
        padded = [*runs, *[self._padding] * (step.inputs.shape[1] - count)]
        step.plan(padded)
        plan = np.zeros((burst.length - 1, *step.inputs.shape), dtype=np.int64)  # the inputs of each step
        plan[:, NODES], axes = self._spare_node, len(step.inputs) - POSITIONS
        for row, run in enumerate(runs):
            plan[: run.new_count, NODES, row] = run.path[run.start :]
            plan[: run.new_count, POSITIONS:, row] = new_positions([run])[..., 0, :].T.reshape(-1, axes)
        nodes, rows = step.inputs[NODES, :count], self._backend.upload(np.arange(count))
        for inputs in self._backend.upload(plan):
            step.inputs.copy_(inputs)
            step.inputs[TOKENS, :count] = burst.tokens
            nodes.masked_fill_(burst.has_stopped, self._spare_node)
            if self.states:
                is_idle = step.inputs[NODES] == self._spare_node
                for mixer in step.plans:
                    mixer.pause(is_idle)
            step.replay()
            for mixer in step.plans:
                mixer.advance()
            burst.draw(self._logits(nodes), rows)

    def logits(self, nodes: Sequence[int]) -> Tensor:
        """[nodes or more, vocabulary]"""
        return self._logits(self._backend.upload(np.resize(nodes, self._backend.padded_size(len(nodes)))))

    def finish(self, tokens: Sequence[int], path: NDArray[np.int64]) -> None:
        """Note a finished sequence for the update. Call this before its nodes are released."""
        self._activations.remember(tokens, self._activation_rows[path])

    def _logits(self, nodes: Tensor) -> Tensor:
        return self._model.policy.head.logits(self._backend, self._cache.features.index_select(0, nodes))

    def _make_room(self, runs: Sequence[Run]) -> None:
        if self._cache.reserve(self._tree.capacity, self.states.capacity if self.states else 0):
            self._steps.caches_moved()
        if len(self._activation_rows) < self._cache.by_node.capacity:
            self._activation_rows = np.resize(self._activation_rows, self._cache.by_node.capacity)
        self._steps.make_room(max(len(run.path) for run in runs))

    def _step(self, sequences: int) -> DecodeStep | None:
        if self._backend.captures_outlive_caches:  # all sizes at once, so that no later step of the run is held up
            size = 0
            while size < self.most_sequences and (step := self._steps.get(size + 1, self._padding, self._forward)):
                size = step.inputs.shape[1]
        return self._steps.get(sequences, self._padding, self._forward)

    def _forward(self, inputs: Tensor, plans: Sequence[MixerPlan], images: Sequence[Image] = ()) -> None:
        cache = CacheWriter(self._cache, inputs[NODES])
        positions = inputs[POSITIONS:] if len(inputs) == POSITIONS + 1 else inputs[POSITIONS:, None]
        with self._merged.in_use() as merging, self._activations.recording(inputs[ACTIVATION_ROWS]) as recording:
            cache.write(self._model.features(inputs[TOKENS], positions, plans, images, cache, [*merging, *recording]))
