"""Decode steps that are captured once for a batch size, and replayed with other inputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from grouptune.models.mixers.protocol import MixerDecodePlan, MixerPlan
from grouptune.models.tree_model import TreeModel
from grouptune.tree.prefix_tree import Run, new_nodes, new_positions

FIRST_LONGEST_PATH = 2048  # tokens for which a captured step has room, until a longer path comes

# Rows of a pass's inputs, which are [4 or more, tokens]. From POSITIONS on there is one for each axis of a position.
TOKENS, NODES, ACTIVATION_ROWS, POSITIONS = range(4)

Forward = Callable[[Tensor, Sequence[MixerPlan]], None]


def pass_inputs(runs: Sequence[Run], tokens: Sequence[int], activation_rows: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.vstack([tokens, new_nodes(runs), activation_rows, new_positions(runs).reshape(-1, len(tokens))])


@dataclass(frozen=True)
class DecodeStep:
    inputs: Tensor
    plans: list[MixerDecodePlan]
    replay: Callable[[], None]

    def plan(self, runs: Sequence[Run]) -> None:
        for plan in self.plans:
            plan.update(runs)


class DecodeSteps:
    def __init__(self, model: TreeModel) -> None:
        self._model, self._backend = model, model.policy.backend
        self._steps: dict[tuple[int, bool], DecodeStep] = {}  # by rows, and by whether activations are kept
        self._longest_path = FIRST_LONGEST_PATH
        self._too_many = math.inf  # the fewest rows that could not be captured. Experts take another way with more

    def forget(self) -> None:
        self._steps = {}

    def caches_moved(self) -> None:
        if not self._backend.captures_outlive_caches:
            self.forget()

    def make_room(self, longest_path: int) -> None:
        if longest_path > self._longest_path:
            self._longest_path = 2 * longest_path
            self.caches_moved()

    def get(self, sequences: int, padding: Run, forward: Forward) -> DecodeStep | None:
        """A step of `forward` with room for this many, or None if the backend or the model has none."""
        if not (rows := self._backend.captured_rows(sequences)) or rows >= self._too_many:
            return None
        if (key := (rows, self._model.activations.is_recording)) not in self._steps:
            if step := self._capture([padding] * rows, forward):
                self._steps[key] = step
            else:
                self._too_many = rows
        return self._steps.get(key)

    def _capture(self, padding: Sequence[Run], forward: Forward) -> DecodeStep | None:
        """On padding alone, because a capture runs the step several times, and a recurrent state would move on."""
        plans = [mixer.plan_decoding(len(padding), self._longest_path) for mixer in self._model.mixers]
        for plan in plans:
            plan.update(padding)
        unkept = self._model.activations.take_rows(0, len(padding))
        inputs = self._backend.upload(pass_inputs(padding, [0] * len(padding), unkept))
        step = partial(forward, inputs, plans)
        step()  # what is allocated, compiled or found out at first use must not be in the capture
        replay = self._backend.capture(step)
        return DecodeStep(inputs, plans, replay) if replay else None
