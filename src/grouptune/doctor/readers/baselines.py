"""Read the comparisons with input-blind baselines back from a run's log."""

import re
from dataclasses import fields

from grouptune.core.baselines import Comparison
from grouptune.doctor.readers.trainer_state import RunLog

_GAIN = re.compile(r"(eval_baselines/(.+)/(shuffled_images|shuffled_prompts|constant_answer)/)gain", re.DOTALL)


def final_comparisons(log: RunLog) -> dict[tuple[str, str], Comparison]:
    """Return the comparisons with baselines that were logged at a run's last step, by measure and baseline."""
    found = {}
    for match in filter(None, map(_GAIN.fullmatch, log.metrics)):
        curves = [log[match[1] + field.name].between(log.steps, log.steps) for field in fields(Comparison)]
        if all(curves):
            found[match[2], match[3]] = Comparison(*(curve.mean for curve in curves))
    return found
