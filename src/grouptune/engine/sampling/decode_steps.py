"""Captures the model's decode step once for each batch size, so that it can be replayed with other inputs."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from grouptune.backends.protocol import Capture
from grouptune.models.mixers.protocol import MixerDecodePlan, MixerPlan
from grouptune.models.patches.install import Stage, patched, replacing
from grouptune.models.tree_model import TreeModel
from grouptune.tree.prefix_tree import Run, new_nodes, new_positions

FIRST_LONGEST_PATH = 2048  # tokens for which a captured step has room, until a longer path comes
COPIES_SHARE = 0.35  # of the free memory, which copies of weights that keep moving may take

# Rows of a pass's inputs, which are [4 or more, tokens]. From POSITIONS on there is one for each axis of a position.
TOKENS, NODES, ACTIVATION_ROWS, POSITIONS = range(4)

Forward = Callable[[Tensor, Sequence[MixerPlan]], None]


def pass_inputs(
    runs: Sequence[Run], tokens: Sequence[int] | NDArray[np.int64], activation_rows: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Return the integers that a forward pass reads as one matrix, with a column for each new node."""
    return np.vstack([tokens, new_nodes(runs), activation_rows, new_positions(runs).reshape(-1, len(tokens))])


@dataclass(frozen=True)
class DecodeStep:
    """Holds one captured decode step: write its `inputs`, `plan` its runs, and `replay` it."""

    inputs: Tensor
    plans: list[MixerDecodePlan]
    replay: Callable[[], None]

    def plan(self, runs: Sequence[Run]) -> None:
        for plan in self.plans:
            plan.update(runs)


class DecodeSteps:
    """Owns the captured decode steps of all batch sizes, and discards them when memory that they read has moved."""

    def __init__(self, model: TreeModel) -> None:
        self._model, self._backend = model, model.policy.backend
        self.outlive_caches = bool(self._backend.capture and self._backend.capture.outlives_caches)
        self._steps: dict[tuple[int, bool], DecodeStep] = {}  # by rows, and by whether activations are kept
        self._longest_path = FIRST_LONGEST_PATH
        self._too_many = math.inf  # the fewest rows that could not be captured. Experts take another way with more
        self._copies: dict[tuple[nn.Module, str], Tensor] = {}  # of parameters, which the steps read in their place
        self._layout: dict[tuple[nn.Module, str], object] = {}  # of the tensors that the steps were captured with

    def release_memory(self) -> None:
        """Discard the captured steps and their copies of weights."""
        self._steps, self._copies, self._layout = {}, {}, {}

    def follow_weights(self, unread: Collection[nn.Module]) -> None:
        """Make the captured steps read the model's present weights, apart from those of the `unread` modules.

        A step holds the weights' addresses, and a sharded model's are new for every call. So once they have moved, the
        steps are captured on copies that stay in place, if there is room for those.
        """
        modules = {*self._model.trunk.modules(), self._model.policy.model.get_input_embeddings()}.difference(unread)
        weights = {
            (module, name): tensor
            for module in modules
            for name, tensor in (module._parameters | module._buffers).items()
            if tensor is not None
        }
        if self._layout and self._layout != self._layout_of(weights):
            was_captured, self._steps, self._copies = bool(self._steps), {}, {}
            plain = {key: tensor for key, tensor in weights.items() if type(tensor) is nn.Parameter}
            room = COPIES_SHARE * self._backend.runtime.free_memory()
            if was_captured and sum(tensor.nbytes for tensor in plain.values()) <= room:
                self._copies = {key: torch.empty_like(tensor) for key, tensor in plain.items()}
        self._layout = self._layout_of(weights)
        for key, copy in self._copies.items():
            copy.copy_(weights[key])

    def caches_moved(self) -> None:
        """Discard the captured steps if they hold the addresses of the KV cache, which has just been reallocated."""
        if not self.outlive_caches:
            self._steps = {}

    def make_room(self, longest_path: int) -> None:
        """Make sure that the captured steps can attend to a path of this many tokens."""
        if longest_path > self._longest_path:
            self._longest_path = 2 * longest_path
            self.caches_moved()

    def get(self, sequences: int, padding: Run, forward: Forward) -> DecodeStep | None:
        """Return a captured step with room for this many sequences, or None if `forward` cannot be captured."""
        if (
            not (capture := self._backend.capture)
            or not (rows := capture.padded_rows(sequences))
            or rows >= self._too_many
        ):
            return None
        if (key := (rows, self._model.activations.is_recording)) not in self._steps:
            if step := self._capture(capture, [padding] * rows, forward):
                self._steps[key] = step
            else:
                self._too_many = rows
        return self._steps.get(key)

    def _layout_of(self, weights: Mapping[tuple[nn.Module, str], Tensor]) -> dict[tuple[nn.Module, str], object]:
        return {key: (each.shape, each.dtype, self._copies.get(key, each).data_ptr()) for key, each in weights.items()}

    def _capture(self, capture: Capture, padding: Sequence[Run], forward: Forward) -> DecodeStep | None:
        """Capture a step on padding alone, since capturing runs it several times and would move a real state on."""
        plans = [mixer.plan_decoding(len(padding), self._longest_path) for mixer in self._model.mixers]
        for plan in plans:
            plan.update(padding)
        unkept = self._model.activations.take_rows(0, len(padding))
        inputs = self._backend.runtime.upload(pass_inputs(padding, [0] * len(padding), unkept))
        step = partial(forward, inputs, plans)
        with patched(replacing(Stage.MERGING, *key, copy) for key, copy in self._copies.items()):
            step()  # what is allocated, compiled or found out at first use must not be in the capture
            replay = capture.record(step)
        return DecodeStep(inputs, plans, replay) if replay else None
