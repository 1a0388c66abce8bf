"""The fingerprint of a model or a file, which shows later whether its name still stands for the same thing."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

BASE_FILE = "base_fingerprint.json"  # in an adapter's folder
KEPT_PREFIX = "kept-"


def is_inner_model(folder: Path) -> bool:
    """Return whether `folder` is named like a run's final model, one of its checkpoints or a model that it kept."""
    return folder.name == "final" or folder.name.startswith(("checkpoint-", KEPT_PREFIX))


@dataclass(frozen=True)
class Fingerprint:
    """A hash for each part of a model, such as its weights and its config. A part that is unknown is left out."""

    parts: dict[str, str] = field(default_factory=dict)  # by their names in messages
    commit: str | None = None  # of a model from the Hub

    def changes(self, now: "Fingerprint") -> str:
        """Name the parts that both fingerprints have and that differ, as in "weights and config", or return ""."""
        return " and ".join(name for name, digest in self.parts.items() if now.parts.get(name, digest) != digest)

    def without(self, names: Collection[str]) -> "Fingerprint":
        """Return a copy that lacks the named parts."""
        return replace(self, parts={name: digest for name, digest in self.parts.items() if name not in names})

    def kept_folder(self, model: str | Path) -> Path:
        """Return where the weights with this fingerprint are kept, which were saved in the folder `model`."""
        run = Path(model).parent if is_inner_model(Path(model)) else Path(model)  # a script saves in its run's folder
        return run / f"{KEPT_PREFIX}{self.parts.get('weights')}"


class Fingerprinter(NamedTuple):
    """The functions that fingerprint models and chat templates, for code that cannot import the model libraries."""

    model: Callable[[str, str | None], Fingerprint]  # takes a name and a revision
    chat_template: Callable[[str], Fingerprint]
