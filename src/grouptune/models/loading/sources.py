"""Locates a model's files, in a folder or on the Hub, and explains a failure to load them."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors import SafetensorError
from transformers import PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME, HF_MODULES_CACHE, SAFE_WEIGHTS_NAME, cached_file

from grouptune.core.errors import InputError, cache_fault, causes, first_line
from grouptune.core.fingerprints import BASE_FILE, Fingerprint

PLACE_KEYS = ("revision", "subfolder")  # these belong to one repository
ACCESS_KEYS = ("token", "cache_dir", "local_files_only", "force_download", "proxies")  # these suit any repository
STOP_TEXTS = "stop_texts"  # a key of an export's generation config, which only grouptune reads
LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
NO_PICKLES = "Pickled weights (.bin) can run code, so they are never loaded: save them again as safetensors."


@dataclass(frozen=True)
class Source:
    """A model's folder or Hub repository, with the options that select its revision and give access to it."""

    name: str
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)  # for `from_pretrained`. May hold a token

    @classmethod
    def of(cls, name: str, options: Mapping[str, Any]) -> "Source":
        """Make a source from any `from_pretrained` arguments, keeping those that locate files or give access."""
        own = {key: options[key] for key in (*PLACE_KEYS, *ACCESS_KEYS) if options.get(key) is not None}
        if own.get("subfolder") and Path(name).is_dir():
            name = str(Path(name, own.pop("subfolder")))
        return cls(name, own)

    def offline(self) -> "Source":
        """Return this source restricted to the files that are on this machine."""
        return Source(self.name, {**self.options, "local_files_only": True, "force_download": False})

    def file(self, name: str) -> Path | None:
        """Return the local path of one of the model's files, downloading it if needed, or None if it is absent."""
        with as_input_errors(f"model {self.name}"):
            path = cached_file(
                self.name,
                name,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
                _raise_exceptions_for_gated_repo=False,  # loading raises that, unless the cache has the model
                **self.options,
            )
        return Path(path) if path else None

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the content of one of the model's JSON files, which is empty if the file is absent."""
        with as_input_errors(f"model {self.name}"):
            return json.loads(file.read_bytes()) if (file := self.file(name)) else {}

    def stop_texts(self) -> list[str]:
        """Return the strings at which the model's run ended an answer, if this is an export that noted any."""
        return self.read_json(GENERATION_CONFIG_NAME).get(STOP_TEXTS, [])

    def base(self) -> "Source | None":
        """Return the source of this adapter's base model at the recorded revision, or None if it is no adapter."""
        if not (file := self.file(CONFIG_NAME)):
            return None
        config = self.read_json(CONFIG_NAME)
        if not (name := config.get("base_model_name_or_path")):
            raise InputError(
                f"adapter {self.name}: its base model was never saved. Save that, and name it in {CONFIG_NAME}"
            )
        with suppress(OSError, ValueError, TypeError, AttributeError):  # a run that replaces a model keeps the old one
            kept = Fingerprint(**json.loads(file.with_name(BASE_FILE).read_bytes())).kept_folder(name)
            name = _present_place([kept, Path(name)], file.parent) or name
        # A folder has no revisions, so one that is given with it can only mean its base's.
        given = self.options.get("revision") if Path(self.name).is_dir() else None
        return Source.of(name, without_place(self.options) | {"revision": config.get("revision") or given})

    def holder(self, *files: str) -> "Source":
        """Return the source to load these files from: this one, or the base model's if an adapter has none of them."""
        base = self.base()
        return self if base is None or any(map(self.file, files)) else base

    def adapter_folder(self) -> str:
        """Return a local folder with the adapter's config and safetensors weights, downloading them if needed.

        peft is given this folder and not the name, because it ignores `local_files_only` and falls back to pickles.
        """
        if not (weights := self.file(SAFETENSORS_WEIGHTS_NAME)):
            raise InputError(f"adapter {self.name}: there is no {SAFETENSORS_WEIGHTS_NAME}. {NO_PICKLES}")
        return str(weights.parent)

    def note_on(self, model: PreTrainedModel) -> None:
        """Record on a loaded model where it came from, without the token, so that its files can be found again."""
        model._grouptune_source = {key: self.options[key] for key in (*PLACE_KEYS, "cache_dir") if key in self.options}


def _present_place(recorded: list[Path], adapter: Path) -> str | None:
    """Find a base model's folder: the first recorded path that exists, or else where it is after the project moved.

    That place has the same ending as the recorded path, below one of the folders that the adapter is in. A wrong guess
    is harmless, because the model's fingerprint is compared when it is loaded.
    """
    ends = [path.parts[start:] for path in recorded if path.is_absolute() for start in range(1, len(path.parts))]
    moved = (parent.joinpath(*end) for end in ends for parent in adapter.absolute().parents)
    return next((str(folder) for folder in chain(recorded, moved) if os.path.isfile(folder / "config.json")), None)


def without_place(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drop `revision` and `subfolder` from `from_pretrained` arguments, so that they suit another model."""
    return {key: value for key, value in options.items() if key not in PLACE_KEYS}


def cached_source(model: PreTrainedModel) -> Source:
    """Return the source that a model was loaded from, restricted to files that are on this machine."""
    return Source(model.config.name_or_path, getattr(model, "_grouptune_source", {})).offline()


@contextmanager
def as_input_errors(what: str) -> Iterator[None]:
    """Turn a library's failure to load something in this block into an InputError that says what to do."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError, UserWarning) as error:
        raise InputError(f"{what}: {_cause(error, what.rpartition(' ')[2])}") from error


def _cause(error: BaseException, name: str) -> str:
    if "trust_remote_code" in str(error):
        return (
            "it comes with code of its own. If you trust that, set model.trust_remote_code = true, "
            "or for export --trust-remote-code."
        )
    if fault := cache_fault(error, HF_HUB_CACHE=constants.HF_HUB_CACHE, HF_MODULES_CACHE=HF_MODULES_CACHE):
        return fault
    if any(isinstance(cause, GatedRepoError) for cause in causes(error)):
        return f"it is gated. Ask for access at {constants.ENDPOINT}/{name}, and then {LOG_IN}."
    if any(isinstance(cause, RepositoryNotFoundError) for cause in causes(error)):
        return f"cannot be loaded: it is neither a folder nor a model at {constants.ENDPOINT}. If private, {LOG_IN}."
    if isinstance(error, OSError) and SAFE_WEIGHTS_NAME in str(error):
        return f"cannot be loaded: {first_line(error).rstrip('.')}. {NO_PICKLES}"
    return f"cannot be loaded: {first_line(error)}"
