"""Checks on conversations: tools that always fail or are never called, and parts of a reward that are never earned."""

import re

import numpy as np

from grouptune.doctor.advice import diagnosis, finding
from grouptune.doctor.findings import Finding, Severity
from grouptune.doctor.readers.names import Metric
from grouptune.doctor.readers.series import Series
from grouptune.doctor.readers.trainer_state import RunLog
from grouptune.doctor.statistics import rises

MIN_ROWS = 3
ENOUGH_STEPS = 15  # to say that something does not happen
MOST_CALLS = 0.95
FAILURES = re.compile(r"(tools/(?:(.+)/)?)failure_frequency", re.DOTALL)  # of all tools, as in TRL, or of one
# A part with such a name is a fine, and it is good news if it stays 0.
FINE = re.compile(r"penal|punish|cost|invalid|illegal|error|fail|timeout|violat|overlong|repetition", re.IGNORECASE)


@diagnosis(
    "Tool calls always fail",
    rank=55,
    usual=(
        "The tool raises whatever it is given, or the model writes calls with a wrong form, name or arguments.",
        "Read the errors in {answers}, and call the tool yourself with the same arguments. Mend the tool or its "
        "docstring, or teach the form of a call with SFT first.",
    ),
)
def tools_fail(log: RunLog) -> Finding | None:
    failing = {
        match[2]: stretch
        for match in filter(None, map(FAILURES.fullmatch, log.metrics))
        if (stretch := _failing_stretch(log[match[0]], log[f"{match[1]}call_frequency"]))
    }
    if not failing:
        return None
    evidence = " ".join(
        f"From step {shares.span[0]:,} on, {shares.mean:.0%} of {f'the calls of {tool}' if tool else 'all calls'} fail."
        for tool, shares in failing.items()
    )
    span = min(shares.span[0] for shares in failing.values()), max(shares.span[1] for shares in failing.values())
    return finding(log, "tools_fail", "warning", span, evidence, *failing.values())


@diagnosis(
    "The tools are never called",
    rank=56,
    usual=(
        "The model does not know that it can call tools, or writes its calls in a form that is not recognised.",
        "Read {answers}. Ask for the tools in the prompt, or teach their use with SFT first.",
    ),
)
def tools_unused(log: RunLog) -> Finding | None:
    calls = log["tools/call_frequency"]
    if calls.duration < ENOUGH_STEPS or calls.values.any() or log["eval_tools/call_frequency"].values.any():
        return None
    evidence = f"No episode called a tool in {calls.duration:,} steps."
    return finding(log, "tools_unused", "info" if rises(log[Metric.REWARD]) else "warning", calls.span, evidence, calls)


@diagnosis(
    "A part of the environment's reward is never earned",
    rank=79,
    usual=(
        "The policy never gets as far as the action that pays it, or the environment never pays it. If the part is a "
        "fine, this is good news: put 'penalty' in its name.",
        "Play an episode yourself to see that it can be earned, and read {answers} to see where episodes end. "
        "Allow more turns, pay for the steps towards it, or teach them with SFT first.",
    ),
)
def part_unearned(log: RunLog) -> Finding | None:
    if not (parts := unearned_parts(log)):
        return None
    longest = max(parts.values(), key=lambda curve: curve.duration)
    evidence = " ".join(f"{name} is 0 in every episode of {curve.duration:,} steps." for name, curve in parts.items())
    severity: Severity = "warning" if longest.duration >= ENOUGH_STEPS else "info"
    return finding(log, "part_unearned", severity, longest.span, evidence, *parts.values())


def unearned_parts(log: RunLog) -> dict[str, Series]:
    """The parts of an environment's reward that have always been 0. Unlike a function, a part has no `errors`."""
    return {
        name: curve
        for name, curve in (log.rewards if log["turns/mean"] else {}).items()
        if curve.duration >= MIN_ROWS
        and not (log[f"rewards/{name}/errors"] or FINE.search(name))
        and not any(log[metric].values.any() for metric in (curve.name, f"rewards/{name}/std", f"eval_{curve.name}"))
    }


def _failing_stretch(failures: Series, calls: Series) -> Series:
    """The last rows with calls, if nearly all their calls failed: from the first call on, or for ENOUGH_STEPS."""
    calls = calls[(calls.values > 0) & np.isin(calls.steps, failures.steps)]
    called = failures[np.isin(failures.steps, calls.steps)]
    if len(called) < MIN_ROWS or called.tail(0.25).mean < 0.9:
        return Series()
    later_calls, later_failures = (np.cumsum(row[::-1])[::-1] for row in (calls.values, calls.values * called.values))
    starts = np.flatnonzero((later_failures >= MOST_CALLS * later_calls) & (called.values >= 0.5))
    # Fewer calls than a step has episodes may all fail by chance.
    if not len(starts) or later_calls[starts[0]] < 1:
        return Series()
    stretch = called[int(starts[0]) :]
    return stretch if starts[0] == 0 or (len(stretch) >= MIN_ROWS and stretch.duration >= ENOUGH_STEPS) else Series()
