"""What the model computed for each node of the prefix tree, in tensors that are allocated ahead."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grouptune.episodes import Image
from grouptune.model.native.attention import Paths
from grouptune.model.plan import Plan
from grouptune.model.policy import Policy
from grouptune.model.tape import Tape
from grouptune.model.tree import Run
from grouptune.sampling.repeats import Repeats


class NodeStore:
    """Row n of every tensor belongs to node n: each layer's keys and values, and the head's features.

    Keeping the features lets an answer that reaches a known node draw from it with no forward pass.
    """

    def __init__(self, policy: Policy, capacity: int, tape: Tape | None) -> None:
        self._policy = policy
        self._capacity = capacity
        self._tape = tape
        self._tape_rows = np.empty(capacity, dtype=np.int64)  # nodes are reused, and rows of the tape are not
        self._tensors: list[Tensor] = []  # in the order in which a forward pass makes them
        self._written = 0  # how many of them this pass has reached
        self._nodes = torch.empty(0)  # the nodes of this pass
        self._repeats = Repeats(tape, spare_node=capacity)

    def compute(self, runs: Sequence[Run], tokens: Sequence[int], images: Sequence[Image]) -> None:
        """One forward pass over the new nodes of `runs`, whose tokens are `tokens`."""
        device = self._policy.device
        plan = self._policy.plan(runs)
        nodes = np.concatenate([run.path[run.start :] for run in runs])
        if (needed := int(nodes.max()) + 1) > self._capacity:
            self._grow(needed)
        if self._tape:
            self._tape_rows[nodes] = self._tape.begin_pass(len(nodes))
        inputs = torch.tensor(tokens, device=device), torch.from_numpy(nodes).to(device)
        if isinstance(plan, Paths) and self._tensors and not images:
            self._repeats.run(self._forward, *inputs, plan)
        else:
            self._forward(*inputs, plan, images)

    def _forward(self, tokens: Tensor, nodes: Tensor, plan: Plan | Paths, images: Sequence[Image] = ()) -> None:
        self._nodes, self._written = nodes, 0
        self._write(self._policy.tree_features(tokens[None], plan, images, self))

    def finish(self, tokens: Sequence[int], path: NDArray[np.int64]) -> None:
        """Call this before a finished answer's nodes are released."""
        if self._tape:
            self._tape.remember(tokens, self._tape_rows[path])

    def logits(self, nodes: Sequence[int]) -> Tensor:
        return self._policy.head.logits(self._tensors[-1][torch.tensor(nodes, device=self._policy.device)])

    def read(self, path: NDArray[np.int64]) -> list[Tensor]:
        """Each layer's keys and values, and last the features."""
        nodes = torch.from_numpy(path).to(self._policy.device)
        return [tensor[nodes] for tensor in self._tensors]

    def exchange(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return self._write(keys), self._write(values)

    def _grow(self, needed: int) -> None:
        """Only for conversations, whose lengths are not known ahead."""
        self._capacity = needed * 3 // 2
        self._repeats = Repeats(self._tape, spare_node=self._capacity)
        self._tape_rows = np.resize(self._tape_rows, self._capacity)
        for index, old in enumerate(self._tensors):
            self._tensors[index] = old.new_empty((self._capacity + 1, *old.shape[1:]))
            self._tensors[index][: len(old)] = old

    def _write(self, new: Tensor) -> Tensor:
        if self._written == len(self._tensors):  # the first pass reveals the shapes
            self._tensors.append(new.new_empty((self._capacity + 1, *new.shape[1:])))
        self._written += 1
        return self._tensors[self._written - 1].index_copy_(0, self._nodes, new)
