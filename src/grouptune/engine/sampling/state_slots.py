"""Decides which nodes of the sampler's tree keep the recurrent layers' states, and in which slots of the cache.

A state can be thousands of times the size of a node's keys and values, so only leaves and forks keep one. A path that
goes on from any other node computes its nodes again from the nearest state above.
"""

from collections import Counter
from dataclasses import replace

from grouptune.tree.prefix_tree import SPARE_SLOT, Run

PROMPT_STATES = 3  # the most that are held for the prompts to come: a system message, the last fork, and the end


class StateSlots:
    """Assigns slots in the cache to the tree nodes whose recurrent states are needed, and counts the holds on each."""

    def __init__(self) -> None:
        self.capacity = SPARE_SLOT + 1
        self._slots: dict[int, int] = {}  # by node
        self._holders = Counter[int]()
        self._free: list[int] = []
        self._on_last_prompt: list[int] = []
        # The nodes of the coming pass, the slots that it starts from, and those that are free once it has run.
        self._awaited: set[int] = set()
        self._read: set[int] = set()
        self._dropped: list[int] = []

    @property
    def demand(self) -> int:
        """The most slots that can be in use after the next token, at which sequences that share a state may fork."""
        return self.capacity - len(self._free) + sum(count for count in self._holders.values() if count > 1)

    def admit(self, run: Run) -> Run:
        """Keep the recurrent state at a new prompt's end, and return its run, begun at the nearest kept state."""
        resumed, leaf = self._resumed(run), int(run.path[-1])
        self._hold(leaf)
        if resumed.source is not None:
            self._read.add(resumed.source)
        path = run.path.tolist()
        forks = [node for node in self._on_last_prompt if node in path] + path[run.start - 1 : run.start]
        forks = list(dict.fromkeys([*forks, leaf]))
        kept = forks[:1] + forks[1:][1 - PROMPT_STATES :]
        for node in kept:
            self._hold(node)
        self.release_prompt()
        self._on_last_prompt = kept
        return resumed

    def step(self, run: Run) -> Run:
        """Move a sequence's hold on a state to its newest node, and return the run that computes that node's state."""
        above, leaf = run.path[-2:].tolist()
        resumed = self._resumed(run)
        slot = self._take_over(above) if resumed.new_count else None
        self._hold(leaf, slot)
        if slot is None or slot != resumed.source:
            self.release(above)
        return resumed

    def start_burst(self, run: Run) -> Run:
        """Give a sequence one state slot for a whole burst of decode steps, and return its run with that slot."""
        above = int(run.path[run.start - 1])
        source = self._slots[above]
        if not run.new_count:
            return replace(run, source=source)
        self._hold(int(run.path[-1]), slot := self._take_over(above))
        return replace(run, source=source, slots={int(run.path[run.start]): slot})

    def end_burst(self, run: Run, reserved_tip: int, tip: int | None) -> None:
        """After a burst, move a sequence's state from its last reserved node to its real last node, or release it."""
        if tip is None:
            self.release(reserved_tip)
        elif tip != reserved_tip:  # it stopped early, or met another path
            del self._holders[reserved_tip]
            self._hold(tip, self._slots.pop(reserved_tip))
        if any(slot != run.source for slot in run.slots.values()):  # it forked, and the old state was kept till now
            self.release(int(run.path[run.start - 1]))

    def release(self, node: int) -> None:
        """End one hold on a node's state. After the last, `free_released` frees its slot."""
        self._holders[node] -= 1
        if not self._holders[node]:
            del self._holders[node]
            self._dropped.append(self._slots.pop(node))

    def release_prompt(self) -> None:
        """End the holds on the states along the latest prompt."""
        while self._on_last_prompt:
            self.release(self._on_last_prompt.pop())

    def free_released(self) -> None:
        """Make the released slots available again. Call this only when no planned forward pass has yet to read them."""
        self._free += self._dropped
        self._awaited, self._read, self._dropped = set(), set(), []

    def _resumed(self, run: Run) -> Run:
        start = run.start
        while start and (node := int(run.path[start - 1])) not in self._slots and node not in self._awaited:
            start -= 1
        source = self._slots[node] if start and node not in self._awaited else None
        self._awaited.update(run.path[start:].tolist())
        return replace(run, start=start, source=source, slots=self._slots)

    def _take_over(self, node: int) -> int:
        """Return a slot for the state that follows a node's: the node's own if nothing else needs it, or a new one."""
        if self._holders[node] == 1 and self._slots[node] not in self._read:
            del self._holders[node]
            return self._slots.pop(node)
        self._read.add(self._slots[node])
        return self._new_slot()

    def _hold(self, node: int, slot: int | None = None) -> None:
        if node not in self._slots:
            self._slots[node] = self._new_slot() if slot is None else slot
        elif slot is not None:  # another path has brought the same state
            self._dropped.append(slot)
        self._holders[node] += 1

    def _new_slot(self) -> int:
        if self._free:
            return self._free.pop()
        self.capacity += 1
        return self.capacity - 1
