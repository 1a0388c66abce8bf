"""Runs the model on the new nodes of the sampler's tree. Decode steps are captured where the backend can."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grouptune.episodes import Image
from grouptune.models.mixers.protocol import MixerDecodePlan, MixerPlan
from grouptune.models.tree_model import TreeModel
from grouptune.sampling.kv_cache import CacheWriter, KvCache
from grouptune.tree.prefix_tree import PrefixTree, Run, new_nodes, new_positions

FIRST_LONGEST_PATH = 2048  # tokens for which a captured step has room, until a longer path comes
KEPT_SHARE = 0.05  # of the device's memory. A larger KV cache is freed after sampling, because the update needs room


@dataclass(frozen=True)
class _Inputs:
    """What a forward pass reads about its tokens, beside the plans."""

    indices: Tensor  # [3, tokens]: the id of each, its node, and its row in the activation cache
    positions: Tensor


@dataclass(frozen=True)
class _CapturedStep:
    inputs: _Inputs
    plans: list[MixerDecodePlan]
    replay: Callable[[], None]


class ModelRunner:
    """Owns the KV cache and the captured steps, which last from one call of the sampler to the next."""

    def __init__(self, model: TreeModel) -> None:
        self._model, self._backend, self._activations = model, model.policy.backend, model.activations
        self._cache = KvCache(self._backend)
        self._activation_rows = np.empty(0, dtype=np.int64)  # by node. Nodes are used again, and those rows are not
        self._steps: dict[tuple[int, bool], _CapturedStep] = {}  # by rows, and by whether activations are kept
        self._can_capture, self._longest_path = True, FIRST_LONGEST_PATH
        self._weight_addresses: list[int] = []
        self._tree, self._spare_node = PrefixTree(), 0

    @contextmanager
    def new_tree(self) -> Iterator[PrefixTree]:
        """Around one call of the sampler. Yields the empty tree whose nodes are the rows of the KV cache."""
        model = self._model.policy.model
        addresses = [tensor.data_ptr() for tensor in chain(model.parameters(), model.buffers())]
        if addresses != self._weight_addresses:  # sharding moves them, and so may a user's callback
            self._weight_addresses, self._steps = addresses, {}
        self._tree = PrefixTree(self._backend.page_size)
        self._spare_node = self._tree.new_page()  # padding is written there
        try:
            yield self._tree
        except BaseException:
            self.release_memory()  # a pass or a move may be half done
            raise
        if self._cache.nbytes > KEPT_SHARE * self._backend.total_memory():
            self._steps = {}
            self._cache.free()

    def release_memory(self) -> None:
        self._steps, self._cache = {}, KvCache(self._backend)
        self._activations.release_memory()

    def compute(self, runs: Sequence[Run], tokens: Sequence[int], images: Sequence[Image]) -> None:
        """One forward pass over the new nodes of `runs`, whose ids are `tokens`."""
        self._make_room(max(len(run.path) for run in runs))
        is_decoding = len(runs) == len(tokens) and not images and self._can_capture
        padded = self._backend.captured_rows(len(runs)) if is_decoding else None
        rows = self._activations.take_rows(len(tokens), padded or len(tokens))
        self._activation_rows[new_nodes(runs)] = rows[: len(tokens)]
        if not padded or not self._replay(runs, tokens, rows):
            inputs = self._inputs(runs, tokens, rows[: len(tokens)])
            self._forward(inputs, self._model.plan(runs, from_cache=True), images)

    def logits(self, nodes: Sequence[int]) -> Tensor:
        """[nodes, vocabulary]"""
        features = self._cache.features[torch.tensor(nodes, device=self._backend.device)]
        return self._model.policy.head.logits(self._backend, features)

    def finish(self, tokens: Sequence[int], path: NDArray[np.int64]) -> None:
        """Note a finished sequence for the update. Call this before its nodes are released."""
        self._activations.remember(tokens, self._activation_rows[path])

    def _make_room(self, longest_path: int) -> None:
        if self._tree.capacity > self._cache.capacity:
            self._steps = {}
            self._cache.grow(self._tree.capacity)
            self._activation_rows = np.resize(self._activation_rows, self._cache.capacity)
        if longest_path > self._longest_path:
            self._steps, self._longest_path = {}, 2 * longest_path

    def _replay(self, runs: Sequence[Run], tokens: Sequence[int], rows: NDArray[np.int64]) -> bool:
        """Do a decode step, padded to the length of `rows`, in its captured form. False if the model has none."""
        padding = len(rows) - len(runs)
        runs = [*runs, *[replace(runs[0], path=np.array([self._spare_node]), start=0)] * padding]
        inputs = self._inputs(runs, [*tokens, *[tokens[0]] * padding], rows)
        key = len(rows), self._activations.is_recording
        if step := self._steps.get(key):
            step.inputs.indices.copy_(inputs.indices)
            step.inputs.positions.copy_(inputs.positions)
            for plan in step.plans:
                plan.update(runs)
            step.replay()
        elif step := self._capture(runs, inputs):
            self._steps[key] = step
        self._can_capture = step is not None
        return self._can_capture

    def _capture(self, runs: Sequence[Run], inputs: _Inputs) -> _CapturedStep | None:
        """Do the step, and capture it. A step may be done again, because it only overwrites its own nodes."""
        plans = [
            mixer.plan_decoding(len(runs), self._longest_path, self._cache.capacity) for mixer in self._model.mixers
        ]
        for plan in plans:
            plan.update(runs)
        forward = partial(self._forward, inputs, plans)
        forward()  # caches are allocated and kernels compiled at first use, which must not be in the capture
        replay = self._backend.capture(forward)
        return _CapturedStep(inputs, plans, replay) if replay else None

    def _inputs(self, runs: Sequence[Run], tokens: Sequence[int], activation_rows: NDArray[np.int64]) -> _Inputs:
        arrays = np.stack([tokens, new_nodes(runs), activation_rows]), new_positions(runs)
        return _Inputs(*(torch.from_numpy(array).to(self._backend.device) for array in arrays))

    def _forward(self, inputs: _Inputs, plans: Sequence[MixerPlan], images: Sequence[Image] = ()) -> None:
        tokens, nodes, activation_rows = inputs.indices
        cache = CacheWriter(self._cache, nodes)
        with self._activations.recording(activation_rows) as patches:
            cache.write(self._model.features(tokens, inputs.positions, plans, images, cache, patches))
