"""What a run is built on: the models and files that its recipe names, and whether they have changed since."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from grouptune.core.errors import InputError
from grouptune.models.loading.fingerprints import Fingerprint, hash_value, model_fingerprint
from grouptune.models.loading.pretrained import read_chat_template
from grouptune.models.loading.sources import Source
from grouptune.runs.checkpoints import FINAL_FOLDER

Settings = Mapping[str, Any]  # a saved recipe by its dotted keys, such as "rewards.0.model"

START, TEMPLATE = "model.name", "model.chat_template"
SECOND_MODELS = {"preference.reference": "the reference", "distillation.teacher": "the teacher"}
NOT_ORIGINS = ("output_dir", "data.train", "data.eval")  # the rows themselves are compared
FILE_BYTES = 2**26  # a file of the user's is known by its size and this much of its start


@dataclass(frozen=True)
class Origin:
    key: str
    name: str
    role: str
    fingerprint: Fingerprint
    is_fixed: bool = True  # else it is the user's code, or a file for it, which may be mended in mid-run


@dataclass(frozen=True)
class Change:
    origin: Origin
    recorded: Fingerprint

    def __str__(self) -> str:
        origin = self.origin
        parts = "" if "content" in self.recorded.parts else f", in its {self.recorded.changes(origin.fingerprint)}"
        return f"{origin.role} {origin.name} ({origin.key}) has changed since the run began{parts}"

    @property
    def remedy(self) -> str:
        """How to get back what the run was built on."""
        origin = self.origin
        if origin.key == START and self.recorded.commit:
            return f'set model.revision = "{self.recorded.commit}"'
        if self.recorded.commit:
            return f"download its revision {self.recorded.commit}, and set {origin.key} to that folder"
        # An earlier stage that was extended may still have the model that it had ended with.
        for checkpoint in sorted(Path(origin.name).glob("checkpoint-*")):
            if is_same(self.recorded, model_fingerprint(Source(str(checkpoint)))):
                return f"set {origin.key} to {checkpoint}, which is the old one"
        return f"restore it, or set {origin.key} to a copy of the old one"


def find_origins(settings: Settings) -> list[Origin]:
    """The recipe's models and files as they are now. One that is not on this machine is left out."""
    return [origin for origin in _origins(settings) if origin.fingerprint.parts]


def find_changes(recorded: Mapping[str, Fingerprint], origins: list[Origin]) -> list[Change]:
    return [
        Change(origin, recorded[origin.key])
        for origin in origins
        if origin.key in recorded and recorded[origin.key].changes(origin.fingerprint)
    ]


def is_same(recorded: Fingerprint, now: Fingerprint) -> bool:
    return bool(now.parts) and not recorded.changes(now)


def _origins(settings: Settings) -> Iterator[Origin]:
    for key, name in settings.items():
        if not isinstance(name, str) or key in NOT_ORIGINS:
            continue
        if key == START:
            found = _model(name, settings.get("model.revision"))
            role = "the starting model" + " and KL reference" * bool(settings.get("objective.beta"))
            yield Origin(key, name, role, found.without(["chat template"] if settings.get(TEMPLATE) else []))
        elif key in SECOND_MODELS:
            found = _model(name, settings.get("model.revision") if name == settings[START] else None)
            yield Origin(key, name, SECOND_MODELS[key], found.without(["chat template", "stop tokens"]))
        elif key == TEMPLATE:
            yield Origin(key, name, "the chat template", _template(name))
        elif key.startswith("rewards.") and key.endswith(".model") and settings.get(f"{key[:-6]}.use") == "model":
            yield Origin(key, name, "the reward model", _model(name))
        elif os.path.isabs(name):
            file = name.rpartition(":")[0] if ".py:" in name else name
            yield Origin(key, file, "the file", _file(file), is_fixed=False)


def _model(name: str, revision: str | None = None) -> Fingerprint:
    final = os.path.join(name, FINAL_FOLDER)
    is_run = os.path.isabs(name) and os.path.isdir(final)
    return model_fingerprint(Source.of(final if is_run else name, {"revision": revision}))


def _template(name: str) -> Fingerprint:
    try:
        return Fingerprint({"content": hash_value(read_chat_template(name, local_files_only=True))})
    except InputError:
        return Fingerprint()


def _file(path: str) -> Fingerprint:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return Fingerprint()
    with open(path, "rb") as file:
        return Fingerprint({"content": f"{os.path.getsize(path)}-{xxhash.xxh3_64_hexdigest(file.read(FILE_BYTES))}"})
