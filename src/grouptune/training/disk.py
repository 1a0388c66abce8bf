"""Works out how much disk a run's checkpoints will take, and refuses a run for which there is no room."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from peft import PeftModel

from grouptune.core.errors import InputError
from grouptune.core.state import TrainerState
from grouptune.engine.engine import TokenEngine
from grouptune.engine.startup.footprint import FP32, optimizer_bytes
from grouptune.runs.checkpoints import checkpoint_count, unfinished_checkpoints
from grouptune.training.settings import RunSettings


@dataclass(frozen=True)
class DiskUse:
    """Holds the size of one checkpoint in bytes, and how many a run has at its fullest and at its end."""

    checkpoint_bytes: int
    most: int
    kept: int

    @property
    def peak_bytes(self) -> int:
        return self.most * self.checkpoint_bytes

    @property
    def kept_bytes(self) -> int:
        return self.kept * self.checkpoint_bytes


def disk_use(engine: TokenEngine, settings: RunSettings, state: TrainerState, present: int = 0) -> DiskUse:
    """Estimate the disk use of a run that goes on from `state`, and has `present` checkpoints already."""
    kept = settings.keep_checkpoints + bool(settings.keep_best)
    saves = _saves_left(state, bool(settings.keep_best), limit=kept + 1)
    # An old checkpoint is deleted only when the new one is whole.
    most = min(present + saves, max(kept, present) + 1)
    return DiskUse(_checkpoint_bytes(engine), most, min(most, kept))


def require_room(run: Path, engine: TokenEngine, settings: RunSettings, state: TrainerState) -> None:
    """Raise InputError if the disk that holds the folder `run` has no room for the checkpoints still to be written."""
    present = checkpoint_count(run)
    use = disk_use(engine, settings, state, present)
    needed = (use.most - present) * use.checkpoint_bytes
    disk = shutil.disk_usage(next(folder for folder in (run.absolute(), *run.absolute().parents) if folder.exists()))
    leftovers = (file for folder in unfinished_checkpoints(run) for file in folder.rglob("*") if file.is_file())
    free = disk.free + sum(file.stat().st_size for file in leftovers)  # the run deletes them as it starts
    if disk.total and needed > free:  # a mounted bucket may give no size
        remedies = ["free some room", "choose an output_dir on another disk"]
        remedies += ["lower run.keep_checkpoints"] * (settings.keep_checkpoints > 1 and use.most > 2)
        remedies += ["train an [adapter]"] * (not isinstance(engine.model, PeftModel))
        raise InputError(
            f"the run needs {needed / 1e9:.1f} GB of disk for checkpoints of {use.checkpoint_bytes / 1e9:.1f} GB each, "
            f"and {run} has {free / 1e9:.1f} GB free. You can {', or '.join(remedies)}"
        )


def _saves_left(state: TrainerState, keeps_best: bool, limit: int) -> int:
    """Count the steps at which a run may still save a checkpoint, up to `limit`. Any evaluation may be the best."""
    done, last = state.global_step, state.max_steps
    steps = {0} if keeps_best and not done else set()
    for every in (last, state.save_steps, *[state.eval_steps] * keeps_best):
        steps.update(range(done - done % every + every, last + 1, every)[:limit])
    return min(len(steps), limit)


def _checkpoint_bytes(engine: TokenEngine) -> int:
    """Return the size of the weights, the optimizer's state and any reference that one checkpoint holds."""
    parameters = list(engine.model.parameters())
    trained = [each for each in parameters if each.requires_grad]
    size = sum(each.numel() for each in trained) * (FP32 + optimizer_bytes(engine.plan.optimizer))
    also_saved = [*trained] if engine.plan.keeps_reference and engine.saves_reference else []
    if not isinstance(engine.model, PeftModel):
        also_saved += [each for each in parameters if not each.requires_grad]
    return round(size + sum(each.numel() * each.element_size() for each in also_saved))
