"""A run's folder as training uses it: its lock, and the checks that it holds this run and no other."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from grouptune.core.errors import InputError
from grouptune.core.fields import is_address
from grouptune.core.files import PARTIAL
from grouptune.core.fingerprints import Fingerprint, Fingerprinter
from grouptune.core.redaction import HIDDEN, redacted
from grouptune.core.state import STATE_FILE, TrainerState
from grouptune.core.tables import dotted_keys, map_texts, texts_in, with_task_names, within_task
from grouptune.runs.checkpoints import FINAL_FOLDER
from grouptune.runs.fingerprints import START, Origin, find_changes, find_origins
from grouptune.runs.lineage import keep_before_replacing, keep_model
from grouptune.runs.output_paths import require_possible_folder
from grouptune.runs.record import RECIPE_FILE, SavedRun, is_run

log = logging.getLogger(__name__)

LOCK_FILE = ".lock"
PICTURES = "pictures of "  # begins the key of the digest of a table's images

# These keys do not affect the steps already taken, so a resumed run may change them.
FREE_KEYS = re.compile(
    r"""output_dir
    | run\.(?!prompts_per_step$).*
    | model\.(device|trust_remote_code) | sampling\.batch_size | images\.cache_gb
    | environment\.(timeout|max_outage|threads|headers) | agent\.(timeout|max_outage)
    | rewards\.\d+\.(timeout|retries|concurrency|per_answer|memory_mb|base_url|api_key_env|sandbox|max_outage)
    | data\.(train|eval)  # the rows are compared instead, so the files may move""",
    re.VERBOSE,
)


def model_source(name: str) -> str:
    """Return the name to load a model by: the final model's folder if `name` is a run, and otherwise `name`."""
    if not is_run(Path(name)):
        return name
    if not (Path(name) / FINAL_FOLDER).is_dir():
        raise InputError(f"model {name}: this run has not finished. Finish it, or name one of its checkpoints.")
    return str(Path(name) / FINAL_FOLDER)


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """Make the folder `run` and hold its lock, or raise InputError if another process holds it."""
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


def has_progress(run: Path) -> bool:
    """Return whether a run has taken a step. If not, it has nothing to lose, and another recipe may use its folder."""
    if (run / FINAL_FOLDER).exists() or any(path.name != "checkpoint-0" for path in run.glob("checkpoint-*")):
        return True
    return (run / STATE_FILE).is_file() and TrainerState.read(run).global_step > 0


