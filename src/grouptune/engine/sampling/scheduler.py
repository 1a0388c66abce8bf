"""The decode loop: admits, forks, pauses and ends sequences on a prefix tree.

Prompts and answers are paths in one tree, and a node is computed when a path first reaches it. So a
common prefix is prefilled once, and answers that begin alike are decoded once. A conversation's path is held
between its turns, so the next turn computes only the observation.
"""

import time
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from grouptune.core.episodes import Image
from grouptune.engine.sampling.completions import Burst, Completion, Drawer
from grouptune.engine.sampling.protocol import LONGEST_PATIENCE, Feed
from grouptune.engine.sampling.runner import ModelRunner
from grouptune.models.policy import Policy
from grouptune.tree.prefix_tree import ROOT, PrefixTree, Run

PREFILL_TOKENS = 1024  # a pass takes no more prompts once it has this many new tokens
PATIENCE = 0.1  # the share of a pass to wait for the other environments of a batch
# Tokens that are drawn before the host reads any. In a burst nothing is admitted, and a finished answer's row is idle.
SHORTEST_BURST, LONGEST_BURST = 8, 32


class _Sequence:
    """A completion's path in the tree."""

    def __init__(self, completion: Completion, policy: Policy) -> None:
        self.completion, request = completion, completion.request
        self._nodes = np.empty(len(request.prompt) + request.max_tokens, dtype=np.int64)
        self._positions = policy.positions(request.prompt, request.images, len(self._nodes))
        self._length = 0

    @property
    def path(self) -> NDArray[np.int64]:
        return self._nodes[: self._length]

    @property
    def leaf(self) -> int:
        return int(self._nodes[self._length - 1]) if self._length else ROOT

    def extend(self, tree: PrefixTree, tokens: Sequence[int]) -> Run:
        nodes, new = tree.extend(self.leaf, tokens)
        self._append(nodes)
        return Run(self.path, self._length - new, self._positions)

    def reserve(self, tree: PrefixTree, count: int) -> Run:
        """A run through the next nodes, whose tokens are yet to be drawn. An answer's last token needs no node."""
        reserved = tree.reserve(self.leaf, min(count, self.completion.room - 1))
        return Run(np.append(self.path, np.array(reserved, dtype=np.int64)), self._length, self._positions)

    def settle(self, tree: PrefixTree, run: Run) -> None:
        """Take in the nodes of a reserved run that the answer has reached."""
        tokens = self.completion.answer[self._length - len(self.completion.request.prompt) : -1]
        self._append(tree.settle(self.leaf, tokens, run.path[run.start :].tolist()))

    def _append(self, nodes: Sequence[int]) -> None:
        self._nodes[self._length : self._length + len(nodes)] = nodes
        self._length += len(nodes)


class Scheduler:
    """The queues of one call of the sampler. It decides what is computed, and the runner computes it."""

    def __init__(self, policy: Policy, runner: ModelRunner, tree: PrefixTree) -> None:
        self._policy, self._runner, self._tree, self._states = policy, runner, tree, runner.states
        self._waiting = deque[Completion]()
        self._running: list[_Sequence] = []
        self._paused: dict[Completion, list[int]] = {}  # finished, but held in case a next turn continues them
        self._last_prompt: list[int] = []  # held, so that it outlives its answers until the next is in
        self._runs: list[Run] = []  # nodes that await a forward pass
        self._tokens: list[int] = []
        self._images: list[Image] = []

    def run(self, feed: Feed, drawer: Drawer) -> None:
        patience = LONGEST_PATIENCE
        while True:
            new, ended = feed.take(patience)
            # In sorted order, a prompt shares most with the one just before it.
            self._waiting += sorted(new, key=lambda completion: completion.request.prompt)
            if not self._running and not self._waiting:
                return
            start = time.perf_counter()
            self._admit()
            for completion in ended:  # only now, when the turns that continue them hold their nodes
                self._release(self._paused.pop(completion))
            if new:  # neighbours are decoded together, and should have much in common
                self._running.sort(key=lambda sequence: sequence.completion.request.prompt)
            self._draw(drawer)
            patience = min(LONGEST_PATIENCE, PATIENCE * (time.perf_counter() - start))
            self._pause_finished(feed)
            for sequence in self._running:
                run = sequence.extend(self._tree, token := sequence.completion.answer[-1:])
                self._queue(self._states.step(run) if self._states else run, token)

    def _admit(self) -> None:
        """Fill the free places, and compute all new nodes: a prompt rides along with the decode step."""
        while self._waiting and len(self._running) < self._runner.most_sequences:
            sequence = _Sequence(self._waiting.popleft(), self._policy)
            request = sequence.completion.request
            run = sequence.extend(self._tree, request.prompt)
            if self._queue(self._states.admit(run) if self._states else run, request.prompt):
                self._images += request.images
            self._running.append(sequence)
            held, _ = self._tree.extend(ROOT, request.prompt)
            self._tree.release(self._last_prompt)
            self._last_prompt = held
            if len(self._tokens) >= PREFILL_TOKENS or len(self._running) == self._runner.most_sequences:
                self._compute()
        self._compute()

    def _draw(self, drawer: Drawer) -> None:
        """The next tokens of each running sequence. For the first, those that are still the same share their logits."""
        leaves: dict[int, int] = {}
        rows = [leaves.setdefault(sequence.leaf, len(leaves)) for sequence in self._running]
        completions, length = [sequence.completion for sequence in self._running], self._burst_length(drawer)
        burst = Burst(drawer, completions, length, self._runner.logits(list(leaves)), rows)
        if length == 1:
            burst.finish()
            return
        runs = [sequence.reserve(self._tree, length - 1) for sequence in self._running]
        runs = [self._states.start_burst(run) for run in runs] if self._states else runs
        self._runner.decode(runs, burst)
        burst.finish()
        for sequence, run in zip(self._running, runs, strict=True):
            sequence.settle(self._tree, run)
            if self._states:
                self._states.end_burst(run, sequence.leaf)

    def _burst_length(self, drawer: Drawer) -> int:
        """Answers that have gone on for long are likely to go on, so their bursts are longer."""
        completions = [sequence.completion for sequence in self._running]
        written, room = max(len(each.answer) for each in completions), max(each.room for each in completions)
        # Only the host finds a stop string, and by then a state would have gone past it.
        if room == 1 or (self._states and drawer.rules.strings) or not self._runner.can_burst(len(completions)):
            return 1
        length = min(LONGEST_BURST, max(SHORTEST_BURST, written // 2))
        return room if room < length + SHORTEST_BURST else length

    def _pause_finished(self, feed: Feed) -> None:
        for sequence in self._running:
            if (completion := sequence.completion).stop:
                self._runner.finish((*completion.request.prompt, *completion.answer[:-1]), sequence.path)
                self._paused[completion] = sequence.path.tolist()
                feed.give(completion)
        self._running = [sequence for sequence in self._running if not sequence.completion.stop]

    def _release(self, path: Sequence[int]) -> None:
        if self._states:
            self._states.release(path[-1])
        self._tree.release(path)

    def _queue(self, run: Run, tokens: Sequence[int]) -> bool:
        """Add a run that ends in these tokens to the coming pass. Returns whether any of them must be computed."""
        if run.new_count:
            self._runs.append(run)
            self._tokens += tokens[-run.new_count :]
        return run.new_count > 0

    def _compute(self) -> None:
        if self._runs:
            self._runner.compute(self._runs, self._tokens, self._images)
        if self._states:
            self._states.passed()
        self._runs, self._tokens, self._images = [], [], []
