"""Which step of a resumed run is the best so far, since `run.keep_best` may be new or name another metric."""

import logging
import math
from pathlib import Path

from grouptune.core.errors import InputError, suggestion
from grouptune.core.state import TrainerState
from grouptune.runs.checkpoints import checkpoint_path, open_checkpoint

log = logging.getLogger(__name__)


def best_saved_step(state: TrainerState, run: Path, metric: str, higher_is_better: bool) -> tuple[int, float] | None:
    """The step and score of the best evaluation in `state` of which `run` still has a whole checkpoint."""
    logged = {name for row in state.log_history for name in row if name.startswith("eval_")}
    if logged and metric not in logged:
        raise InputError(f"run.keep_best: evaluation has no metric {metric!r}. {suggestion(metric, sorted(logged))}")
    scores = {int(row["step"]): row[metric] for row in state.log_history if row.get(metric) is not None}
    sign = -1 if higher_is_better else 1
    ranked = sorted((step for step in scores if math.isfinite(scores[step])), key=lambda step: sign * scores[step])
    if not ranked:
        return None
    saved = (step for step in ranked if (path := checkpoint_path(run, step)).is_dir() and open_checkpoint(path))
    if (best := next(saved, None)) != ranked[0]:
        log.warning(f"Step {ranked[0]} had the best {metric} so far, but has no checkpoint, so it cannot be kept.")
    return None if best is None else (best, scores[best])
