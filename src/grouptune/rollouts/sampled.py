"""Sample a group of answers for each row, for all tasks together and on all workers, and have the answers scored."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from grouptune.core.episodes import Answer
from grouptune.core.state import TrainerState
from grouptune.core.tasks import TaskRow, by_task, naming_task
from grouptune.data.layouts.examples import Examples
from grouptune.engine.engine import TokenEngine
from grouptune.engine.sampling.protocol import Sampler
from grouptune.engine.stopwatch import Stopwatch
from grouptune.rollouts.custom import rescored
from grouptune.rollouts.groups import Drawn, Rollout, joined
from grouptune.rollouts.lookahead import Draws, Lookahead, Trades
from grouptune.rollouts.playing import Playing
from grouptune.rollouts.tasks import HELD_OUT, GroupSpec, Task

IMAGE_ROWS_AT_ONCE = 16  # in evaluation: a row of a `datasets` image column holds its decoded picture


class Rollouts:
    """Turns rows of a run's tasks into scored groups of answers. `run` answers training rows, `evaluate` held-out ones.

    The tasks have the same sampling settings, apart from those that end an answer.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks, self._first = {task.name: task for task in tasks}, tasks[0]
        self.sampling, self.workers, self.importer = self._first.sampling, self._first.workers, self._first.importer
        rules = self._first.stop_rules
        shared = [text for text in rules.strings if all(text in task.stop_rules.strings for task in tasks)]
        self._stop_rules = replace(rules, strings=shared)  # a task's requests carry its others
        self._playing = Playing(self.sampling.batch_size)
        self._lookahead: Lookahead | None = None

    @contextmanager
    def looking_ahead(self, draws: Draws, trades: Trades) -> Iterator[None]:
        """Let `run_step` start the rows of later draws in this block. Episodes that are open at its end are closed."""
        most = self.sampling.max_staleness
        self._lookahead = Lookahead(draws, most, self._training_groups, self._playing, self.workers, trades)
        try:
            yield
        finally:
            self._lookahead = None
            self._playing.close()

    def run_step(
        self, engine: TokenEngine, rows: Sequence[TaskRow], state: TrainerState, watch: Stopwatch, temperature: float
    ) -> Drawn:
        """Sample and score the next step's `rows`. When looking ahead, finished groups may replace their slow ones."""
        step = state.global_step + 1
        if not self._lookahead:
            return self.run(engine, rows, state, watch, step, temperature)
        with self._sampling(engine) as sampler:
            with watch.stage("sample"):
                groups, owners = self._lookahead.choose(step, partial(self._play_until, sampler, watch, temperature))
            rollouts = self._on_all_workers(sampler, groups, state, watch, temperature, owners)
        return Drawn(rollouts, [group.task.name for group in groups])

    def run(
        self,
        engine: TokenEngine,
        rows: Sequence[TaskRow],
        state: TrainerState,
        watch: Stopwatch,
        key: int | str,
        temperature: float,
    ) -> Drawn:
        """Sample and score a group for each training row. `key`, such as the step, seeds the random draws."""
        groups = self._training_groups(rows, key)
        with self._sampling(engine) as sampler:
            rollouts = self._on_all_workers(sampler, groups, state, watch, temperature)
        with watch.stage("sample"):
            rollouts = {name: self._rescored(engine, name, own, temperature, True) for name, own in rollouts.items()}
        return Drawn(rollouts, [group.task.name for group in groups])

    def evaluate(
        self,
        engine: TokenEngine,
        task: Task,
        rows: Sequence[int],
        state: TrainerState,
        examples: Examples | None = None,
        key: int | str = HELD_OUT,
    ) -> Rollout:
        """Answer and score a task's held-out rows, or rows of `examples`, with the sampling settings of evaluation."""
        examples, sampling = examples or task.held_out, self.sampling
        assert examples is not None
        groups, watch = task.groups(examples, rows, sampling.eval_group_size, key), Stopwatch(engine.backend)
        with self._sampling(engine) as sampler:
            if self._lookahead:  # open episodes would keep held-out ones from a server that has few connections
                finish = partial(self._play_until, sampler, watch, sampling.temperature, self._playing.finishing())
                self.workers.run_on_all(finish)
            rollout = self._on_all_workers(sampler, groups, state, watch, sampling.eval_temperature)[task.name]
        return self._rescored(engine, task.name, rollout, sampling.eval_temperature, False)

    def _training_groups(self, rows: Sequence[TaskRow], key: int | str) -> list[GroupSpec]:
        """Return the group to play for each training row. Equal row numbers of two tasks get different draws."""
        groups = {}
        for name, own in by_task(rows).items():
            task = self.tasks[name]
            assert task.train is not None
            groups[name] = iter(
                task.groups(
                    task.train,
                    own,
                    self.sampling.group_size,
                    f"{key}/{name}" if name else key,
                    self.sampling.even_draws,
                )
            )
        return [next(groups[row.task]) for row in rows]

    def _on_all_workers(
        self,
        sampler: Sampler,
        groups: Sequence[GroupSpec],
        state: TrainerState,
        watch: Stopwatch,
        temperature: float,
        owners: Sequence[int] = (),
    ) -> dict[str, Rollout]:
        """Divide the groups among the workers, unless they have `owners`, and give all the whole result, by task."""

        def play_and_score(own: Sequence[GroupSpec]) -> dict[str, Rollout]:
            with watch.stage("sample"):
                answers = self._play(sampler, watch, temperature, own)
            with watch.stage("reward"):
                return self._score(own, answers, state)

        if self.workers.count == 1:
            return play_and_score(groups)
        owners = owners or self.workers.assign_ranks([group.cost for group in groups])
        own = [group for group, owner in zip(groups, owners, strict=True) if owner == self.workers.rank]
        return self._gathered(lambda: play_and_score(own) if own else {}, groups, owners)

    def _rescored(
        self, engine: TokenEngine, task: str, rollout: Rollout, temperature: float, for_update: bool
    ) -> Rollout:
        """Fill in the log-probs of a task's answers, if the user's rollout function wrote them."""
        if not self.tasks[task].function:
            return rollout
        return replace(rollout, answers=rescored(engine, rollout.answers, temperature or 1.0, for_update))

    def _gathered(
        self, own_part: Callable[[], dict[str, Rollout]], groups: Sequence[GroupSpec], owners: Sequence[int]
    ) -> dict[str, Rollout]:
        """Run `own_part` on every worker, and join each task's rollouts in the order of `groups`."""
        kept: dict[str, Rollout] = {}  # this worker's own part, with its pictures

        def share() -> dict[str, Rollout]:
            kept.update(own_part())
            return {name: part.without_pictures() for name, part in kept.items()}

        shares = self.workers.run_on_all(share)
        shares[self.workers.rank] = kept
        return {
            name: joined(
                [parts[name] for parts in shares if name in parts], sorted(range(len(own)), key=own.__getitem__)
            )
            for name, own in by_task(zip((group.task.name for group in groups), owners, strict=True)).items()
        }

    @contextmanager
    def _sampling(self, engine: TokenEngine) -> Iterator[Sampler]:
        """Yield the sampler, and close all open episodes if the block raises."""
        try:
            with engine.sampling() as sampler:
                yield sampler
        except BaseException:
            self._playing.close()
            raise

    def _play(
        self, sampler: Sampler, watch: Stopwatch, temperature: float, groups: Sequence[GroupSpec]
    ) -> dict[str, list[Answer]]:
        """Play the groups of all tasks in one schedule, so that they are decoded together. Return answers by task."""
        playing, how = self._playing, self._first.distribution(temperature)
        answers = {
            name: self.tasks[name].function_answers(sampler, own, how)
            for name, own in _groups_by_task(groups).items()
            if self.tasks[name].function
        }
        while waiting := [group for group in groups if group.task.name not in answers]:  # again after an outage
            for group in waiting:
                playing.start(group)
            have_finished = playing.finishing(waiting)
            if not have_finished():
                self._play_until(sampler, watch, temperature, have_finished)
            for name, own in _groups_by_task(waiting).items():
                with naming_task(name):
                    if accepted := self.tasks[name].player.accept([playing.take(group) for group in own]):
                        answers[name] = accepted
        return answers

    def _play_until(self, sampler: Sampler, watch: Stopwatch, temperature: float, until: Callable[[], bool]) -> None:
        """Write the turns of all groups that have been started, until enough of them have finished."""
        for task in self.tasks.values():
            task.player.begin_batch()
        how, rules, size = self._first.distribution(temperature), self._stop_rules, self.sampling.batch_size
        waited = self._playing.run(partial(sampler.generate, how=how, rules=rules, batch_size=size), until)
        if any(task.has_turns for task in self.tasks.values()):
            watch.metrics["time/waiting"] += waited

    def _score(
        self, groups: Sequence[GroupSpec], answers: Mapping[str, Sequence[Answer]], state: TrainerState
    ) -> dict[str, Rollout]:
        """Have each task's rewards score the answers to its groups."""
        return {
            name: self.tasks[name].score(own, answers[name], state) for name, own in _groups_by_task(groups).items()
        }


def _groups_by_task(groups: Sequence[GroupSpec]) -> dict[str, list[GroupSpec]]:
    return by_task((group.task.name, group) for group in groups)
