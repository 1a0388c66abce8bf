"""Hashes a model's files, so that a run can tell later whether the model has changed.

Only files on this machine are read. Nothing is downloaded.
"""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import xxhash
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors import SafetensorError, safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from grouptune.core.fingerprints import Fingerprint
from grouptune.models.loading.sources import Source

# Stored runs hold hashes made with these, so they must never change.
WHOLE_BYTES = 2**30  # of larger weights, only some blocks of each tensor are read
BLOCKS, BLOCK_BYTES = 16, 2**14
IDLE_CONFIG_KEYS = ("transformers_version", "_name_or_path", "use_cache")  # they do not change what a model computes
UNREADABLE = (OSError, ValueError, LookupError, AttributeError, SafetensorError)


def model_fingerprint(source: Source) -> Fingerprint:
    """Hash the weights, config, tokenizer, chat template and stop tokens of a model, or of an adapter and its base.

    The result is empty if the weights are not on this machine.
    """
    source = _offline(source)
    try:
        if base := source.base():
            if not (file := source.file(SAFETENSORS_WEIGHTS_NAME)):
                return Fingerprint()
            under = {f"base model's {name}": digest for name, digest in network_fingerprint(base).parts.items()}
            found = Fingerprint({"weights": _hash_weights([file]), **under}, _commit(file))
        else:
            found = network_fingerprint(source)
        return replace(found, parts=found.parts | _text_parts(source)) if found.parts else found
    except UNREADABLE:  # loading says why
        return Fingerprint()


def network_fingerprint(source: Source) -> Fingerprint:
    """Hash a model's weights and config only. The result is empty if they are not on this machine."""
    source = _offline(source)
    try:
        files, config = _weight_files(source), source.file("config.json")
        if not files or not config:
            return Fingerprint()
        settings = {key: value for key, value in _read_json(config).items() if key not in IDLE_CONFIG_KEYS}
        return Fingerprint({"weights": _hash_weights(files), "config": hash_value(settings)}, _commit(config))
    except UNREADABLE:
        return Fingerprint()


def hash_value(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def _offline(source: Source) -> Source:
    return replace(source, options={**source.options, "local_files_only": True, "force_download": False})


def _weight_files(source: Source) -> list[Path]:
    """Return all of a model's safetensors files, or an empty list if any of them is missing."""
    if single := source.file(SAFE_WEIGHTS_NAME):
        return [single]
    index = source.file(SAFE_WEIGHTS_INDEX_NAME)
    files = [index.with_name(name) for name in set(_read_json(index)["weight_map"].values())] if index else []
    return files if all(map(Path.is_file, files)) else []


def _hash_weights(files: list[Path]) -> str:
    """Hash the tensors in safetensors files, with the same result however they are split between the files."""
    digests = {}
    is_sampled = sum(file.stat().st_size for file in files) > WHOLE_BYTES
    for file in files:
        with safe_open(file, "pt") as stored:
            for name in stored.keys():  # noqa: SIM118, as it is no dict
                tensor = stored.get_tensor(name)  # mapped from the file, and read only where it is touched
                content, digest = tensor.reshape(-1).view(torch.uint8).numpy(), xxhash.xxh3_64()
                if is_sampled and len(content) > BLOCKS * BLOCK_BYTES:
                    for block in range(BLOCKS):
                        start = block * (len(content) - BLOCK_BYTES) // (BLOCKS - 1)
                        digest.update(content[start : start + BLOCK_BYTES])
                else:
                    digest.update(content)
                digests[name] = list(tensor.shape), digest.hexdigest()
    return hash_value(digests)


def _text_parts(source: Source) -> dict[str, str]:
    """Hash a model's tokenizer, chat template and stop tokens, leaving out those that it has no file for."""
    settings, vocabulary = source.file("tokenizer_config.json"), source.file("tokenizer.json")
    template, generation = source.file("chat_template.jinja"), source.file("generation_config.json")
    parts = {}
    if vocabulary:
        parts["tokenizer"] = xxhash.xxh3_64_hexdigest(vocabulary.read_bytes())
    if settings:
        text = template.read_text(encoding="utf-8") if template else _read_json(settings).get("chat_template")
        parts["chat template"] = hash_value(text)
    if generation:
        parts["stop tokens"] = hash_value(_read_json(generation).get("eos_token_id"))
    return parts


def _read_json(file: Path) -> Any:
    return json.loads(file.read_bytes())


def _commit(file: Path) -> str | None:
    found = re.search(r"/snapshots/([0-9a-f]{40})/", file.as_posix())
    return found[1] if found else None
