"""A run's folder: its lock, its saved recipe and its final model. docs/reference/runs.md gives the layout."""

import json
import logging
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from grouptune.core.errors import InputError
from grouptune.core.fields import is_address
from grouptune.core.files import PARTIAL, to_json, write_file
from grouptune.core.redaction import redacted
from grouptune.core.state import STATE_FILE, TrainerState
from grouptune.doctor.readers.recipe_facts import RECIPE_FILE
from grouptune.engine.parallel.workers import Workers
from grouptune.models.loading.fingerprints import Fingerprint
from grouptune.recipe.settings import Recipe
from grouptune.recipe.stored import relocated
from grouptune.runs.checkpoints import FINAL_FOLDER
from grouptune.runs.fingerprints import START, Origin, find_changes, find_origins, is_same
from grouptune.runs.output_paths import require_possible_folder

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
LOCK_FILE = ".lock"
PICTURES = "pictures of "  # begins the key of a digest that older runs lack

# These keys leave the steps already taken as they are, so a resumed run may change them.
FREE_KEYS = {
    "output_dir",
    "run.steps",
    "run.epochs",
    "run.save_every",
    "run.keep_checkpoints",
    "run.keep_best",
    "run.eval_every",
    "run.log_every",
    "run.print_samples",
    "run.report_to",
    "run.project",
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
    "environment.headers",  # a token may change
    "data.train",  # the rows are compared instead, so the files may move
    "data.eval",
    *(f"rewards.{key}" for key in ("timeout", "retries", "concurrency", "per_answer", "memory_mb")),  # of any reward
    *(f"rewards.{key}" for key in ("base_url", "api_key_env")),  # a judge may move
}


def is_run(folder: Path) -> bool:
    return os.path.isfile(folder / RECIPE_FILE)  # which, unlike Path.is_file, takes any impossible name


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
    require_possible_folder(run, "output_dir")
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


@dataclass(frozen=True)
class SavedRun:
    """What a run's RECIPE_FILE holds."""

    path: Path
    recipe: dict[str, Any]
    data_digests: dict[str, str]
    origins: dict[str, Fingerprint]  # by the recipe's key. Older runs have none
    has_plain_prompts: bool

    @classmethod
    def read(cls, run: Path) -> Self:
        file = run / RECIPE_FILE
        try:
            saved = json.loads(file.read_text(encoding="utf-8"))
            if (version := saved["format_version"]) == FORMAT_VERSION:
                origins = {key: Fingerprint(**found) for key, found in saved.get("origins", {}).items()}
                return cls(run, saved["recipe"], saved["data_digests"], origins, saved.get("plain_prompts", False))
        except OSError as error:
            raise InputError(f"{file}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{file} is damaged or was not written by grouptune; choose another output_dir") from None
        raise InputError(f"{file} has format version {version}, which needs a newer grouptune")

    @property
    def settings(self) -> dict[str, Any]:
        """The recipe by its dotted keys. If the whole project has moved, the paths lead to its new place."""
        return dict(_flatten(relocated(self.recipe, self.recipe["output_dir"], self.path.resolve())))


