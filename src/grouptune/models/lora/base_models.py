"""Stores the base model's fingerprint beside an adapter, and refuses the adapter on any other base."""

import json
from dataclasses import asdict
from pathlib import Path
from weakref import WeakKeyDictionary

from peft import PeftModel
from peft.utils import CONFIG_NAME

from grouptune.core.errors import InputError
from grouptune.core.fingerprints import BASE_FILE, Fingerprint
from grouptune.models.loading.fingerprints import network_fingerprint
from grouptune.models.loading.sources import Source, cached_source

_noted: WeakKeyDictionary[PeftModel, Fingerprint] = WeakKeyDictionary()


def base_source(model: PeftModel) -> Source:
    """Return the source of a loaded adapter's base model, restricted to files that are on this machine."""
    network = model.get_base_model()
    options = {"revision": model.active_peft_config.revision, **cached_source(network).options}
    return Source.of(network.name_or_path, options)


def base_fingerprint(model: PeftModel) -> Fingerprint:
    """Return the fingerprint of an adapter's base model, as its files were at the first call.

    The result is cached because those files may be replaced while the run goes on.
    """
    if model not in _noted:
        base = base_source(model)  # which has no name if the weights are only in memory
        _noted[model] = network_fingerprint(base) if base.name else Fingerprint()
    return _noted[model]


def record_base(folder: Path, model: PeftModel) -> None:
    """Save the base model's fingerprint beside an adapter, and point its config at a run's kept copy of the base."""
    fingerprint = base_fingerprint(model)
    (folder / BASE_FILE).write_text(json.dumps(asdict(fingerprint), indent=1))
    if (kept := fingerprint.kept_folder(model.get_base_model().name_or_path)).is_dir():
        config = json.loads((folder / CONFIG_NAME).read_bytes()) | {"base_model_name_or_path": str(kept.absolute())}
        (folder / CONFIG_NAME).write_text(json.dumps(config, indent=2))


def require_same_base(folder: Path, name: str, now: Fingerprint) -> None:
    """Raise InputError if the adapter in `folder` was trained on other weights than its base model has `now`."""
    if not (file := folder / BASE_FILE).is_file():  # another program wrote the adapter
        return
    try:
        recorded = Fingerprint(**json.loads(file.read_bytes()))
        changes = recorded.changes(now)
    except (ValueError, TypeError, AttributeError):
        raise InputError(f"{file} is damaged. Delete it to use the adapter without checking its base model.") from None
    if not changes:
        return
    if recorded.commit and now.commit:
        remedy = f'Set "revision": "{recorded.commit}" in its {CONFIG_NAME}'
    else:
        remedy = f"Restore that model, or name a copy of it as base_model_name_or_path in the adapter's {CONFIG_NAME}"
    raise InputError(
        f"adapter {folder}: its base model {name} has changed since the adapter was trained, in its {changes}. "
        f"{remedy}. To use the adapter on the new model all the same, delete its {BASE_FILE}."
    )
