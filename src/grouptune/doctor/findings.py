"""What the doctor can find."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["info", "warning", "error"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "error")

# Code -> title. Causes come before their effects, and findings of one severity are told in this order.
CODES = {
    "nonfinite": "Values are not finite",
    "weights_frozen": "The weights do not change",
    "divergence": "Training diverged",
    "reference_mismatch": "The reference is not the starting policy",
    "sampler_mismatch": "Sampler and trainer disagree",
    "reward_errors": "A reward function fails",
    "truncation": "The length cap cuts off most answers",
    "dead_reward": "A reward almost never fires",
    "constant_answer": "One answer to everything",
    "saturated": "Learning ended long before the run did",
    "entropy_collapse": "Entropy collapsed",
    "no_signal": "Most groups have nothing to learn from",
    "kl_dominates": "The KL penalty drives the updates",
    "proxy_wins": "The reward rises, but not on the task",
    "overfitting": "Held-out loss is past its best",
    "reward_flat": "The reward is not improving",
    "loss_flat": "The loss is not improving",
    "length_drift": "Answer length drifts",
    "gradient_growth": "The gradient norm has grown",
    "gradient_scale": "The gradient norm is on a strange scale",
    "spike": "Isolated spikes",
    "too_short": "Too short to judge trends",
}


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    steps: tuple[int, int]  # the first and the last
    evidence: str
    cause: str
    advice: str
    metrics: tuple[str, ...] = ()  # the curves that show it

    @property
    def title(self) -> str:
        return CODES[self.code]

    def is_at_least(self, severity: Severity) -> bool:
        return SEVERITIES.index(self.severity) >= SEVERITIES.index(severity)


def figure(value: float) -> str:
    """Three significant digits, with no exponent for everyday sizes."""
    return f"{value:,.0f}" if 1e3 <= abs(round(value)) < 1e7 else f"{value + 0.0:.3g}"
