"""Captures the model's decode step once for each batch size, so that it can be replayed with other inputs."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from grouptune.backends.protocol import Capture
from grouptune.models.mixers.protocol import MixerDecodePlan, MixerPlan
from grouptune.models.tree_model import TreeModel
from grouptune.tree.prefix_tree import Run, new_nodes, new_positions

FIRST_LONGEST_PATH = 2048  # tokens for which a captured step has room, until a longer path comes

Forward = Callable[[Tensor, Sequence[MixerPlan]], None]


class DecodeRow(IntEnum):
    """Names the rows of the integer matrix that a sampling pass takes. From POSITIONS on, each is a position axis."""

    TOKENS, NODES, ACTIVATION_ROWS, POSITIONS = range(4)


def pass_inputs(
    runs: Sequence[Run], tokens: Sequence[int] | NDArray[np.int64], activation_rows: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Stack a sampling pass's tokens, nodes, activation rows and positions, with a column for each new node."""
    return np.vstack([tokens, new_nodes(runs), activation_rows, new_positions(runs).reshape(-1, len(tokens))])


@dataclass(frozen=True)
class DecodeStep:
    """Holds one decode step of a fixed size. To run it, fill `inputs`, call `plan` with the runs, and call `replay`."""

    inputs: Tensor
    plans: list[MixerDecodePlan]
    replay: Callable[[], None]

    def plan(self, runs: Sequence[Run]) -> None:
        """Point the step's attention and recurrent layers at the first new node of each run."""
        for plan in self.plans:
            plan.update(runs)


class DecodeSteps:
    """Owns the captured decode steps of all batch sizes, and discards them when memory that they read has moved."""

    def __init__(self, model: TreeModel) -> None:
        self._model, self._backend = model, model.policy.backend
        self.outlive_caches = bool(self._backend.capture and self._backend.capture.outlives_caches)
        self._steps: dict[tuple[int, bool], DecodeStep] = {}  # by rows, and by whether activations are kept
        self._longest_path = FIRST_LONGEST_PATH
        self.too_many = math.inf  # the fewest rows whose capture failed, as it may for experts
        self._uses = Counter[int]()  # by rows
        self._has_captured = False
        self._weights: list[object] = []  # where the steps read each weight

    def discard(self) -> None:
        """Discard the captured steps, so that each is captured again when it is next needed."""
        self._steps = {}

    def follow_weights(self) -> None:
        """Discard the captured steps if the model's weights are no longer where those steps read them.

        A sharded model's weights keep their storages, at new addresses for every call. Some captures allow for that.
        """
        embeddings = self._model.policy.model.get_input_embeddings()
        tensors = [*self._model.trunk.parameters(), *self._model.trunk.buffers(), *embeddings.parameters()]
        place = Tensor.storage_offset if self.outlive_caches else Tensor.data_ptr
        weights: list[object] = [(StorageWeakRef(each.untyped_storage()), place(each), each.shape) for each in tensors]
        if weights != self._weights:
            self._steps, self._weights = {}, weights

    def caches_moved(self) -> None:
        """Discard the captured steps if they hold the addresses of the KV cache, which has just been reallocated."""
        if not self.outlive_caches:
            self.discard()

    def make_room(self, longest_path: int) -> None:
        """Make sure that the captured steps can attend to a path of this many tokens."""
        if longest_path > self._longest_path:
            self._longest_path = 2 * longest_path
            self.caches_moved()

    def get(self, sequences: int, padding: Run, forward: Forward) -> DecodeStep | None:
        """Return a step with room for this many sequences, or None if `forward` cannot be captured.

        Once one capture has shown that it can, a size runs uncaptured, with the same results, until it proves common.
        """
        capture = self._backend.capture
        if not capture or not (rows := capture.padded_rows(sequences)) or rows >= self.too_many:
            return None
        self._uses[rows] += 1
        if (key := (rows, self._model.activations.is_recording)) not in self._steps:
            step = self._uncaptured(capture, [padding] * rows, forward)
            if self._has_captured and self._uses[rows] <= capture.break_even:
                return step
            step.replay()  # what is allocated, compiled or found out at first use must not be in the capture
            if replay := capture.record(step.replay):
                self._steps[key], self._has_captured = replace(step, replay=replay), True
            else:
                self.too_many = rows
        return self._steps.get(key)

    def _uncaptured(self, capture: Capture, padding: Sequence[Run], forward: Forward) -> DecodeStep:
        """Return a step whose inputs are all padding, since capturing runs it several times and would spoil states."""
        plans = [mixer.plan_decoding(len(padding), self._longest_path) for mixer in self._model.mixers]
        for plan in plans:
            plan.update(padding)
        unkept = self._model.activations.take_rows(0, len(padding))
        inputs = self._backend.runtime.upload(pass_inputs(padding, [0] * len(padding), unkept))
        return DecodeStep(inputs, plans, partial(forward, inputs, plans))
