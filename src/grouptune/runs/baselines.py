"""How a model's held-out score compares with baselines that ignore the input, and the names of that in the log."""

import re
from dataclasses import asdict, dataclass, fields
from typing import Literal

from grouptune.doctor.readers.trainer_state import RunLog
from grouptune.runs.state import Metrics

Baseline = Literal["shuffled_images", "shuffled_prompts", "constant_answer"]
LOSS = "loss"  # the measure of a supervised run, where others have a reward's name
MIN_ROWS = 8  # fewer say too little about the noise

_GAIN = re.compile(r"(eval_baselines/(.+)/(shuffled_images|shuffled_prompts|constant_answer)/)gain", re.DOTALL)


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


def final_comparisons(log: RunLog) -> dict[tuple[str, str], Comparison]:
    """Those of the log's last step, by measure and baseline. A run that was extended has outgrown earlier ones."""
    found = {}
    for match in filter(None, map(_GAIN.fullmatch, log.metrics)):
        curves = [log[match[1] + field.name].between(log.steps, log.steps) for field in fields(Comparison)]
        if all(curves):
            found[match[2], match[3]] = Comparison(*(curve.mean for curve in curves))
    return found
