"""A run's model folders: the final one, and checkpoints, which also hold all that a resumed run needs."""

import fnmatch
import json
import logging
import math
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grouptune.core.errors import InputError, suggestion
from grouptune.core.files import PARTIAL, checksum, remove_folder, to_json
from grouptune.core.fingerprints import BASE_FILE
from grouptune.core.state import STATE_FILE, TrainerState
from grouptune.runs.migrations import FORMAT_VERSION, upgraded

log = logging.getLogger(__name__)

FINAL_FOLDER = "final"
ENGINE_FILE = "engine.json"
PROGRESS_FILE = "progress.json"
WEIGHT_FILES = "*model*.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    """Describes a saved model folder of a run, after its files have passed the check for damage."""

    path: Path
    step: int
    token_budget: int
    start_digest: str  # of the weights that the run began with
    stopped_by: str | None  # the finding that ended the run here
    keeps_best: bool  # the run ends with its best model, and not with its last
    supersedes: list[str]  # checksums of the weights that a script had already saved in the run's folder


def checkpoint_path(run: Path, step: int) -> Path:
    """Return the folder in which a run saves the checkpoint of a step."""
    return run / f"checkpoint-{step}"


def write_manifest(folder: Path, **facts: Any) -> None:
    """Write a model folder's engine.json, with the given facts and each file's checksum for detecting damage."""
    sizes = {str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
    sizes.pop(BASE_FILE, None)  # which the user may delete
    sizes.pop(ENGINE_FILE, None)  # that of the checkpoint from which this folder was copied
    manifest = {
        "format_version": FORMAT_VERSION,
        **facts,
        "supersedes": [checksum(file) for file in folder.parent.glob(WEIGHT_FILES)],
        "files": sizes,
        "checksums": {name: checksum(folder / name) for name in sizes},
    }
    (folder / ENGINE_FILE).write_text(to_json(manifest, indent=1))


def write_progress(folder: Path, progress: Mapping[str, Any]) -> None:
    """Write the training loop's own state into a checkpoint's folder."""
    (folder / PROGRESS_FILE).write_text(json.dumps({"format_version": FORMAT_VERSION, **progress}))


def read_progress(folder: Path) -> dict[str, Any]:
    """Read the training loop's own state from a checkpoint's folder, in the present format."""
    return upgraded("progress", json.loads((folder / PROGRESS_FILE).read_bytes()), folder)


def open_checkpoint(folder: Path, watched: str = "*") -> Checkpoint | None:
    """Return the checkpoint in `folder`, or warn and return None if a file that matches `watched` is damaged."""
    try:
        stored = json.loads((folder / ENGINE_FILE).read_bytes())
        problem: str | None = f"{STATE_FILE} cannot be read"
        if state := TrainerState.find(folder):
            manifest = upgraded("manifest", stored, folder)
            if not (problem := _find_damage(folder, manifest, watched)):
                facts = ("token_budget", "start_digest", "stopped_by", "keeps_best", "supersedes")
                return Checkpoint(folder, state.global_step, **{name: manifest[name] for name in facts})
    except InputError:  # a newer format, which is no damage
        raise
    except FileNotFoundError as error:
        problem = f"{Path(error.filename).name} is missing"
    except (ValueError, KeyError, TypeError, AttributeError):
        problem = f"{ENGINE_FILE} cannot be read"
    log.warning(f"{folder} is damaged ({problem}), so it is passed over.")
    return None


def recorded_defaults(checkpoints: Iterable[Path]) -> dict[str, Any]:
    """Return the defaults that the run of these checkpoints began with, by dotted key, without reading any weights."""
    for folder in checkpoints:
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # opening it will name the damage
            return dict(upgraded("manifest", json.loads((folder / ENGINE_FILE).read_bytes()), folder)["defaults"])
    return {}


def _find_damage(folder: Path, manifest: dict[str, Any], watched: str) -> str | None:
    for name in fnmatch.filter(manifest["files"], watched):
        if (folder / name).stat().st_size != manifest["files"][name]:
            return f"{name} has the wrong size"
        if (recorded := manifest["checksums"][name]) and checksum(folder / name) != recorded:
            return f"{name} has changed"
    return None


def final_model(folder: Path) -> Checkpoint | None:
    """Return the final model in `folder`, or None. Only its weights are verified, as users may edit its configs."""
    return open_checkpoint(folder, "*.safetensors") if folder.is_dir() else None


def latest_checkpoint(run: Path) -> Checkpoint | None:
    """Return the run's newest checkpoint that is whole, or None if it has none."""
    opened = (open_checkpoint(checkpoint_path(run, step)) for step in reversed(_checkpoint_steps(run)))
    return next(filter(None, opened), None)


