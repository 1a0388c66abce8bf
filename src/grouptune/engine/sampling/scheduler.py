"""Decides which answers are decoded, and keeps their tokens in one prefix tree.

A node is computed when a path first reaches it. So a common prefix is prefilled once, and a conversation's next turn
computes only the tokens that are new.
"""

import time
from collections import deque
from collections.abc import Container, Sequence
from functools import partial
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from grouptune.backends.budget import Budget
from grouptune.core.episodes import Image, Stop
from grouptune.engine.sampling.bursts import Burst, Drawer
from grouptune.engine.sampling.completions import Completion
from grouptune.engine.sampling.drafts import Drafter
from grouptune.engine.sampling.protocol import LONGEST_PATIENCE, Feed
from grouptune.engine.sampling.runner import ModelRunner
from grouptune.engine.sampling.state_slots import PROMPT_STATES, StateSlots
from grouptune.models.policy import Policy
from grouptune.tree.prefix_tree import ROOT, PrefixTree, Run

PATIENCE = 0.1  # the share of a step's time for which to wait for the other environments of a batch
PREFILL_TOKENS = 1024  # a pass takes no more prompts once it has this many new tokens
HEADROOM = 64  # tokens by which all running answers must be able to grow, after an admission or a pause
# A burst is several tokens that are drawn before the host reads any. Two are under way at a time, so the row of an
# answer that ends in the first is idle until the second ends.
SHORTEST_BURST, LONGEST_BURST = 4, 16


class _Sequence:
    """Tracks a running completion's path: its nodes in the tree, then those reserved for tokens not yet read."""

    def __init__(self, completion: Completion, policy: Policy) -> None:
        self.completion, request = completion, completion.request
        self._nodes = np.empty(len(request.prompt) + request.max_tokens, dtype=np.int64)
        self._positions = policy.positions(request.prompt, request.images, len(self._nodes))
        self._settled = self._length = 0  # the path's length without, and with, its reserved nodes
        self.has_state = True  # whether a recurrent model's state at the path's end is held

    @property
    def path(self) -> NDArray[np.int64]:
        return self._nodes[: self._length]

    @property
    def tip(self) -> int:
        """The path's last node, from which the next token is drawn."""
        return int(self._nodes[self._length - 1])

    def append(self, nodes: Sequence[int] | NDArray[np.int64], new: int) -> Run:
        """Lengthen the path by nodes of the tree, and return the run that computes the `new` last ones."""
        self._settled += len(nodes)
        return self._grow(nodes, new)

    def reserve(self, tree: PrefixTree, count: int) -> Run:
        """Reserve nodes at the path's end for tokens yet to be drawn, and return the run that computes them."""
        count = min(count, len(self._nodes) - 1 - self._length)  # an answer's last token needs no node
        return self._grow(tree.reserve(self.tip, count), count)

    def settle(self, tree: PrefixTree) -> None:
        """Move the drawn tokens from reserved nodes into the tree. If the answer has ended, free the unused nodes."""
        completion, start = self.completion, self._settled
        tokens = completion.answer[start - len(completion.request.prompt) : -1 if completion.stop else None]
        self._settled += len(tokens)
        reserved = self._nodes[start : self._length if completion.stop else self._settled].tolist()
        self._nodes[start : self._settled] = tree.extend(int(self._nodes[start - 1]), tokens, reserved)[0]
        if completion.stop:
            self._length = self._settled

    def steps_beyond(self, nodes: Sequence[int]) -> list[Run]:
        """Return a run of one step for each node of a draft that follows the path. The path itself stays as it is."""
        self._nodes[self._length : self._length + len(nodes)] = nodes
        depths = range(self._length, self._length + len(nodes))
        return [Run(self._nodes[: depth + 1], depth, self._positions) for depth in depths]

    def _grow(self, nodes: Sequence[int] | NDArray[np.int64], new: int) -> Run:
        self._nodes[self._length : self._length + len(nodes)] = nodes
        self._length += len(nodes)
        return Run(self.path, self._length - new, self._positions)


