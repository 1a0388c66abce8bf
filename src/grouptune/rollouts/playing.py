"""Keep the groups of episodes that have been started and not yet taken, and play them in one schedule."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from grouptune.core.episodes import Answer
from grouptune.engine.sampling.protocol import Feed
from grouptune.rollouts.players import Play
from grouptune.rollouts.schedule import Schedule, Script
from grouptune.rollouts.tasks import GroupSpec


class _Started:
    """Holds the episodes of a group that has been started, and counts those that have yet to end."""

    def __init__(self, plays: Sequence[Play]) -> None:
        self.plays, self.unfinished = plays, len(plays)

    @cached_property
    def answers(self) -> list[Answer]:
        return [play.answer() for play in self.plays]


class Playing:
    """Owns one worker's groups from their start until their answers are taken, which may be several steps later.

    `start` groups, `run` until those that are needed have finished, and `take` them. The others stay open, and their
    tools keep running, until the next `run` or until `close`.
    """

    def __init__(self, most_open: int) -> None:
        self._most_open, self._schedule = most_open, Schedule(most_open)
        self._groups: dict[GroupSpec, _Started] = {}
        self._is_enough: Callable[[], bool] = lambda: False

    def start(self, group: GroupSpec) -> None:
        """Queue a group's episodes, unless it has been started already."""
        if group not in self._groups:
            started = self._groups[group] = _Started(group.task.player.plays(group.episodes))
            self._schedule.add((self._script(play, started) for play in started.plays), not group.task.has_turns)

    def run(self, generate: Callable[[Feed], None], until: Callable[[], bool]) -> float:
        """Have `generate` write the episodes' turns until `until` is true, which is asked whenever a group finishes.

        Returns the seconds for which the sampler had nothing to do but wait for environments, tools or agents.
        """
        self._is_enough = until
        self._schedule.begin_call()
        if until():
            self._schedule.end_call()
        generate(self._schedule)
        return self._schedule.idle_seconds

    def has_finished(self, group: GroupSpec) -> bool:
        """Return whether a group has been started, and all its episodes have ended."""
        return group in self._groups and not self._groups[group].unfinished

    def finishing(self, groups: Iterable[GroupSpec] | None = None) -> Callable[[], bool]:
        """Return a function that tells whether these groups, or else all that have been started, have finished."""
        left = list(self._groups if groups is None else groups)

        def have_finished() -> bool:
            while left and self.has_finished(left[-1]):  # it is asked once for each group, so it must not rescan them
                left.pop()
            return not left

        return have_finished

    def is_lost(self, group: GroupSpec) -> bool:
        """Return whether every episode of a group has ended in a failure of its environment."""
        return self.has_finished(group) and all(answer.has_failed for answer in self._groups[group].answers)

    def take(self, group: GroupSpec) -> list[Answer]:
        """Return a finished group's answers, and forget the group."""
        return self._groups.pop(group).answers

    def close(self) -> None:
        """End all episodes that are open, and forget all groups."""
        schedule, self._schedule, self._groups = self._schedule, Schedule(self._most_open), {}
        schedule.close()

    def _script(self, play: Play, group: _Started) -> Script:
        yield from play.script()
        group.unfinished -= 1
        if not group.unfinished and self._is_enough():
            self._schedule.end_call()
