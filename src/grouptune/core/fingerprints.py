"""Defines fingerprints: hashes of a model or a file that show later whether it has changed."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

BASE_FILE = "base_fingerprint.json"  # in an adapter's folder
KEPT_PREFIX = "kept-"


def is_inner_model(folder: Path) -> bool:
    """Return whether a folder is named like a model inside a run: the final one, a checkpoint or a kept copy."""
    return folder.name == "final" or folder.name.startswith(("checkpoint-", KEPT_PREFIX))


@dataclass(frozen=True)
class Fingerprint:
    """A hash for each part of a model, such as its weights and its config. A part that is unknown is left out."""

    parts: dict[str, str] = field(default_factory=dict)  # by the part's name as messages show it
    commit: str | None = None  # of a model from the Hub

    def changes(self, now: "Fingerprint") -> str:
        """Name the parts that differ in a later fingerprint, as in "weights and config". Return "" if none does."""
        return " and ".join(name for name, digest in self.parts.items() if now.parts.get(name, digest) != digest)

    def without(self, names: Collection[str]) -> "Fingerprint":
        """Return a copy of the fingerprint without the named parts."""
        return replace(self, parts={name: digest for name, digest in self.parts.items() if name not in names})

    def kept_folder(self, model: str | Path) -> Path:
        """Return the folder in which a run keeps a copy of the weights with this fingerprint, once saved at `model`."""
        run = Path(model).parent if is_inner_model(Path(model)) else Path(model)  # a script saves in the run's folder
        return run / f"{KEPT_PREFIX}{self.parts.get('weights')}"


class Fingerprinter(NamedTuple):
    """The functions that fingerprint models and chat templates, for code that cannot import the model libraries."""

    model: Callable[[str, str | None], Fingerprint]  # takes a name and a revision
    chat_template: Callable[[str], Fingerprint]
