"""What the doctor can find."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["info", "warning", "error"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "error")


@dataclass(frozen=True)
class Finding:
    code: str
    title: str
    severity: Severity
    steps: tuple[int, int]  # the first and the last
    evidence: str
    cause: str
    advice: str
    metrics: tuple[str, ...] = ()  # the curves that show it
    explains: tuple[str, ...] = ()  # the codes of its effects, which go untold unless they are more severe
    rank: int = 0  # findings of one severity are told in this order

    def is_at_least(self, severity: Severity) -> bool:
        return SEVERITIES.index(self.severity) >= SEVERITIES.index(severity)


def figure(value: float) -> str:
    """Format a number to three significant digits, or as a whole number with commas from 1,000 to 10 million."""
    return f"{value:,.0f}" if 1e3 <= abs(round(value)) < 1e7 else f"{value + 0.0:.3g}"
