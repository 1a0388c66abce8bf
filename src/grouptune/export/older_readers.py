"""Edits a saved model's config files so that transformers 4.57, and programs built on it, read them as 5 does."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Settings = dict[str, Any]


def write_for_older_readers(folder: Path, dtype: str) -> None:
    """Add the settings that transformers 4.57 needs to a saved model's config and tokenizer config."""
    with editing_json(folder / "config.json") as config:
        _mend_config(config, dtype)
    with editing_json(folder / "tokenizer_config.json") as settings:  # transformers 5 also knows these older names
        if settings.get("tokenizer_class") == "TokenizersBackend":
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")


@contextmanager
def editing_json(file: Path) -> Iterator[Settings]:
    """Yield the content of a JSON file, and write it back with its changes when the block ends."""
    yield (settings := json.loads(file.read_bytes()))
    file.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _mend_config(config: Settings, dtype: str) -> None:
    """Set a config's dtype, and copy its rotary settings to the keys that transformers 4.57 reads.

    That version ignores `rope_parameters`, and would silently use its default frequencies.
    """
    for key, inner in config.items():
        if key.endswith("_config") and isinstance(inner, dict):
            _mend_config(inner, dtype)
    if "dtype" in config:
        config["dtype"] = dtype
    rope = config.get("rope_parameters") or {}
    if str(config.get("model_type")).startswith("gemma3") and "full_attention" in rope:
        config["rope_local_base_freq"], rope = rope["sliding_attention"]["rope_theta"], rope["full_attention"]
    if "rope_theta" not in rope:
        return
    moved = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in moved}
    config |= moved | ({} if scaling == {"rope_type": "default"} else {"rope_scaling": scaling})
