"""The sentences that the terminal and the page share."""

from collections import Counter

import numpy as np

from grouptune.doctor.diagnose import Diagnosis
from grouptune.doctor.findings import Finding
from grouptune.doctor.readers.series import Series
from grouptune.doctor.readers.trainer_state import RunLog
from grouptune.report.results import describe_kept_model
from grouptune.report.terminal import printable

KINDS = {
    "rl": "RL run",
    "preference": "Preference run",
    "supervised": "Supervised run",
    "distillation": "Distillation run",
    "unknown": "Run of unknown kind",
}


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def describe_run(log: RunLog) -> str:
    steps = (
        f"{log.steps:,} of {log.planned_steps:,} steps" if log.steps < log.planned_steps else count(log.steps, "step")
    )
    return f"{KINDS[log.kind]}, {steps}"


def describe_steps(finding: Finding) -> str:
    first, last = finding.steps
    return f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"


def describe_finding(finding: Finding) -> str:
    """A finding with its evidence, cause and advice, as plain text that is safe to print."""
    return (
        f"{finding.severity}: {one_line(finding.title)} ({finding.code}, {describe_steps(finding)})\n"
        f"  {one_line(finding.evidence)}\n"
        f"  Likely cause: {one_line(finding.cause)}\n"
        f"  Try: {one_line(finding.advice)}"
    )


def verdict(diagnosis: Diagnosis) -> str:
    """The headline: the worst problem, or else a clear gain, or else why there is no more to say."""
    if problems := _problems(diagnosis):
        return problems[0].title + (f", and {count(len(problems) - 1, 'more problem')}" if problems[1:] else "")
    if diagnosis.gain:
        return diagnosis.gain
    if any(finding.code == "too_short" for finding in diagnosis.findings):
        return "Too short to judge"
    if diagnosis.lacks_gain:
        return "No fault found, but no gain on held-out rows"
    if diagnosis.standing == "low":
        return "No fault found, but the task is far from solved"
    return "Nothing serious found" if diagnosis.findings else "No problems found"


def tone(diagnosis: Diagnosis) -> str:
    if diagnosis.gain and not _problems(diagnosis):
        return "healthy"
    if diagnosis.findings:
        return diagnosis.findings[0].severity
    return "info" if diagnosis.lacks_gain or diagnosis.standing == "low" else "healthy"


def remarks(log: RunLog, diagnosis: Diagnosis) -> list[str]:
    """What stands under the verdict, unless the verdict or a finding says it already."""
    gain = f"{diagnosis.gain}." if diagnosis.gain and _problems(diagnosis) else ""
    is_told = any(diagnosis.levels in finding.evidence for finding in diagnosis.findings)
    return list(filter(None, [gain, "" if is_told else diagnosis.levels, describe_kept_model(log)]))


def _problems(diagnosis: Diagnosis) -> list[Finding]:
    return [finding for finding in diagnosis.findings if finding.severity != "info"]


def describe_not_finite(curve: Series) -> str:
    """Where a curve is NaN or infinite, as in "NaN in 20 of 100 rows, from step 81 to the end". Empty if nowhere."""
    if not (broken := curve[~np.isfinite(curve.values)]):
        return ""
    first, last = broken.span
    where = f"from step {first:,} to {'the end' if last == curve.span[1] else f'step {last:,}'}"
    what = "NaN" if np.isnan(broken.values).all() else "not finite"
    return (
        f"{what} in {len(broken):,} of {count(len(curve), 'row')}, {f'at step {first:,}' if first == last else where}"
    )


def describe_no_curves(log: RunLog) -> str:
    what = "it has none of the metrics that trainers log step by step" if log.metrics else "no row holds a number"
    return f"This log has no curves: {what}. The run may have ended before its first logging step."


def tally(diagnosis: Diagnosis) -> str:
    counts = Counter("note" if finding.severity == "info" else finding.severity for finding in diagnosis.findings)
    return ", ".join(count(number, noun) for noun, number in counts.items())


def describe_unjudged(diagnosis: Diagnosis) -> str:
    parts = [f"{', '.join(codes)} (no {metric})" for metric, codes in diagnosis.unjudged.items()]
    return f"Not judged in full, for lack of a metric: {'; '.join(parts)}." if parts else ""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
