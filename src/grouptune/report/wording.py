"""Put a diagnosis and a run's curves into the words that the terminal and the page share."""

import math
from collections import Counter

import numpy as np

from grouptune.doctor import scores
from grouptune.doctor.diagnose import Diagnosis
from grouptune.doctor.findings import Finding, figure
from grouptune.doctor.levels import describe_levels, standing
from grouptune.doctor.log import LARGEST_VALUE, Metric, RunLog, Series
from grouptune.report.terminal import one_line

MEAN = "mean of steps "
KINDS = {"rl": "RL run", "unknown": "Run of unknown kind"}


def describe_run(log: RunLog) -> str:
    done = f"{log.steps:,} of {log.planned_steps:,} steps" if log.steps < log.planned_steps else None
    return f"{KINDS.get(log.kind, f'{log.kind.title()} run')}, {done or count(log.steps, 'step')}"


def describe_steps(finding: Finding) -> str:
    first, last = finding.steps
    return f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"


def describe_finding(finding: Finding) -> str:
    """Format a finding with its evidence, cause and advice as plain text that is safe to print."""
    return (
        f"{finding.severity}: {one_line(finding.title)} ({finding.code}, {describe_steps(finding)})\n"
        f"  {one_line(finding.evidence)}\n"
        f"  Likely cause: {one_line(finding.cause)}\n"
        f"  Try: {one_line(finding.advice)}"
    )


def verdict(diagnosis: Diagnosis) -> tuple[str, str]:
    """Return a run's headline, and the tone that colours it: "healthy" or a severity."""
    log, findings = diagnosis.log, diagnosis.findings
    if problems := [finding for finding in findings if finding.is_at_least("warning")]:
        more = f", and {count(len(problems) - 1, 'more problem')}" if problems[1:] else ""
        return problems[0].title + more, problems[0].severity
    for name, task in diagnosis.tasks.items():  # a gain of the mean must not hide a task that has none
        if (own := verdict(task))[1] != "healthy":
            return f"Task {name}: {own[0]}", own[1]
    if gain := scores.held_out_gain(log):
        return gain, "healthy"
    # Without held-out scores, a strong gain in training says more than any note.
    is_unchecked = len(log[Metric.HELD_OUT_REWARD]) < 2
    if findings and is_unchecked and standing(log) != "low" and (gain := scores.training_gain(log)):
        return gain, "healthy"
    if diagnosis.tasks:
        return "No problems found", "healthy"
    if any(finding.code == "too_short" for finding in findings):
        return "Too short to judge", "info"
    if standing(log) != "top" and scores.is_held_out_unchanged(log):
        return "No fault found, but no gain on held-out rows", "info"
    if standing(log) == "low":
        return "No fault found, but the task is far from solved", "info"
    return ("Nothing serious found", "info") if findings else ("No problems found", "healthy")


def remarks(diagnosis: Diagnosis) -> list[str]:
    """Return the sentences that stand under a run's headline: a held-out gain, the final rewards and the kept model."""
    log, sentences = diagnosis.log, []
    if (gain := scores.held_out_gain(log)) and gain != verdict(diagnosis)[0]:
        sentences.append(f"{gain}.")
    for name, task in diagnosis.tasks.items():
        if told := " ".join(
            filter(None, [(gain := scores.held_out_gain(task.log)) and f"{gain}.", describe_levels(task.log)])
        ):
            sentences.append(f"Task {name}: {told}")
    if (
        not log.tasks
        and (levels := describe_levels(log))
        and not any(levels in finding.evidence for finding in diagnosis.findings)
    ):
        sentences.append(levels)
    step, score = scores.kept_step(log), scores.final_score(log, scores.main_metric(log))
    if score and step is not None and step != log.steps:
        sentences.append(f"The run has kept the model of step {step:,}, whose held-out {score.name} is {score}.")
    return sentences


def describe_change(log: RunLog, curve: Series) -> tuple[str, str]:
    """Describe where a curve starts and ends, such as "0.1 → 0.9", and which steps those figures come from."""
    first, last = curve.span
    errors = [f"{error:.2g}" for row in (0, -1) if math.isfinite(error := scores.score_at(log, curve, row).error)]
    if np.array_equal(curve.values[1:], curve.values[:-1], equal_nan=True):
        basis = f"step {first:,}" if first == last else f"every row of steps {first:,}-{last:,}"
        return figure(curve.values[0]), basis + (f", standard error {errors[-1]}" if errors else "")
    (start, before), (end, after) = end_of(curve, 0), end_of(curve, -1)
    after = after.removeprefix(MEAN) if before.startswith(MEAN) else after
    noise = f", standard errors {' and '.join(errors)}" if len(errors) == 2 else ""
    forms = [(figure(start), figure(end)), *((f"{start:.{n}g}", f"{end:.{n}g}") for n in (4, 5, 6))]
    values = next((texts for texts in forms if texts[0] != texts[1]), forms[0])  # with digits enough to differ
    return " → ".join(values), f"{before} → {after}{noise}"


def end_of(curve: Series, row: int) -> tuple[float, str]:
    """Return a curve's value at its first row (0) or last row (-1), with its steps. Noisy rows are averaged."""
    is_noisy = not curve.is_held_out and curve.name not in Metric.LEARNING_RATE.value
    usable = curve[np.abs(curve.values) < LARGEST_VALUE]
    rows = usable.ending if row else usable.beginning
    if not is_noisy or len(rows) < 2 or not abs(curve.values[row]) < LARGEST_VALUE:
        return float(curve.values[row]), f"step {curve.steps[row]:,}"
    return rows.mean, f"{MEAN}{rows.steps[0]:,}-{rows.steps[-1]:,}"


def describe_not_finite(curve: Series) -> str:
    """Describe where a curve is NaN or infinite, as in "NaN in 1 of 9 rows, at step 8", or return "" if nowhere."""
    if not (broken := curve[~np.isfinite(curve.values)]):
        return ""
    first, last = broken.span
    where = f"from step {first:,} to {'the end' if last == curve.span[1] else f'step {last:,}'}"
    what = "NaN" if np.isnan(broken.values).all() else "not finite"
    return f"{what} in {len(broken):,} of {count(len(curve), 'row')}, {where if first < last else f'at step {last:,}'}"


def describe_no_curves(log: RunLog) -> str:
    what = "it has none of the metrics that trainers log step by step" if log.metrics else "no row holds a number"
    return f"This log has no curves: {what}. The run may have ended before its first logging step."


def count_findings(diagnosis: Diagnosis) -> str:
    counts = Counter("note" if finding.severity == "info" else finding.severity for finding in diagnosis.findings)
    return ", ".join(count(number, noun) for noun, number in counts.items())


def describe_unjudged(diagnosis: Diagnosis) -> str:
    parts = [f"{', '.join(codes)} (no {metric})" for metric, codes in diagnosis.unjudged.items()]
    return f"Not judged in full, for lack of a metric: {'; '.join(parts)}." if parts else ""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
