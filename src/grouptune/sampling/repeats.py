"""Decode steps of the same size repeat a recording, on the CPU kernels."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from grouptune.model.native.attention import Paths
from grouptune.model.native.linear import FEW_TOKENS
from grouptune.model.native.recording import Recording
from grouptune.model.tape import Tape

UNIT = 16  # tokens; the kernels take as long for fewer
PATIENCE = 2  # passes of one size before the next is recorded, which costs as much as one more

Forward = Callable[[Tensor, Tensor, Paths], None]  # from the tokens, their nodes and their plan


class Repeats:
    def __init__(self, tape: Tape | None, spare_node: int) -> None:
        """Padding is written to `spare_node`, and nothing reads it."""
        self._tape, self._spare_node = tape, spare_node
        self._size = self._streak = 0
        self._recording = Recording()
        self._inputs = torch.empty((2, 0))  # the tokens and nodes that the recording reads
        self._plan: Paths | None = None

    def run(self, forward: Forward, tokens: Tensor, nodes: Tensor, plan: Paths) -> None:
        size = -(-len(tokens) // UNIT) * UNIT
        self._size, self._streak = size, self._streak + 1 if size == self._size else 0
        is_known = size == self._inputs.shape[1]
        if not self._recording.is_repeatable or size > FEW_TOKENS or (self._streak < PATIENCE and not is_known):
            forward(tokens, nodes, plan)
            return
        if self._plan is None or not is_known:
            self._inputs, self._plan = torch.zeros((2, size), dtype=torch.int64), plan.padded(size)
        self._inputs[1] = self._spare_node
        self._inputs[0, : len(tokens)], self._inputs[1, : len(tokens)] = tokens, nodes
        self._plan.follow(plan)
        if self._tape:
            self._tape.padding = size - len(tokens)
        if is_known:
            self._recording.repeat()
            return
        self._recording = Recording()
        with self._tape.noting(self._recording.steps) if self._tape else nullcontext(), self._recording.watching():
            forward(self._inputs[0], self._inputs[1], self._plan)
