"""A run's folder: its lock, its saved recipe and its final model. docs/runs.md gives the layout."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from grouptune.distributed.workers import Workers
from grouptune.errors import InputError
from grouptune.recipe.fields import is_address
from grouptune.recipe.settings import Recipe
from grouptune.redaction import redacted
from grouptune.runlog.files import PARTIAL, to_json, write_file
from grouptune.runlog.recipe_facts import RECIPE_FILE
from grouptune.runlog.state import STATE_FILE, TrainerState

FORMAT_VERSION = 1
LOCK_FILE = ".lock"
FINAL_FOLDER = "final"

# These keys leave the steps already taken as they are, so a resumed run may change them.
FREE_KEYS = {
    "output_dir",
    "run.steps",
    "run.epochs",
    "run.save_every",
    "run.keep_checkpoints",
    "run.eval_every",
    "run.log_every",
    "run.print_samples",
    "run.stop_on",
    "run.diagnostics",
    "run.activation_checkpointing",
    "run.token_budget",
    "run.shard",
    "model.device",
    "model.trust_remote_code",
    "sampling.batch_size",
    "images.cache_gb",
    "environment.timeout",
    "environment.max_outage",
    "environment.threads",
    "data.train",  # the rows are compared instead, so the files may move
    "data.eval",
}


def is_run(folder: Path) -> bool:
    return (folder / RECIPE_FILE).is_file()


def model_source(name: str) -> str:
    """The name to load a model from: the final model's folder if `name` is an earlier run, else `name`."""
    if not is_run(Path(name)):
        return name
    if not (Path(name) / FINAL_FOLDER).is_dir():
        raise InputError(f"model {name}: this run has not finished. Finish it, or name one of its checkpoints.")
    return str(Path(name) / FINAL_FOLDER)


@contextmanager
def locked(run: Path, workers: Workers) -> Iterator[None]:
    with workers.enter_on_rank_zero(lambda: _locked(run)):
        if workers.count > 1:
            _require_shared(run, workers)
        yield


def _require_shared(run: Path, workers: Workers) -> None:
    """Refuse a folder in which a worker cannot see a new file of rank 0's. A copy of the folder has all older ones."""
    marker = workers.on_rank_zero(lambda: run.absolute() / f"{LOCK_FILE}-{uuid.uuid4().hex}")
    workers.on_rank_zero(marker.touch)
    # Listing a folder makes NFS look again. Workers read by their own path, and write by rank 0's.
    sees = workers.gather(all(place.is_dir() and marker.name in os.listdir(place) for place in (run, marker.parent)))
    workers.on_rank_zero(marker.unlink)
    if not all(sees):
        raise InputError(
            f"output_dir {marker.parent} must be on a file system that all machines share, at the same path: "
            f"worker {sees.index(False)} does not see it"
        )


@contextmanager
def _locked(run: Path) -> Iterator[None]:
    lock = FileLock(run / LOCK_FILE)
    try:
        run.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"output_dir {run} is in use by a run that is still going") from None
    except OSError as error:
        raise InputError(f"output_dir {run}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


class RunFolder:
    def __init__(self, recipe: Recipe) -> None:
        self.path = Path(recipe.output_dir)
        self.final = self.path / FINAL_FOLDER
        self._settings = redacted(json.loads(to_json(recipe.model_dump())))
        self._non_defaults = dict(_flatten(json.loads(to_json(recipe.model_dump(exclude_defaults=True)))))

    def check_settings(self) -> None:
        """Refuse a folder that holds anything but a run of this recipe."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"output_dir {self.path} is a file")
        if not is_run(self.path):
            names = {file.name for file in self.path.glob("*") if not file.name.startswith(LOCK_FILE)}
            if names - {RECIPE_FILE + PARTIAL}:
                raise InputError(f"output_dir {self.path} is not empty and holds no grouptune run; choose another")
            return
        saved = redacted(self._saved()["recipe"])
        if not self._has_progress():
            return
        old, new = dict(_flatten(saved)), dict(_flatten(self._settings))
        # A run that is older than a key was trained as that key's default says.
        old |= {
            key: new[key] for key in new.keys() - old.keys() - self._non_defaults.keys() if key.split(".")[0] not in old
        }
        if is_address(old.get("environment.use")) and is_address(new.get("environment.use")):  # a server may move
            old["environment.use"] = new["environment.use"]
        changes = [
            f"{key} was {old.get(key)!r:.80} and is now {new.get(key)!r:.80}"
            for key in sorted((old.keys() | new.keys()) - FREE_KEYS)
            if old.get(key) != new.get(key)
            and _relative(old.get(key), saved["output_dir"]) != _relative(new.get(key), self.path)
        ]
        if changes:
            raise InputError(self._mismatch_message("; ".join(changes)))

    def check_data(self, digests: dict[str, str]) -> None:
        saved = self._saved()["data_digests"] if self._has_progress() else digests
        if changed := [key for key in sorted(saved.keys() | digests.keys()) if saved.get(key) != digests.get(key)]:
            raise InputError(self._mismatch_message(f"the rows of {' and '.join(changed)} have changed"))

    def record(self, digests: dict[str, str]) -> None:
        content = {"format_version": FORMAT_VERSION, "recipe": self._settings, "data_digests": digests}
        write_file(self.path / RECIPE_FILE, to_json(content, indent=2) + "\n")

    def has_finished(self) -> bool:
        """True if the run's log shows that it finished. The log remains when the models have been moved away."""
        state = TrainerState.read(self.path) if (self.path / STATE_FILE).is_file() else None
        if state is None or state.global_step != state.max_steps:
            return False
        return any("train_runtime" in row for row in state.log_history)  # which follows the last checkpoint

    def _has_progress(self) -> bool:
        """True if the run has taken a step. One that has not has nothing to lose, and may take a corrected recipe."""
        if self.final.exists() or any(path.name != "checkpoint-0" for path in self.path.glob("checkpoint-*")):
            return True
        return (self.path / STATE_FILE).is_file() and TrainerState.read(self.path).global_step > 0

    def _saved(self) -> dict[str, Any]:
        file = self.path / RECIPE_FILE
        try:
            saved: dict[str, Any] = json.loads(file.read_text(encoding="utf-8"))
            version = saved["format_version"]
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{file} is damaged or was not written by grouptune; choose another output_dir") from None
        if version != FORMAT_VERSION:
            raise InputError(f"{file} has format version {version}, which needs a newer grouptune")
        return saved

    def _mismatch_message(self, difference: str) -> str:
        return (
            f"{self.path} holds a different run: {difference}. Undo the change to resume it, or set another output_dir."
        )


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and key == "rewards":
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flatten(item, f"{key}.{name}" if key else name)
    else:
        yield key, value


def _relative(value: Any, run: str | Path) -> Any:
    """An absolute path made relative to `run`, so that it compares equal after the whole project has moved."""
    return os.path.relpath(value, run) if isinstance(value, str) and os.path.isabs(value) else value
