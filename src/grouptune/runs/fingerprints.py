"""Fingerprint the models and files that a recipe names, to detect whether they changed since its run began."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from grouptune.core.fingerprints import Fingerprint, Fingerprinter
from grouptune.core.tables import texts_in, within_task
from grouptune.runs.checkpoints import FINAL_FOLDER

START, TEMPLATE = "model.name", "model.chat_template"
SECOND_MODELS = {"preference.reference": "the reference", "distillation.teacher": "the teacher"}
NOT_ORIGINS = re.compile(r"output_dir|data\.(train|eval)(\.\d+)?")  # the rows themselves are compared
FILE_BYTES = 2**26  # a file of the user's is known by its size and this much of its start


@dataclass(frozen=True)
class Origin:
    """A model or a file that a recipe names, with its present fingerprint."""

    key: str
    name: str
    role: str
    fingerprint: Fingerprint
    is_fixed: bool = True  # a change is refused. False for the user's code and its files, which may be fixed mid-run


@dataclass(frozen=True)
class Change:
    """A model or a file whose fingerprint differs from the one that a run recorded."""

    origin: Origin
    recorded: Fingerprint

    def __str__(self) -> str:
        origin = self.origin
        parts = "" if "content" in self.recorded.parts else f", in its {self.recorded.changes(origin.fingerprint)}"
        return f"{origin.role} {origin.name} ({origin.key}) has changed since the run began{parts}"

    @property
    def remedy(self) -> str:
        """The advice on how to get back the model or file that the run began with."""
        key, commit = self.origin.key, self.recorded.commit
        if key == START and commit:
            return f'set model.revision = "{commit}"'
        if commit:
            return f"download its revision {commit}, and set {key} to that folder"
        if (kept := self.recorded.kept_folder(model_folder(self.origin.name))).is_dir():
            return f"set {key} to {kept}, which is the old one"
        return f"restore it, or set {key} to a copy of the old one"


def model_folder(name: str | Path) -> Path:
    """Return the final model's folder if `name` is the absolute path of a finished run, and otherwise `name`."""
    final = Path(name, FINAL_FOLDER)
    return final if os.path.isabs(name) and os.path.isdir(final) else Path(name)


def find_changes(recorded: Mapping[str, Fingerprint], origins: list[Origin]) -> list[Change]:
    """Return a change for each model or file whose fingerprint differs from the recorded one."""
    return [
        Change(origin, recorded[origin.key])
        for origin in origins
        if origin.key in recorded and recorded[origin.key].changes(origin.fingerprint)
    ]


def find_origins(settings: Mapping[str, Any], fingerprinter: Fingerprinter) -> list[Origin]:
    """Fingerprint the models and files that a recipe's dotted keys name, except those not on this machine."""
    return [origin for origin in _origins(settings, fingerprinter) if origin.fingerprint.parts]


def _origins(settings: Mapping[str, Any], fingerprinter: Fingerprinter) -> Iterator[Origin]:
    def model(name: str, is_start: bool = False) -> Fingerprint:
        folder = str(model_folder(name)) if os.path.isabs(name) else name
        return fingerprinter.model(folder, settings.get("model.revision") if is_start else None)

    for key, name in texts_in(dict(settings)):
        if key == START:
            role = "the starting model" + " and KL reference" * bool(settings.get("objective.beta"))
            yield Origin(key, name, role, model(name, True).without(["chat template"] * bool(settings.get(TEMPLATE))))
        elif key in SECOND_MODELS:
            found = model(name, name == settings[START]).without(["chat template", "stop tokens"])
            yield Origin(key, name, SECOND_MODELS[key], found)
        elif key == TEMPLATE:
            yield Origin(key, name, "the chat template", fingerprinter.chat_template(name))
        elif (
            re.fullmatch(r"rewards\.\d+\.model", within_task(key))
            and settings[key.replace(".model", ".use")] == "model"
        ):
            yield Origin(key, name, "the reward model", model(name))
        elif os.path.isabs(name) and not NOT_ORIGINS.fullmatch(within_task(key)):
            file = name.rpartition(":")[0] if ".py:" in name else name
            yield Origin(key, file, "the file", _file_fingerprint(file), is_fixed=False)


def _file_fingerprint(path: str) -> Fingerprint:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return Fingerprint()
    with open(path, "rb") as file:
        return Fingerprint({"content": f"{os.path.getsize(path)}-{xxhash.xxh3_64_hexdigest(file.read(FILE_BYTES))}"})
