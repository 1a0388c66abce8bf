"""Hold the rewards' scores for a batch of answers, and score failures so that failing never pays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from grouptune.rewards.protocol import Context
from grouptune.rewards.settings import OnFailure


@dataclass(frozen=True)
class Scores:
    """What each reward gave each answer. All tensors but `weights` are [answers, rewards], and numbers are float64."""

    values: Tensor  # NaN where a reward did not apply, or where a failure stays unscored
    failed: Tensor  # where the reward raised
    ceilings: Tensor  # where a failure must be charged, the best score that it may get; NaN elsewhere
    weights: Tensor
    on_failure: Sequence[OnFailure]
    context: Context

    @property
    def usable(self) -> Tensor:
        """Return `values`, with all of an answer's row NaN if it has an unscored failure, so that it is left out."""
        is_unscored = (self.failed | ~self.ceilings.isnan()) & self.values.isnan()
        return self.values.masked_fill(is_unscored.any(-1, keepdim=True), torch.nan)

    @property
    def totals(self) -> Tensor:
        """Return each answer's weighted sum of rewards, or NaN if no reward scored it."""
        return (self.usable * self.weights).nansum(-1).masked_fill(self.usable.isnan().all(-1), torch.nan)

    def with_failures_charged(self) -> "Scores":
        """Return a copy in which each failure has its reward's worst score in the batch, or the recipe's number.

        That worst score is never better than 0. If a reward failed on every answer, they all stay unscored.
        """
        values = self.values.clone()
        for column, ceilings, weight, rule in zip(
            values.T, self.ceilings.T, self.weights, self.on_failure, strict=True
        ):
            due, sign = ~ceilings.isnan(), -1 if weight < 0 else 1  # under a negative weight, high is bad
            if due.all():
                column[:] = math.nan
            elif isinstance(rule, str):
                worst = (sign * column[~due]).nan_to_num(0.0).min()
                column[due] = sign * (sign * ceilings[due]).clamp(max=worst.clamp(max=0))
            else:
                column[due] = rule
        return replace(self, values=values)

    @staticmethod
    def joined(parts: Sequence["Scores"], order: Tensor) -> "Scores":
        """Concatenate batches, put their answers in `order`, and score failures as if there had been one batch."""
        context = Context()
        for name, numbers in (item for part in parts for item in part.context.metrics.items()):
            context.metrics.setdefault(name, []).extend(numbers)
        tensors = zip(*((part.values, part.failed, part.ceilings) for part in parts), strict=True)
        values, failed, ceilings = (torch.cat(each)[order] for each in tensors)
        return Scores(values, failed, ceilings, parts[0].weights, parts[0].on_failure, context).with_failures_charged()