class Scheduler:
    """Owns the queues and the prefix tree of one call of the sampler.

    A completion waits until there is room, runs until it ends, and then keeps its nodes until it is released. When the
    cache is full, a running completion is paused: it keeps its tokens, gives up its nodes, and waits again.
    """

    _tree: PrefixTree
    _states: StateSlots | None

    def __init__(self, policy: Policy, runner: ModelRunner, drawer: Drawer, batch_size: int) -> None:
        self._policy, self._runner, self._drawer, self._batch_size = policy, runner, drawer, batch_size
        self._waiting = deque[Completion]()
        self._released: list[Completion] = []
        self._ended = deque[Completion]()  # finished, and not yet given back to the feed
        self._drafter = Drafter()
        self._has_turns = False  # whether new completions have come in place of finished ones, as in conversations
        self._clear()

    def serve(self, feed: Feed) -> None:
        """Decode the feed's completions and give each back when it has ended, until the feed has no more."""
        self._add(*feed.take(LONGEST_PATIENCE))
        while self._running or self._waiting:
            start, rows = time.perf_counter(), Budget(2, "{:,} answers at a time")  # 2 allows one more try
            rows.fit(self._policy.backend, lambda _: self._advance(), partial(self._start_over, rows))
            patience = min(LONGEST_PATIENCE, PATIENCE * (time.perf_counter() - start))
            while self._ended:
                feed.give(self._ended.popleft())
            self._add(*feed.take(patience))

    def _add(self, new: Sequence[Completion], released: Sequence[Completion]) -> None:
        """Queue new completions, and note the finished ones whose nodes no later completion will need."""
        self._released += released
        self._has_turns |= bool(new and released)
        # A conversation's next turn goes to the front of the queue, while its history is still in the cache.
        histories = {each.tokens[:-1] for each in released} if new and self._waiting else set()
        lengths = set(map(len, histories))
        for completion in sorted(new, key=lambda each: each.request.prompt):  # so that neighbours share most
            is_next_turn = any(completion.request.prompt[:length] in histories for length in lengths)
            (self._waiting.appendleft if is_next_turn else self._waiting.append)(completion)

    def _clear(self) -> None:
        self._has_started = False
        self._running: list[_Sequence] = []
        self._held: dict[Completion, _Sequence] = {}  # those that have ended, and that a next turn may continue
        self._last_prompt: tuple[tuple[int, ...], NDArray[np.int64]] | None = None  # held until the next is admitted
        self._in_flight: tuple[Burst, dict[_Sequence, Run]] | None = None  # queued on the device, and not yet read
        self._drafts: list[list[int]] = []  # the nodes of each draft, which is held until the next tokens are drawn
        self._runs: list[Run] = []  # with the next two, the input of the coming forward pass
        self._tokens: list[int] = []
        self._images: list[Image] = []

    def _start_over(self, rows: Budget) -> None:
        """Recover from running out of memory: pause all completions, free the caches, and halve the batch size."""
        if self._in_flight:
            self._in_flight[0].read()
        running = [sequence.completion for sequence in self._running]
        self._ended += [each for each in running if each.stop and each not in self._ended]
        self._waiting.extendleft(each for each in reversed(running) if not each.stop)
        rows.size = max(2, len(running) or self._batch_size)
        self._batch_size = rows.size // 2
        self._clear()
        self._runner.use_less_memory()

    def _advance(self) -> None:
        """Admit waiting completions, and decode the running ones a little further."""
        if not self._has_started:
            self._tree, self._states = self._runner.start(self._batch_size)
            self._has_started = True
        self._admit()
        while self._released:  # only now, when the turns that continue them hold their nodes
            if sequence := self._held.pop(self._released.pop(), None):
                self._release(sequence)
        self._make_room()
        if self._running and self._can_burst():
            self._decode_burst()
        elif self._in_flight:
            self._collect()
        elif self._running:
            self._decode_token()

    def _admit(self) -> None:
        """Start waiting completions while there is room, and compute all new nodes, those of the last step included."""
        before = len(self._running)
        for cancelled in [completion for completion in self._waiting if completion.is_cancelled]:
            cancelled.stop = Stop.ERROR
            self._waiting.remove(cancelled)
            self._ended.append(cancelled)
        while self._waiting and len(self._running) < self._runner.most_sequences:
            tokens = self._waiting[0].tokens
            if not self._fits(HEADROOM, tokens):
                if self._running:
                    break
                if self._free_idle_path():  # with nothing left to free, it runs alone beyond the limit
                    continue
            self._running.append(sequence := _Sequence(self._waiting[0], self._policy))
            self._waiting.popleft()
            self._prefill(sequence, tokens)
            if len(self._tokens) >= PREFILL_TOKENS:
                self._compute()
        if len(self._running) > before:  # neighbours are decoded together, and should have much in common
            self._running.sort(key=lambda sequence: sequence.completion.request.prompt)
        self._draft()
        self._compute()

    def _draft(self) -> None:
        """Add guessed tokens to the coming pass, if that is a decode step with room for them."""
        if self._states or not self._runner.takes_drafts(self._runs):  # a recurrent state cannot be taken back
            return
        sequences = {sequence.tip: sequence for sequence in self._running}.values()
        running, chosen = ([each.completion for each in own] for own in (self._running, sequences))
        drafts = self._drafter.propose(running, chosen, len(self._runs), self._runner.padded_rows)
        for sequence, tokens in zip(sequences, drafts, strict=True):
            if tokens:
                self._tree.hold(sequence.tip)
                nodes, new = self._tree.extend(sequence.tip, tokens)
                self._drafts.append(nodes)
                self._runs += sequence.steps_beyond(nodes)[len(nodes) - new :]
                self._tokens += tokens[len(nodes) - new :]

    def _prefill(self, sequence: _Sequence, tokens: tuple[int, ...]) -> None:
        """Give a new sequence its path in the tree, and queue the nodes on it that are not yet computed."""
        earlier = self._last_prompt
        if earlier and earlier[0] == tokens:  # as within a group. This saves a walk down the tree
            run = sequence.append(earlier[1], 0)
            self._tree.hold(sequence.tip)
        else:
            run = sequence.append(*self._tree.extend(ROOT, tokens))
            self._tree.hold(sequence.tip)
            self._tree.release(int(earlier[1][-1]) if earlier else ROOT)
            self._last_prompt = tokens, run.path
        run = self._states.admit(run) if self._states else run
        if not sequence.completion.answer:
            sequence.completion.cached_tokens = run.start
        if self._queue(run, tokens):
            self._images += sequence.completion.request.images

    def _fits(self, growth: int, prompt: Sequence[int] = ()) -> bool:
        """Tell whether the cache has room for each sequence to grow by `growth` tokens, and for any new `prompt`."""
        tree, sequences = self._tree, len(self._running) + bool(prompt)
        if self._states and self._states.demand + (PROMPT_STATES + 1) * bool(prompt) > self._runner.most_states:
            return False
        free = self._runner.most_nodes - tree.rows_in_use - sequences * tree.rows_for(growth)
        return tree.rows_for(len(prompt)) <= free or tree.rows_for(len(prompt) - len(tree.match(ROOT, prompt))) <= free

    def _make_room(self) -> None:
        """If the cache cannot take the next burst, free idle paths and then pause the shortest answers."""
        if self._fits(LONGEST_BURST):
            return
        while not self._fits(HEADROOM):
            if self._free_idle_path():
                continue
            if len(self._running) <= 1:  # the last one may exceed the limit, since it cannot wait for anything
                return
            if self._in_flight:
                self._collect()
                continue
            paused = min(reversed(self._running), key=lambda sequence: len(sequence.completion.answer))
            self._running.remove(paused)
            self._waiting.appendleft(paused.completion)
            self._release(paused)

    def _free_idle_path(self) -> bool:
        """Free the cached path of one finished turn or of the last prompt, and tell whether there was any."""
        if self._held:
            self._release(self._held.popitem()[1])  # the latest, whose next turn is furthest away
        elif self._last_prompt:
            if self._states:
                self._states.release_prompt()
                self._states.free_released()
            self._tree.release(int(self._last_prompt[1][-1]))
            self._last_prompt = None
        else:
            return False
        return True

    def _can_burst(self) -> bool:
        # Only the host finds a stop string. By then a recurrent state has gone past it, and a next turn cannot use it.
        if self._states and self._has_turns:
            strings = self._drawer.rules.strings
            if any(strings or sequence.completion.request.stop for sequence in self._running):
                return False
        return self._runner.can_burst(len(self._running))

    def _decode_token(self) -> None:
        """Draw tokens for each running sequence until one leaves the drafts, and queue that token's node."""
        drafted = dict.fromkeys(chain(*self._drafts))
        rows = {node: row for row, node in enumerate(dict.fromkeys(each.tip for each in self._running) | drafted)}
        logits, drawing = self._runner.logits(list(rows)), self._running
        while drawing:
            needed, places = np.unique([rows[sequence.tip] for sequence in drawing], return_inverse=True)
            own, completions = logits[needed] if drafted else logits, [sequence.completion for sequence in drawing]
            Burst(self._drawer, completions, 1, own, places.tolist()).read()
            drawing = [sequence for sequence in drawing if drafted and self._follow_draft(sequence, drafted)]
        while self._drafts:  # before the next nodes are made, which then take the wrong guesses' places
            self._tree.release(self._drafts.pop()[-1])
        self._runner.discard([node for node in drafted if node not in self._tree])
        self._retire()
        for sequence in self._running:
            token = sequence.completion.answer[-1:]
            run = sequence.append(*self._tree.extend(sequence.tip, token))
            self._queue(self._states.step(run) if self._states else run, token)

    def _follow_draft(self, sequence: _Sequence, drafted: Container[int]) -> bool:
        """Move a sequence on to the drafted node of its latest token, and tell whether there was one."""
        token = sequence.completion.answer[-1:]
        if sequence.completion.stop or not any(node in drafted for node in self._tree.match(sequence.tip, token)):
            return False
        sequence.append(*self._tree.extend(sequence.tip, token))
        return True

    def _decode_burst(self) -> None:
        """Queue the next few decode steps, and only then read the tokens of the last ones, to keep the device busy."""
        earlier, earlier_runs = self._in_flight or (None, {})
        unread = earlier.length if earlier else 0
        rooms = {each: each.completion.room - unread * (each in earlier_runs) for each in self._running}
        launched = None
        if sequences := [sequence for sequence, room in rooms.items() if room > 0]:
            # Answers that have gone on for long are likely to go on, so their bursts are longer.
            written = max(len(sequence.completion.answer) for sequence in sequences)
            length = min(max(SHORTEST_BURST, written // 8), LONGEST_BURST, max(rooms.values()))
            burst = self._start_burst(sequences, length, earlier)
            runs = [sequence.reserve(self._tree, length) for sequence in sequences]
            runs = [self._states.start_burst(run) for run in runs] if self._states else runs
            self._runner.decode(runs, burst)
            launched = burst, dict(zip(sequences, runs, strict=True))
        self._collect()
        self._in_flight = launched if launched and any(not each.completion.stop for each in sequences) else None

    def _start_burst(self, sequences: Sequence[_Sequence], length: int, earlier: Burst | None) -> Burst:
        tips: dict[int, int] = {}  # sequences that are still the same share their logits
        rows = [tips.setdefault(sequence.tip, len(tips)) for sequence in sequences]
        completions = [sequence.completion for sequence in sequences]
        return Burst(self._drawer, completions, length, self._runner.logits(list(tips)), rows, earlier)

    def _collect(self) -> None:
        """Read any tokens that the device is drawing, and put them into the tree, where equal answers merge."""
        if not self._in_flight:
            return
        (burst, runs), self._in_flight = self._in_flight, None
        runs = {sequence: run for sequence, run in runs.items() if not sequence.completion.stop}
        burst.read()
        for sequence, run in runs.items():
            tip = sequence.tip
            sequence.settle(self._tree)
            if self._states:
                sequence.has_state = sequence.completion.stop not in (Stop.STRING, Stop.ERROR)
                self._states.end_burst(run, tip, sequence.tip if sequence.has_state else None)
        if self._states:
            self._states.free_released()
        self._retire()

    def _retire(self) -> None:
        """Take the completions that have ended out of the batch."""
        for sequence in self._running:
            if (completion := sequence.completion).stop:
                self._runner.remember(completion.tokens[:-1], sequence.path)
                self._held[completion] = sequence
                self._ended.append(completion)
        self._running = [sequence for sequence in self._running if not sequence.completion.stop]

    def _release(self, sequence: _Sequence) -> None:
        if self._states and sequence.has_state:
            self._states.release(sequence.tip)
            self._states.free_released()
        self._tree.release(sequence.tip)

    def _queue(self, run: Run, tokens: Sequence[int]) -> bool:
        """Add a run that ends in these tokens to the coming pass, and tell whether any of them must be computed."""
        if run.new_count:
            self._runs.append(run)
            self._tokens += tokens[-run.new_count :]
        return run.new_count > 0

    def _compute(self) -> None:
        if self._runs:
            self._runner.compute(self._runs, self._tokens, self._images)
        if self._states:
            self._states.free_released()
        self._runs, self._tokens, self._images = [], [], []
