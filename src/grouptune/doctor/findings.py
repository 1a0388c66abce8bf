"""Build findings from the catalogue in findings.toml."""

import math
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from grouptune.doctor.log import RunLog, Series
from grouptune.doctor.option_names import option_names
from grouptune.doctor.statistics import PATIENCE

Severity = Literal["info", "warning", "error"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "error")
_TABLES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
CATALOGUE: dict[str, dict[str, Any]] = {case: _TABLES[case.partition("/")[0]] | own for case, own in _TABLES.items()}
CODES = [case for case in CATALOGUE if "/" not in case]


@dataclass(frozen=True)
class Finding:
    """One problem in a run, with its evidence, its likely cause and what to change."""

    case: str  # its table in the catalogue
    title: str
    severity: Severity
    steps: tuple[int, int]  # the first and the last
    evidence: str
    cause: str
    actions: dict[str, str]  # each sentence of the advice, under a name such as "lower_rate"
    metrics: tuple[str, ...]  # the names of the curves that show it
    effects: tuple["Finding", ...] = ()  # the findings that follow from it, and are not reported by themselves
    task: str = ""  # the name of the one task of a mixture that has it

    @property
    def key(self) -> str:
        """The code and any task, which together tell a log's findings apart."""
        return f"{self.code}-{self.task}" if self.task else self.code

    @property
    def code(self) -> str:
        return self.case.partition("/")[0]

    @property
    def advice(self) -> str:
        return " ".join(self.actions.values()) or "Mend what is reported above first."

    def is_at_least(self, severity: str) -> bool:
        """Return whether the finding has the given severity or a higher one."""
        return SEVERITIES.index(self.severity) >= SEVERITIES.index(severity)


def finding(
    log: RunLog, case: str, severity: Severity, steps: tuple[int, int], evidence: str, *curves: Series, **figures: str
) -> Finding:
    """Build a finding with the title, cause and advice of `case`, which names a table of the catalogue.

    `figures` fill those placeholders of the advice that depend on the run.
    """
    text, names = CATALOGUE[case], option_names(log) | figures | {"first_step": f"{steps[0]:,}"}
    actions = {action: sentence.format_map(names) for action, sentence in text["advice"].items()}
    if log.settings.dtype in ("float32", "bfloat16"):
        actions.pop("leave_fp16", None)
    if steps[0] <= PATIENCE and actions.pop("rewind_run", None):  # no checkpoint is that early, or worth going back to
        actions["restart_run"] = "Start again."
    metrics = tuple(curve.name for curve in curves if curve.name)
    return Finding(case, text["title"], severity, steps, evidence, text["cause"], actions, metrics)


def figure(value: float) -> str:
    """Format a number to three significant digits, or as a whole number with commas from 1,000 to 10 million."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else f"{value}".replace("inf", "∞")
    return f"{value:,.0f}" if 1e3 <= abs(round(value)) < 1e7 else f"{value + 0.0:.3g}"
