"""What a few batches of answers show before any training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from grouptune.core.samples import SavedGroup
from grouptune.doctor.advice import finding
from grouptune.doctor.checks.levels import role_of
from grouptune.doctor.diagnose import diagnose
from grouptune.doctor.findings import Finding
from grouptune.doctor.readers.trainer_state import RunLog

# The diagnoses of a log that need no trend.
IMMEDIATE = ("nonfinite", "reference_mismatch", "sampler_mismatch", "reward_errors", "truncation")


@dataclass(frozen=True)
class RewardTally:
    name: str
    answers: int
    scored: list[float]

    @property
    def fired(self) -> int:
        return sum(value != 0 for value in self.scored)

    @property
    def mean(self) -> float:
        return fmean(self.scored) if self.scored else math.nan


def tally(groups: Sequence[SavedGroup]) -> list[RewardTally]:
    answers = [answer for group in groups for answer in group.answers]
    return [
        RewardTally(name, len(answers), [a.rewards[name] for a in answers if not math.isnan(a.rewards[name])])
        for name in (answers[0].rewards if answers else ())
    ]


def count_ties(groups: Sequence[SavedGroup]) -> int:
    return sum(len({a.reward for a in group.answers if not math.isnan(a.reward)}) <= 1 for group in groups)


def preflight(log: RunLog, groups: Sequence[SavedGroup]) -> list[Finding]:
    """The findings from a trial before training. `log` has a row for each trial batch, and `groups` their answers."""
    findings = [found for found in diagnose(log).findings if found.code in IMMEDIATE]
    weights, steps = log.settings.get("reward_weights", {}), (1, log.steps)
    paying = [r for r in tally(groups) if weights.get(r.name, 1) > 0 and role_of(log, r.name) != "penalty"]
    if dead := [reward for reward in paying if not reward.fired]:
        evidence = " ".join(f"{reward.name} fired on none of {reward.answers:,} answers." for reward in dead)
        findings.append(finding(log, "dead_reward", "error" if dead == paying else "warning", steps, evidence))
    if groups and count_ties(groups) > 0.8 * len(groups) and not (dead and dead == paying):
        evidence = f"In {count_ties(groups)} of {len(groups)} groups every answer has the same reward."
        findings.append(finding(log, "no_signal", "warning", steps, evidence))
    return findings
