"""Which nodes of the sampler's tree have the recurrent layers' states kept, and in which slot.

A state can be thousands of times the size of a node's keys and values, so only leaves and forks have one. A path that
goes on from any other node computes the nodes again from the nearest state above.
"""

from collections import Counter
from dataclasses import replace

from grouptune.tree.prefix_tree import SPARE_SLOT, Run

PROMPT_STATES = 3  # the most that are held for the prompts to come: a system message, the last fork, and the end


class StateSlots:
    """A node has a slot while somebody holds it. The slot of a node that awaits a pass is filled by that pass."""

    def __init__(self) -> None:
        self.capacity = SPARE_SLOT + 1
        self._slots: dict[int, int] = {}  # by node
        self._holders = Counter[int]()
        self._free: list[int] = []
        self._on_last_prompt: list[int] = []
        # Of the coming pass: its nodes, the slots that it starts from, and those that are free once it has run.
        self._awaited: set[int] = set()
        self._read: set[int] = set()
        self._dropped: list[int] = []

    def admit(self, run: Run) -> Run:
        """Hold the end of a prompt. Returns the run that gives its state, which may start higher up than this one."""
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
        for node in self._on_last_prompt:
            self.release(node)
        self._on_last_prompt = kept
        return resumed

    def step(self, run: Run) -> Run:
        """Pass a hold on from the node above the run's last one to that. Returns the run that gives its state."""
        above, leaf = run.path[-2:].tolist()
        resumed = self._resumed(run)
        slot = self._take_over(above) if resumed.new_count else None
        self._hold(leaf, slot)
        if slot is None or slot != resumed.source:
            self.release(above)
        return resumed

    def start_burst(self, run: Run) -> Run:
        """The run with a slot of its own for all its new nodes. `end_burst` must follow."""
        above = int(run.path[run.start - 1])
        source = self._slots[above]
        if not run.new_count:
            return replace(run, source=source)
        return replace(run, source=source, slots={int(run.path[run.start]): self._take_over(above)})

    def end_burst(self, run: Run, leaf: int) -> None:
        """Pass the hold on to the node that the answer has reached."""
        above = int(run.path[run.start - 1])
        for slot in run.slots.values():
            self._hold(leaf, slot)
            if slot != run.source:
                self.release(above)

    def release(self, node: int) -> None:
        self._holders[node] -= 1
        if not self._holders[node]:
            del self._holders[node]
            self._dropped.append(self._slots.pop(node))

    def passed(self) -> None:
        """The pass has run."""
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
        """A slot for what follows this node. If nobody else needs its state, that is its own, and the hold ends."""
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
