"""Find the problems that a few trial batches show before any training."""

import math
from collections.abc import Sequence

from grouptune.core.samples import SavedGroup
from grouptune.doctor.diagnose import diagnose
from grouptune.doctor.findings import Finding, finding
from grouptune.doctor.levels import should_pay
from grouptune.doctor.log import RunLog

NEED_NO_TREND = ("nonfinite", "reference_mismatch", "sampler_mismatch", "reward_errors", "truncation")


def scores_by_reward(groups: Sequence[SavedGroup]) -> dict[str, list[float]]:
    """Return each reward function's scores for the answers of these groups, without the unscored ones."""
    rows = [answer.rewards for group in groups for answer in group.answers]
    return {name: [row[name] for row in rows if not math.isnan(row[name])] for name in (rows[0] if rows else ())}


def count_ties(groups: Sequence[SavedGroup]) -> int:
    """Count the groups in which all scored answers have the same reward."""
    return sum(len({a.reward for a in group.answers if not math.isnan(a.reward)}) <= 1 for group in groups)


def preflight(log: RunLog, groups: Sequence[SavedGroup]) -> list[Finding]:
    """Diagnose a trial before training. `log` has a row for each trial batch, and `groups` holds their answers."""
    findings = [found for found in diagnose(log).findings if found.code in NEED_NO_TREND]
    answers, steps = sum(len(group.answers) for group in groups), (1, log.steps)
    paying = {name: scores for name, scores in scores_by_reward(groups).items() if should_pay(log, name)}
    if dead := [name for name, scores in paying.items() if not any(scores)]:
        evidence = " ".join(f"{name} fired on none of {answers:,} answers." for name in dead)
        findings.append(finding(log, "dead_reward", "error" if dead == [*paying] else "warning", steps, evidence))
    if groups and count_ties(groups) > 0.8 * len(groups) and not (dead and dead == [*paying]):
        evidence = f"In {count_ties(groups)} of {len(groups)} groups every answer has the same reward."
        findings.append(finding(log, "no_signal", "warning", steps, evidence))
    return findings
