"""The rules that detect each finding, with one module for each subject.

A check is a function that takes a log and returns a finding or None. It has the name of its table in findings.toml.
"""

from collections.abc import Callable

from grouptune.doctor.checks import (
    environments,
    inputs,
    lengths,
    overflows,
    preferences,
    progress,
    rewards,
    signal,
    stability,
    updates,
)
from grouptune.doctor.findings import CODES, Finding
from grouptune.doctor.log import RunLog

MODULES = (environments, inputs, lengths, overflows, preferences, progress, rewards, signal, stability, updates)
CHECKS: list[Callable[[RunLog], Finding | None]] = [
    getattr(module, code) for module in MODULES for code in CODES if hasattr(module, code)
]