class RunFolder:
    """Checks that a recipe's output folder is new or holds the same run, and records the run in it.

    Another process may write in the folder until the lock is held, so repeat the checks under the lock.
    """

    def __init__(self, wanted: SavedRun, fingerprinter: Fingerprinter) -> None:
        self.path, self.final = wanted.path, wanted.path / FINAL_FOLDER
        self._wanted, self._settings, self._fingerprinter = wanted, dotted_keys(wanted.recipe), fingerprinter

    def check_settings(self) -> None:
        """Raise InputError unless the folder is new, or holds a run of this recipe on the same models."""
        if not is_run(self.path):
            require_possible_folder(self.path, "output_dir")
            names = {file.name for file in self.path.glob("*") if not file.name.startswith(LOCK_FILE)}
            if names - {RECIPE_FILE + PARTIAL}:
                raise InputError(f"output_dir {self.path} is not empty and holds no grouptune run; choose another")
            return
        saved, origins = SavedRun.read(self.path), find_origins(self._settings, self._fingerprinter)
        if has_progress(self.path) and (changes := self._changed_keys(saved, origins)):
            raise self._mismatch("; ".join(changes))
        self._require_same_models(origins)

    def check_data(self, digests: dict[str, str]) -> None:
        """Raise InputError if the run in the folder has trained on other rows or images than those of `digests`."""
        saved = SavedRun.read(self.path).data_digests if has_progress(self.path) else digests
        changed = [key for key in sorted(saved.keys() | digests.keys()) if saved.get(key) != digests.get(key)]
        if rows := [key for key in changed if not key.startswith(PICTURES)]:
            raise self._mismatch(f"the rows of {' and '.join(rows)} have changed")
        if pictures := [key for key in changed if key in saved]:
            raise self._mismatch(f"the {' and the '.join(pictures)} have changed")

    def record(self, digests: dict[str, str], has_plain_prompts: bool = False, tools: Sequence[Any] = ()) -> None:
        """Write recipe.json, and preserve copies of the models that this run starts from or is about to replace.

        Call this under the lock, once the models are loaded: only then is it known which revision a Hub id resolves to.
        """
        origins = find_origins(self._settings, self._fingerprinter)
        recorded = self._require_same_models(origins)
        for change in find_changes(recorded, origins):
            log.warning(f"{self.path}: {change}. The steps so far were taken with the old one.")
        for origin in origins:
            keep_model(origin.name, origin.fingerprint)
        keep_before_replacing(self.final, self._fingerprinter)
        record = replace(
            self._wanted,
            data_digests=digests,
            origins=recorded | {origin.key: origin.fingerprint for origin in origins},
            has_plain_prompts=has_plain_prompts,
            tools=list(tools),
        )
        if is_run(self.path) and has_progress(self.path):
            saved = SavedRun.read(self.path)
            record = replace(record, defaults=record.defaults | saved.defaults, ignored=saved.ignored)
        record.write()

    def has_finished(self) -> bool:
        """Return whether the run's log shows that it took all its steps, even if its models have been moved away."""
        state = TrainerState.find(self.path)
        return state is not None and state.global_step == state.max_steps and state.has_ended

    def picks_another_model(self) -> bool:
        """Return whether the recipe's `run.keep_best` differs from the one that chose the run's final model."""
        return bool(SavedRun.read(self.path).settings["run.keep_best"] != self._settings["run.keep_best"])

    def _changed_keys(self, saved: SavedRun, origins: list[Origin]) -> list[str]:
        """Describe each setting that differs from the saved run's and may not change on resuming."""
        new, stored = self._settings, dotted_keys(saved.recipe)
        # A key that is newer than the run counts as having had its default, unless its whole table is absent.
        usual = self._wanted.defaults | saved.defaults
        old = {key: usual[key] for key in new.keys() & usual.keys() if key.split(".")[0] not in stored} | stored
        exempt = self._renamed_models(saved, origins)
        servers = (key for key in new if within_task(key) == "environment.use")  # which may move
        exempt |= {key for key in servers if is_address(old.get(key)) and is_address(new[key])}
        before, now = ([task["name"] for task in run.recipe.get("tasks", ())] for run in (saved, self._wanted))
        if before != now:
            return [f"its tasks were {', '.join(before) or 'none'} and are now {', '.join(now) or 'none'}"]
        return [
            f"{with_task_names(key, now)} was {old.get(key)!r:.80} and is now {new.get(key)!r:.80}"
            for key in sorted((old.keys() | new.keys()) - exempt)
            if not FREE_KEYS.fullmatch(within_task(key)) and not self._is_unchanged(key, old.get(key), saved)
        ]

    def _is_unchanged(self, key: str, old: Any, saved: SavedRun) -> bool:
        """Compare a key's stored value with the recipe's, allowing for hidden secrets and for a moved project."""
        old_texts, moved_texts = dict(texts_in(old, key)), dict(texts_in(saved.settings.get(key), key))

        def as_stored(place: str, text: str) -> str:
            before = old_texts.get(place, text)
            if place in saved.hidden:
                is_alike = bool(re.fullmatch(".*".join(map(re.escape, before.split(HIDDEN))), text, re.DOTALL))
            else:
                is_alike = text == moved_texts.get(place)
            return before if is_alike or before == redacted(text) else text

        return bool(map_texts(as_stored, self._settings.get(key), key) == old)

    def _renamed_models(self, saved: SavedRun, origins: list[Origin]) -> set[str]:
        """Return the keys whose value may differ from the saved run's, as they still name the same model or
        template."""
        known = (origin for origin in origins if origin.is_fixed and origin.key in saved.origins)
        keys = {origin.key for origin in known if not saved.origins[origin.key].changes(origin.fingerprint)}
        commit = saved.origins.get(START, Fingerprint()).commit
        is_same_start = START in keys or (commit and commit == self._settings["model.revision"])
        return keys | {"model.revision"} if is_same_start else keys

    def _require_same_models(self, origins: list[Origin]) -> dict[str, Fingerprint]:
        """Return the recorded fingerprints, or raise InputError if a model has changed since a checkpoint was saved."""
        has_saved = has_progress(self.path) or any(self.path.glob("checkpoint-*"))
        recorded = SavedRun.read(self.path).origins if has_saved else {}
        for change in find_changes(recorded, origins):
            if change.origin.is_fixed:
                raise InputError(
                    f"{self.path}: {change}. To train with the new one, set another output_dir. "
                    f"To go on with this run, {change.remedy}."
                )
        return recorded

    def _mismatch(self, difference: str) -> InputError:
        return InputError(
            f"{self.path} holds a different run: {difference}. Undo the change to resume it, or set another output_dir."
        )
