"""Start the groups of later steps early, so that a step can take finished groups in place of its slow ones.

A draw is the rows that one call of `Method.collect` samples, and each of its rows has a place. Groups only ever trade
places within one task, one worker and one epoch. So a step keeps its size and its share of each task, an epoch keeps
its rows, and workers need not talk while they sample.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from grouptune.core.tasks import TaskRow, by_task
from grouptune.engine.parallel.workers import Workers
from grouptune.rollouts.playing import Playing
from grouptune.rollouts.tasks import GroupSpec


class Place(NamedTuple):
    """Identifies a row in the order of a run, by the number of its draw and its position in that draw."""

    draw: int  # from 1
    position: int


# For each place that holds another group than its own, the place from which that group came.
Trades = dict[Place, Place]


@dataclass(frozen=True)
class Draws:
    """Describes the rows of all of a run's draws."""

    rows: Callable[[int], Sequence[TaskRow]]  # by the draw's number
    count: int
    per_epoch: int
    steps_each: int  # optimizer steps

    def first_step(self, draw: int) -> int:
        return (draw - 1) * self.steps_each + 1

    def end_of_epoch(self, draw: int) -> int:
        """Return the last draw of the epoch that a draw belongs to."""
        return math.ceil(draw / self.per_epoch) * self.per_epoch


def draws_in_flight(max_staleness: int, steps_each: int) -> float:
    """Return how many draws' worth of groups are played at once.

    The bound would allow almost twice as many ahead. But then every group would be due, none could make way for a
    faster one, and all would be as stale as they may be.
    """
    return 1 + (max_staleness // steps_each + 1) / 2 if max_staleness else 1


class Lookahead:
    """Decides which groups each draw trains on, when episodes may go on for `max_staleness` steps.

    It keeps `trades` up to date, which is all that a checkpoint needs. A resumed run plays the groups that were open
    again, from their start.
    """

    def __init__(
        self,
        draws: Draws,
        max_staleness: int,
        groups_of: Callable[[Sequence[TaskRow], int], list[GroupSpec]],  # from a draw's rows and its first step
        playing: Playing,
        workers: Workers,
        trades: Trades,
    ) -> None:
        self._draws, self._groups_of, self._playing, self._workers = draws, groups_of, playing, workers
        self._patience = max_staleness // draws.steps_each  # in draws
        self._ahead = math.ceil(len(draws.rows(1)) * (draws_in_flight(max_staleness, draws.steps_each) - 1))
        self._drawn: dict[int, tuple[list[GroupSpec], list[int]]] = {}  # each draw's own groups, and their workers
        self._due: dict[Place, int] = {}  # by a started group's own place, the last draw that may train on it
        self._trades = trades

    def choose(self, step: int, play_until: Callable[[Callable[[], bool]], None]) -> tuple[list[GroupSpec], list[int]]:
        """Play until a step's draw can be filled with finished groups. Return those, and the worker that has each."""
        draw = (step - 1) // self._draws.steps_each + 1

        def own_trades() -> dict[Place, Place]:
            lanes = self._start(draw)
            play_until(lambda: all(self._arranged(places, draw) for places in lanes))
            return {place: origin for places in lanes for place, origin in self._arranged(places, draw).items()}

        for share in self._workers.run_on_all(own_trades):
            self._trades |= share
        # Those of this draw stay, in case the run is stopped before its update.
        for place in [place for place, origin in self._trades.items() if place == origin or place.draw < draw]:
            del self._trades[place]
        origins, owners = [self._origin(place) for place in self._places(draw)], self._draw(draw)[1]
        groups = [self._group(origin) for origin in origins]
        self._due = {origin: due for origin, due in self._due.items() if origin not in origins}
        postponed = {origin.draw for origin in self._trades.values()}
        self._drawn = {number: own for number, own in self._drawn.items() if number > draw or number in postponed}
        return groups, owners

    def _start(self, draw: int) -> list[list[Place]]:
        """Start this worker's groups of a draw, and some of later ones. Return their places, in order for each task."""
        later = range(draw + 1, min(draw + self._patience, self._draws.count) + 1)
        ahead = [place for number in later for place in self._places(number)][: self._ahead]
        started = []
        for place in (*self._places(draw), *ahead):
            group = self._group(origin := self._origin(place))
            is_own = self._draw(place.draw)[1][place.position] == self._workers.rank
            if not is_own or (place.draw > draw and not group.task.has_turns):  # a single turn waits for nothing
                continue
            if place.draw == draw and self._playing.is_lost(group):  # to an outage that may be over by now
                self._playing.take(group)
            self._playing.start(group)
            self._due.setdefault(origin, min(draw + self._patience, self._draws.end_of_epoch(place.draw)))
            started.append((group.task.name, place))
        return list(by_task(started).values())

    def _arranged(self, places: Sequence[Place], draw: int) -> dict[Place, Place]:
        """Move the oldest finished groups of some places to those of `draw`, and return what each place then holds.

        The result is empty if too few have finished, or if another group would then be trained on too late.
        """
        origins, count = [self._origin(place) for place in places], sum(place.draw == draw for place in places)
        ready = [
            origin
            for place, origin in zip(places, origins, strict=True)
            if self._playing.has_finished(group := self._group(origin))
            # Failing is quick, so lost groups would fill a step and look like an outage.
            and (place.draw == draw or not self._playing.is_lost(group))
        ]
        order = dict.fromkeys([*ready[:count], *origins])
        arranged = dict(zip(places, order, strict=True))
        is_in_time = all(place.draw <= self._due[origin] for place, origin in arranged.items())
        return arranged if len(ready) >= count and is_in_time else {}

    def _origin(self, place: Place) -> Place:
        return self._trades.get(place, place)

    def _places(self, draw: int) -> list[Place]:
        return [Place(draw, position) for position in range(len(self._draw(draw)[0]))]

    def _group(self, origin: Place) -> GroupSpec:
        return self._draw(origin.draw)[0][origin.position]

    def _draw(self, number: int) -> tuple[list[GroupSpec], list[int]]:
        if number not in self._drawn:
            groups = self._groups_of(self._draws.rows(number), self._draws.first_step(number))
            self._drawn[number] = groups, self._workers.assign_ranks([group.cost for group in groups])
        return self._drawn[number]
