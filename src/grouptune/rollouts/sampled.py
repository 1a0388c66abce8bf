"""Sample a group of answers for each row, for all tasks together and on all workers, and have the answers scored."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from grouptune.core.episodes import Answer
from grouptune.core.state import TrainerState
from grouptune.core.tasks import TaskRow, by_task
from grouptune.data.layouts.examples import Examples
from grouptune.engine.engine import TokenEngine
from grouptune.engine.sampling.draws import Distribution
from grouptune.engine.sampling.protocol import Sampler
from grouptune.engine.stopwatch import Stopwatch
from grouptune.rollouts.custom import rescored
from grouptune.rollouts.environments.schedule import Schedule
from grouptune.rollouts.groups import Drawn, Rollout, joined
from grouptune.rollouts.tasks import HELD_OUT, GroupSpec, Task

IMAGE_ROWS_AT_ONCE = 16  # in evaluation: a row of a `datasets` image column holds its decoded picture


class Rollouts:
    """Turns rows of a run's tasks into scored groups of answers. `run` answers training rows, `evaluate` held-out ones.

    The tasks have the same sampling settings, apart from those that end an answer.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks, self._first = {task.name: task for task in tasks}, tasks[0]
        self.sampling, self.workers, self.importer = self._first.sampling, self._first.workers, self._first.importer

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
        rollouts = self._on_all_workers(engine, groups, state, watch, temperature, for_update=True)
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
        return self._on_all_workers(engine, groups, state, watch, sampling.eval_temperature, False)[task.name]

    def _training_groups(self, rows: Sequence[TaskRow], key: int | str) -> list[GroupSpec]:
        """Return the group to play for each training row. Equal row numbers of two tasks get different draws."""
        groups = {}
        for name, own in by_task(rows).items():
            task = self.tasks[name]
            assert task.train is not None
            groups[name] = iter(
                task.groups(task.train, own, self.sampling.group_size, f"{key}/{name}" if name else key)
            )
        return [next(groups[row.task]) for row in rows]

    def _on_all_workers(
        self,
        engine: TokenEngine,
        groups: Sequence[GroupSpec],
        state: TrainerState,
        watch: Stopwatch,
        temperature: float,
        for_update: bool,
    ) -> dict[str, Rollout]:
        """Divide the groups among the workers, and give every worker the whole result, by task."""

        def play_and_score(own: Sequence[GroupSpec]) -> dict[str, Rollout]:
            with watch.stage("sample"):
                answers = self._play(sampler, own, self._first.distribution(temperature))
            with watch.stage("reward"):
                return self._score(own, answers, state)

        with engine.sampling() as sampler:
            if self.workers.count == 1:
                rollouts = play_and_score(groups)
            else:
                owners = self.workers.assign_ranks([group.cost for group in groups])
                own = [group for group, owner in zip(groups, owners, strict=True) if owner == self.workers.rank]
                rollouts = self._gathered(lambda: play_and_score(own) if own else {}, groups, owners)
        for name, rollout in rollouts.items():
            if self.tasks[name].function:
                with watch.stage("sample"):
                    answers = rescored(engine, rollout.answers, temperature or 1.0, for_update)
                rollouts[name] = replace(rollout, answers=answers)
        return rollouts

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

    def _play(self, sampler: Sampler, groups: Sequence[GroupSpec], how: Distribution) -> dict[str, list[Answer]]:
        """Play the groups of all tasks in one schedule, so that they are decoded together. Return answers by task."""
        answers = {
            name: self.tasks[name].function_answers(sampler, own, how)
            for name, own in _groups_by_task(groups).items()
            if self.tasks[name].function
        }
        while waiting := [group for group in groups if group.task.name not in answers]:  # again after an outage
            for name in _groups_by_task(waiting):
                self.tasks[name].player.begin_batch()
            plays = {group: group.task.player.plays(group.episodes) for group in waiting}
            conversations = (play.script() for group in waiting if group.task.has_turns for play in plays[group])
            single_turns = (play.script() for group in waiting if not group.task.has_turns for play in plays[group])
            with closing(Schedule(conversations, self.sampling.batch_size, single_turns)) as schedule:
                sampler.generate(schedule, how, self._first.stop_rules, self.sampling.batch_size)
            for name, own in _groups_by_task(waiting).items():
                if accepted := self.tasks[name].player.accept([[play.answer() for play in plays[g]] for g in own]):
                    answers[name] = accepted
        return answers

    def _score(
        self, groups: Sequence[GroupSpec], answers: Mapping[str, Sequence[Answer]], state: TrainerState
    ) -> dict[str, Rollout]:
        """Have each task's rewards score the answers to its groups."""
        return {
            name: self.tasks[name].score(own, answers[name], state) for name, own in _groups_by_task(groups).items()
        }


def _groups_by_task(groups: Sequence[GroupSpec]) -> dict[str, list[GroupSpec]]:
    return by_task((group.task.name, group) for group in groups)
