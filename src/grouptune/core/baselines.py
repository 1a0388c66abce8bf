"""Compares a model's held-out score with baselines that ignore the input."""

from dataclasses import asdict, dataclass
from typing import Literal

from grouptune.core.state import Metrics

Baseline = Literal["shuffled_images", "shuffled_prompts", "constant_answer"]
LOSS = "loss"  # names the measure in a supervised run. Other runs use a reward's name
MIN_ROWS = 8  # fewer rows give no useful standard error


@dataclass(frozen=True)
class Comparison:
    """The score of one baseline, and by how much the model beats it on the same rows."""

    score: float  # the baseline's mean score
    gain: float  # by how much the model is better: a higher reward, or a lower loss
    gain_stderr: float
    scale: float  # the size of a full gain: how much a reward depends on the row, or else the baseline's loss
    rows: float

    def metrics(self, measure: str, baseline: Baseline) -> Metrics:
        """Return the comparison's numbers under the names that they have in the log."""
        return {f"baselines/{measure}/{baseline}/{name}": value for name, value in asdict(self).items()}
