"""Score a batch of answers with all of a recipe's rewards."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from grouptune.core import interrupts
from grouptune.core.episodes import Answer
from grouptune.rewards.calls import Outcome, RewardCaller
from grouptune.rewards.protocol import Context, Reward
from grouptune.rewards.scores import Scores
from grouptune.usercode.threads import in_background, refuse_runaway_calls


class RewardRunner:
    """Run named rewards on one batch of answers after another, and remember which of them have worked.

    Set `tolerate_first_failure` on one worker of many, which sees too few answers to give up on a first batch.
    """

    def __init__(self, rewards: Mapping[str, Reward], tolerate_first_failure: bool = False) -> None:
        self.rewards = rewards
        self._callers = {name: RewardCaller(name, reward, tolerate_first_failure) for name, reward in rewards.items()}

    def score(self, answers: Sequence[Answer], trainer_state: Any = None) -> Scores:
        """Return every reward's score for each answer. Episodes whose environment failed are passed to no reward."""
        refuse_runaway_calls()
        rewards, context = self.rewards.values(), Context(trainer_state)
        values = torch.full((len(answers), len(rewards)), math.nan, dtype=torch.float64)
        failed, ceilings = torch.zeros_like(values, dtype=torch.bool), values.clone()
        whole = [index for index, answer in enumerate(answers) if not answer.has_failed]
        if whole and rewards:
            outcomes = self._run([answers[index] for index in whole], context)
            failed[whole] = torch.tensor([[isinstance(item, Exception) for item in row] for row in outcomes]).T
            numbers = [[math.nan if isinstance(item, Exception) else item for item in row] for row in outcomes]
            values[whole] = values.new_tensor(numbers).T
            ceilings[failed & torch.tensor([reward.on_failure != "unscored" for reward in rewards])] = 0
        for index, answer in enumerate(answers):
            if answer.has_failed and answer.episode.loss_positions:  # without a turn, the policy had no part in it
                ceilings[index] = values.new_tensor([reward.earned_before_failure(answer) for reward in rewards])
        for name, column in list(context.columns.items()):
            if len(column) == len(whole):
                logged = iter(column)
                context.columns[name] = [None if answer.has_failed else next(logged) for answer in answers]
        weights, rules = values.new_tensor([r.weight for r in rewards]), [r.on_failure for r in rewards]
        return Scores(values, failed, ceilings, weights, rules, context).with_failures_charged()

    def _run(self, answers: Sequence[Answer], context: Context) -> list[list[Outcome]]:
        """Return each reward's outcomes, and add what it logged to `context`. Async rewards wait at the same time."""
        jobs = {name: partial(caller.score, answers, context.trainer_state) for name, caller in self._callers.items()}
        with interrupts.interruptible(on_any_worker=True):
            started = {name: in_background(job) for name, job in jobs.items() if self.rewards[name].is_async}
            done = {name: job() for name, job in jobs.items() if name not in started}
            results = [started[name].result() if name in started else done[name] for name in jobs]
        interrupts.check()  # a reward may have caught the interrupt, and returned a made-up score
        for _, logged in results:
            for metric, numbers in logged.metrics.items():
                context.metrics.setdefault(metric, []).extend(numbers)
            for column, cells in logged.columns.items():
                context.columns.setdefault(column, []).extend(cells)
        return [outcomes for outcomes, _ in results]
