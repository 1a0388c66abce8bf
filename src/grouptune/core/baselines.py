"""How a model's held-out score compares with baselines that ignore the input, and the names of that in the log."""

from dataclasses import asdict, dataclass
from typing import Literal

from grouptune.core.state import Metrics

Baseline = Literal["shuffled_images", "shuffled_prompts", "constant_answer"]
LOSS = "loss"  # the measure of a supervised run, where others have a reward's name
MIN_ROWS = 8  # fewer say too little about the noise


@dataclass(frozen=True)
class Comparison:
    """One measure of the model beside one baseline, on the same rows."""

    score: float  # the baseline's
    gain: float  # by how much the model is better: a higher reward, or a lower loss
    gain_stderr: float
    scale: float  # what the gain is judged against: the most that these answers could gain, or else the loss
    rows: float

    def metrics(self, measure: str, baseline: Baseline) -> Metrics:
        return {f"baselines/{measure}/{baseline}/{name}": value for name, value in asdict(self).items()}
