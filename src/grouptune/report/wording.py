"""The sentences that the terminal and the page share."""

from collections import Counter

from grouptune.doctor.diagnose import Diagnosis
from grouptune.doctor.findings import Finding
from grouptune.report.terminal import printable

KINDS = {
    "rl": "RL run",
    "preference": "Preference run",
    "supervised": "Supervised run",
    "distillation": "Distillation run",
    "unknown": "Run of unknown kind",
}


def encodable(text: str) -> str:
    """`text` with lone surrogates escaped. JSON and file names can hold them, and UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def describe_run(diagnosis: Diagnosis) -> str:
    return f"{KINDS[diagnosis.kind]}, {_count(diagnosis.steps, 'step')}"


def describe_steps(finding: Finding) -> str:
    first, last = finding.steps
    return f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"


def describe_finding(finding: Finding) -> str:
    """A finding with its evidence, cause and advice, as plain text that is safe to print."""
    return (
        f"{finding.severity}: {finding.title} ({finding.code}, {describe_steps(finding)})\n"
        f"  {one_line(finding.evidence)}\n"
        f"  Likely cause: {finding.cause}\n"
        f"  Try: {finding.advice}"
    )


def verdict(diagnosis: Diagnosis) -> str:
    problems = [finding for finding in diagnosis.findings if finding.severity != "info"]
    if problems:
        return problems[0].title + (f", and {_count(len(problems) - 1, 'more problem')}" if problems[1:] else "")
    if any(finding.code == "too_short" for finding in diagnosis.findings):
        return "Too short to judge"
    return "Nothing serious found" if diagnosis.findings else "No problems found"


def tally(diagnosis: Diagnosis) -> str:
    counts = Counter("note" if finding.severity == "info" else finding.severity for finding in diagnosis.findings)
    return ", ".join(_count(number, noun) for noun, number in counts.items())


def describe_unjudged(diagnosis: Diagnosis) -> str:
    parts = [f"{', '.join(codes)} (no {metric})" for metric, codes in diagnosis.unjudged.items()]
    return f"Not judged in full, for lack of a metric: {'; '.join(parts)}." if parts else ""


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