def newest_model(run: Path) -> str | None:
    """Return the folder of a run's latest resulting model, or None if the run has no intact checkpoint.

    That is a recipe's final model, or the model that a script saved in `run` itself, unless the run has saved a
    checkpoint since. Otherwise it is the last checkpoint, or the best one if the run ended by loading that. Only what
    the run recorded counts, never the files' times, so a copy of the folder gives the same answer.
    """
    final, last = final_model(run / FINAL_FOLDER), latest_checkpoint(run)
    if last is None or (final and final.step >= last.step):
        return str(final.path) if final else None
    if any(checksum(file) not in last.supersedes for file in run.glob(WEIGHT_FILES)):
        return str(run)
    state = TrainerState.find(run) if last.keeps_best else None
    if state and state.best_global_step is not None and state.has_ended:
        best = checkpoint_path(run, state.best_global_step)
        return str(best if best.is_dir() and open_checkpoint(best) else last.path)
    return str(last.path)


def best_saved_step(state: TrainerState, run: Path, metric: str, higher_is_better: bool) -> tuple[int, float] | None:
    """Return the step and score of the best logged evaluation whose checkpoint the run still has, if there is one."""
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


def copy_model(source: Path, target: Path) -> None:
    """Copy a saved model without its training state. The weights become hard links, which take no room."""
    shutil.copytree(source, target, ignore=_not_of_model, copy_function=_link_or_copy, dirs_exist_ok=True)


def _not_of_model(folder: str, names: list[str]) -> set[str]:
    inner = {name for name in names if os.path.isdir(os.path.join(folder, name))}
    inner -= {"additional_chat_templates", *fnmatch.filter(names, "*tokenizer*")}  # a processor saves these
    return inner | shutil.ignore_patterns(PROGRESS_FILE, "optimizer*", "reference*", ".*", "*.html")(folder, names)


def _link_or_copy(source: str, target: str) -> None:
    if source.endswith(".safetensors"):  # the small files are copied, because users edit them in place
        with suppress(OSError):
            return os.link(source, target)
    shutil.copy(source, target)


def keep_added_files(old: Path, new: Path) -> None:
    """Copy the files that the user added to the model folder `old`, such as a model card, into its replacement."""
    for path in old.glob("*"):
        if not (new / path.name).exists() and not path.match("model*.safetensors*"):
            (shutil.copytree if path.is_dir() else shutil.copy)(path, new / path.name)


def prune(run: Path, newest: int, keep: int, spared: int | None) -> None:
    """Delete all but the last `keep` checkpoints up to the step `newest`, and never that of the step `spared`."""
    for step in [step for step in _checkpoint_steps(run) if step <= newest][:-keep]:
        if step != spared:
            remove_folder(checkpoint_path(run, step))
    remove_unfinished(run)


def unfinished_checkpoints(run: Path) -> list[Path]:
    """Return the folders that a run was writing or deleting when it was killed."""
    return list(run.glob(f"checkpoint-*{PARTIAL}"))


def remove_unfinished(run: Path) -> None:
    """Delete what a killed run has left of a checkpoint. Only the holder of the run's lock may call this."""
    for leftover in unfinished_checkpoints(run):
        shutil.rmtree(leftover)


def checkpoint_count(run: Path) -> int:
    """Return how many checkpoints a run's folder holds, whole or not."""
    return len(_checkpoint_steps(run))


def _checkpoint_steps(run: Path) -> list[int]:
    numbers = (path.name.removeprefix("checkpoint-") for path in run.glob("checkpoint-*"))
    return sorted(int(number) for number in numbers if number.isdigit())