class RunFolder:
    def __init__(self, recipe: Recipe) -> None:
        self.path = Path(recipe.output_dir)
        self.final = self.path / FINAL_FOLDER
        self._settings = redacted(json.loads(to_json(recipe.model_dump())))
        self._flat = dict(_flatten(self._settings))
        self._non_defaults = dict(_flatten(json.loads(to_json(recipe.model_dump(exclude_defaults=True)))))

    def check_settings(self) -> None:
        """Refuse a folder that holds anything but a run of this recipe, on the models and files that it began with."""
        if not is_run(self.path):
            require_possible_folder(self.path, "output_dir")
            names = {file.name for file in self.path.glob("*") if not file.name.startswith(LOCK_FILE)}
            if names - {RECIPE_FILE + PARTIAL}:
                raise InputError(f"output_dir {self.path} is not empty and holds no grouptune run; choose another")
            return
        saved, origins = SavedRun.read(self.path), find_origins(self._flat)
        if self._has_progress():
            self._check_keys(redacted(saved.recipe), self._moved_keys(saved, origins))
        for change in find_changes(self._check_origins(origins), origins):
            log.warning(f"{self.path}: {change}. The steps so far were taken with the old one.")

    def _check_keys(self, saved: dict[str, Any], moved: set[str]) -> None:
        old, new = dict(_flatten(saved)), self._flat
        # A run that is older than a key was trained as that key's default says.
        old |= {
            key: new[key] for key in new.keys() - old.keys() - self._non_defaults.keys() if key.split(".")[0] not in old
        }
        if is_address(old.get("environment.use")) and is_address(new.get("environment.use")):  # a server may move
            old["environment.use"] = new["environment.use"]
        changes = [
            f"{key} was {old.get(key)!r:.80} and is now {new.get(key)!r:.80}"
            for key in sorted(old.keys() | new.keys())
            if old.get(key) != new.get(key)
            and not _is_free(key)
            and key not in moved
            and _relative(old.get(key), saved["output_dir"]) != _relative(new.get(key), self.path)
        ]
        if changes:
            raise InputError(self._mismatch_message("; ".join(changes)))

    def _moved_keys(self, saved: SavedRun, origins: list[Origin]) -> set[str]:
        """The keys that may have another value, because it names the same model or template as before."""
        known = (origin for origin in origins if origin.is_fixed and origin.key in saved.origins)
        keys = {origin.key for origin in known if is_same(saved.origins[origin.key], origin.fingerprint)}
        commit = saved.origins.get(START, Fingerprint()).commit
        return (
            keys | {"model.revision"} if START in keys or (commit and commit == self._flat["model.revision"]) else keys
        )

    def _check_origins(self, origins: list[Origin]) -> dict[str, Fingerprint]:
        """Refuse a changed model or template if anything was saved from the old one. Returns the recorded origins."""
        has_saved = self._has_progress() or any(self.path.glob("checkpoint-*"))
        recorded = SavedRun.read(self.path).origins if has_saved else {}
        for change in find_changes(recorded, origins):
            if change.origin.is_fixed:
                raise InputError(
                    f"{self.path}: {change}. To train with the new one, set another output_dir. "
                    f"To go on with this run, {change.remedy}."
                )
        return recorded

    def check_data(self, digests: dict[str, str]) -> None:
        saved = SavedRun.read(self.path).data_digests if self._has_progress() else digests
        changed = [key for key in sorted(saved.keys() | digests.keys()) if saved.get(key) != digests.get(key)]
        if rows := [key for key in changed if not key.startswith(PICTURES)]:
            raise InputError(self._mismatch_message(f"the rows of {' and '.join(rows)} have changed"))
        if pictures := [key for key in changed if key in saved]:
            raise InputError(self._mismatch_message(f"the {' and the '.join(pictures)} have changed"))

    def picks_another_model(self) -> bool:
        """True if the run's final model was chosen by another `run.keep_best` than the recipe's."""
        return SavedRun.read(self.path).settings.get("run.keep_best") != self._flat["run.keep_best"]

    def record(self, digests: dict[str, str], has_plain_prompts: bool = False) -> None:
        """Call this once the models are loaded: only then is it known what a name on the Hub stands for today."""
        origins = find_origins(self._flat)
        fingerprints = self._check_origins(origins) | {origin.key: origin.fingerprint for origin in origins}
        content = {
            "format_version": FORMAT_VERSION,
            "recipe": self._settings,
            "data_digests": digests,
            "origins": {key: asdict(fingerprint) for key, fingerprint in fingerprints.items()},
            "plain_prompts": has_plain_prompts,
        }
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

    def _mismatch_message(self, difference: str) -> str:
        return (
            f"{self.path} holds a different run: {difference}. Undo the change to resume it, or set another output_dir."
        )


def _is_free(key: str) -> bool:
    """True for one of FREE_KEYS, of any reward, and for any key inside a table that is listed there."""
    return ".".join(re.sub(r"^rewards\.\d+", "rewards", key).split(".")[:2]) in FREE_KEYS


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
