"""Find the problems that a few trial batches show before any training."""

import math
from collections.abc import Sequence
from dataclasses import replace

from grouptune.core.samples import SavedGroup
from grouptune.core.tasks import by_task
from grouptune.doctor.advice import reconcile
from grouptune.doctor.checks import CHECKS
from grouptune.doctor.checks.rewards import dead_case, is_a_fault
from grouptune.doctor.findings import Finding, figure, finding
from grouptune.doctor.log import RunLog
from grouptune.doctor.mixtures import of_mixture

NEED_NO_TREND = ("nonfinite", "no_gradient", "reference_mismatch", "sampler_mismatch", "reward_errors", "truncation")


def scores_by_reward(groups: Sequence[SavedGroup]) -> dict[str, list[float]]:
    """Return each reward function's scores for the answers of these groups, without the unscored ones."""
    rows = [answer.rewards for group in groups for answer in group.answers]
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row[name] for row in rows if not math.isnan(row.get(name, math.nan))] for name in names}


def count_ties(groups: Sequence[SavedGroup]) -> int:
    """Count the groups in which all scored answers have the same reward."""
    return sum(len({a.reward for a in group.answers if not math.isnan(a.reward)}) <= 1 for group in groups)


def preflight(log: RunLog, groups: Sequence[SavedGroup]) -> list[Finding]:
    """Diagnose a trial before training. `log` has a row for each trial batch, and `groups` holds their answers."""
    if log.tasks:
        samples = by_task((group.task, group) for group in groups)
        return of_mixture(log, {name: preflight(own, samples.get(name, ())) for name, own in log.tasks.items()})
    log = replace(log, settings=replace(log.settings, is_trial=True))
    found = [check(log) for check in CHECKS if check.__name__ in NEED_NO_TREND]
    found.append(_constant_rewards(log, groups))
    has_no_live_reward = found[-1] is not None and found[-1].severity == "error"
    if count_ties(groups) > 0.8 * len(groups) and not has_no_live_reward:
        evidence = f"In {count_ties(groups)} of {len(groups)} groups every answer has the same reward."
        found.append(finding(log, "no_signal", "warning", (1, log.steps), evidence))
    return reconcile(filter(None, found))


def _constant_rewards(log: RunLog, groups: Sequence[SavedGroup]) -> Finding | None:
    """Detect reward functions that gave all of the trial's answers one score."""
    scores = {name: own for name, own in scores_by_reward(groups).items() if log.settings.weight(name)}
    constants = {name: own[0] if own else 0.0 for name, own in scores.items() if len(set(own)) <= 1}
    if not (dead := {name: value for name, value in constants.items() if is_a_fault(log, name, value)}):
        return None
    answers = sum(len(group.answers) for group in groups)
    evidence = " ".join(
        f"{name} gave {figure(value)} to all {len(scores[name]):,} answers."
        if value
        else f"{name} fired on none of {answers:,} answers."
        for name, value in dead.items()
    )
    is_fatal = len(constants) == len(scores) and count_ties(groups) == len(groups)
    return finding(log, dead_case(log, dead), "error" if is_fatal else "warning", (1, log.steps), evidence)
