"""The decode loop on the prefix tree.

Prompts and answers are paths in one tree, and a node is computed when a path first reaches it. So a
common prefix is prefilled once, and answers that begin alike are decoded once. A conversation's path is held
between its turns, so the next turn computes only the observation.
"""

import time
from collections import deque
from collections.abc import Sequence

import numpy as np

from grouptune.episodes import Image
from grouptune.model.policy import Policy
from grouptune.model.tape import Tape
from grouptune.model.tree import ROOT, PrefixTree, Run, count_nodes
from grouptune.sampling.draft import Draft, Feed, StopRules, advance
from grouptune.sampling.draw import Distribution
from grouptune.sampling.store import NodeStore

PREFILL_TOKENS = 2048  # a pass takes no more prompts once it has this many new tokens
FIRST_PATIENCE = 0.05  # seconds to wait for the other environments of a batch, before a pass has been timed
PATIENCE = 0.1  # and afterwards, as a share of a pass


class _Path:
    """A draft's nodes in the tree."""

    def __init__(self, draft: Draft, policy: Policy) -> None:
        self.draft, request = draft, draft.request
        self._nodes = np.empty(len(request.prompt) + request.max_tokens, dtype=np.int64)
        self._positions = policy.positions(request.prompt, request.images, len(self._nodes))
        self._length = 0

    @property
    def leaf(self) -> int:
        return int(self._nodes[self._length - 1]) if self._length else ROOT

    def extend(self, tree: PrefixTree, tokens: Sequence[int]) -> Run:
        nodes, new = tree.extend(self.leaf, tokens)
        self._nodes[self._length : self._length + len(nodes)] = nodes
        self._length += len(nodes)
        return Run(self._nodes[: self._length], self._length - new, self._positions)

    def finish(self, store: NodeStore) -> list[int]:
        """Returns the nodes, which are still held."""
        store.finish((*self.draft.request.prompt, *self.draft.answer[:-1]), self._nodes[: self._length])
        nodes: list[int] = self._nodes[: self._length].tolist()
        return nodes


class SharedDecoder:
    def __init__(
        self, policy: Policy, drafts: Sequence[Draft], batch_size: int, tape: Tape | None, feed: Feed | None = None
    ) -> None:
        self._policy, self._batch_size, self._feed = policy, batch_size, feed
        self._between_turns: dict[Draft, list[int]] = {}
        # In sorted order, a prompt shares most with the one just before it.
        self._waiting = deque(sorted(drafts, key=lambda draft: draft.request.prompt))
        self._live: list[_Path] = []
        self._tree = PrefixTree()
        self._store = NodeStore(policy, _capacity(drafts, batch_size), tape)
        self._last_prompt: list[int] = []  # held, so that it outlives its answers until the next is in
        self._runs: list[Run] = []  # nodes that await a forward pass
        self._tokens: list[int] = []
        self._images: list[Image] = []

    def run(self, how: Distribution, rules: StopRules) -> None:
        patience = FIRST_PATIENCE
        while True:
            new, spent = self._feed.take(patience) if self._feed else ([], [])
            self._waiting += sorted(new, key=lambda draft: draft.request.prompt)
            if not self._live and not self._waiting:
                return
            start = time.perf_counter()
            self._admit()
            for draft in spent:  # only now, when the turns that continue them hold their nodes
                self._tree.release(self._between_turns.pop(draft))
            if new:  # neighbours are decoded together, and should have much in common
                self._live.sort(key=lambda path: path.draft.request.prompt)
            rows: dict[int, int] = {}
            row_of_path = [rows.setdefault(path.leaf, len(rows)) for path in self._live]
            advance([path.draft for path in self._live], self._store.logits(list(rows)), row_of_path, how, rules)
            patience = min(FIRST_PATIENCE, PATIENCE * (time.perf_counter() - start))

            for path in self._live:
                if path.draft.stop and self._feed:
                    self._between_turns[path.draft] = path.finish(self._store)
                    self._feed.give(path.draft)
                elif path.draft.stop:
                    self._tree.release(path.finish(self._store))
            self._live = [path for path in self._live if not path.draft.stop]
            for path in self._live:
                self._extend(path, path.draft.answer[-1:])

    def _admit(self) -> None:
        """Fill the free places, and compute all new nodes: a prompt rides along with the decode step."""
        while self._waiting and len(self._live) < self._batch_size:
            path = _Path(self._waiting.popleft(), self._policy)
            prompt = path.draft.request.prompt
            self._extend(path, prompt)
            self._images += path.draft.request.images
            self._live.append(path)
            held, _ = self._tree.extend(ROOT, prompt)
            self._tree.release(self._last_prompt)
            self._last_prompt = held
            if len(self._tokens) >= PREFILL_TOKENS:
                self._compute()
        self._compute()

    def _extend(self, path: _Path, tokens: Sequence[int]) -> None:
        run = path.extend(self._tree, tokens)
        if new := len(run.path) - run.start:
            self._runs.append(run)
            self._tokens += tokens[-new:]

    def _compute(self) -> None:
        if self._runs:
            self._store.compute(self._runs, self._tokens, self._images)
        self._runs, self._tokens, self._images = [], [], []


def _capacity(drafts: Sequence[Draft], batch_size: int) -> int:
    """The most nodes that can be held at once: by the live answers, and by the last prompt."""
    prompts = {draft.request.prompt for draft in drafts}
    longest_prompts = sorted(map(len, prompts))[-batch_size - 1 :]
    longest_answers = sorted(draft.request.max_tokens for draft in drafts)[-batch_size:]
    return min(count_nodes(prompts), sum(longest_prompts)) + sum(longest_answers)
