"""Check conversations for tools that fail or go unused, reward parts that are never earned, and long waits."""

import re

import numpy as np

from grouptune.doctor.findings import Finding, Severity, figure, finding
from grouptune.doctor.log import Metric, RunLog, Series
from grouptune.doctor.statistics import PATIENCE, rises

MIN_ROWS = 3
MOST_CALLS = 0.95
FAILURES = re.compile(r"(tools/(?:(.+)/)?)failure_frequency", re.DOTALL)  # of all tools, as in TRL, or of one
# A part with such a name is a penalty, and it is good news if it stays 0.
PENALTY = re.compile(r"penal|punish|cost|invalid|illegal|error|fail|timeout|violat|overlong|repetition", re.IGNORECASE)


def tools_fail(log: RunLog) -> Finding | None:
    """Detect a tool whose calls nearly all fail."""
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


def tools_unused(log: RunLog) -> Finding | None:
    """Detect a run that has tools and never calls one."""
    calls = log["tools/call_frequency"]
    if calls.duration < PATIENCE or calls.values.any() or log["eval_tools/call_frequency"].values.any():
        return None
    evidence = f"No episode called a tool in {calls.duration:,} steps."
    return finding(log, "tools_unused", "info" if rises(log[Metric.REWARD]) else "warning", calls.span, evidence, calls)


def part_unearned(log: RunLog) -> Finding | None:
    """Detect a named part of an environment's reward that is 0 in every episode."""
    # Unlike a reward function, a part of an environment's reward logs no errors.
    parts = {
        name: curve
        for name, curve in (log.rewards if log["turns/mean"] else {}).items()
        if curve.duration >= MIN_ROWS
        and not (log[f"rewards/{name}/errors"] or PENALTY.search(name))
        and not any(log[metric].values.any() for metric in (curve.name, f"rewards/{name}/std", f"eval_{curve.name}"))
    }
    if not parts:
        return None
    longest = max(parts.values(), key=lambda curve: curve.duration)
    evidence = " ".join(f"{name} is 0 in every episode of {curve.duration:,} steps." for name, curve in parts.items())
    severity: Severity = "warning" if longest.duration >= PATIENCE else "info"
    return finding(log, "part_unearned", severity, longest.span, evidence, *parts.values())


def slow_environment(log: RunLog) -> Finding | None:
    """Detect steps in which the sampler mostly waits for an environment, a tool or an agent."""
    waiting, whole = log["time/waiting"].tail(0.5, MIN_ROWS), log["step_time"].tail(0.5, MIN_ROWS)
    if len(waiting) < MIN_ROWS or not whole or waiting.mean <= max(1, 0.5 * whole.mean):
        return None
    evidence = f"Of a step's {figure(whole.mean)} seconds, {figure(waiting.mean)} are spent waiting for episodes."
    return finding(log, "slow_environment", "info", waiting.span, evidence, waiting)


def _failing_stretch(failures: Series, calls: Series) -> Series:
    """Return the last rows in which nearly all calls fail, if they begin at the first call or last long enough."""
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
    return stretch if starts[0] == 0 or (len(stretch) >= MIN_ROWS and stretch.duration >= PATIENCE) else Series()
