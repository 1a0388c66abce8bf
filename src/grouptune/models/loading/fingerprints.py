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

from grouptune.core.files import checksum
from grouptune.core.fingerprints import Fingerprint
from grouptune.models.loading.mapped_files import MappedFiles
from grouptune.models.loading.sources import Source

# Stored runs hold hashes made with these, so they must never change.
WHOLE_BYTES = 2**30  # if the weights are larger, only some blocks of each tensor are hashed
BLOCKS, BLOCK_BYTES = 16, 2**14
IDLE_CONFIG_KEYS = ("transformers_version", "_name_or_path", "use_cache")  # they do not change what a model computes
UNREADABLE = (OSError, ValueError, LookupError, AttributeError, SafetensorError)


def model_fingerprint(source: Source) -> Fingerprint:
    """Hash the weights, config, tokenizer, chat template and stop tokens of a model, or of an adapter and its base.

    The result is empty if the weights are not on this machine.
    """
    source = source.offline()
    try:
        if base := source.base():
            if not (file := source.file(SAFETENSORS_WEIGHTS_NAME)):
                return Fingerprint()
            under = {f"base model's {name}": digest for name, digest in network_fingerprint(base).parts.items()}
            found = Fingerprint({"weights": _hash_weights([file]), **under}, _commit(file))
        else:
            found = network_fingerprint(source)
        return replace(found, parts=found.parts | _text_parts(source)) if found.parts else found
    except UNREADABLE:  # loading the model will report the cause
        return Fingerprint()


def network_fingerprint(source: Source) -> Fingerprint:
    """Hash a model's weights and config only. The result is empty if they are not on this machine."""
    source = source.offline()
    try:
        files, config = _weight_files(source), source.file("config.json")
        if not files or not config:
            return Fingerprint()
        settings = {key: value for key, value in source.read_json("config.json").items() if key not in IDLE_CONFIG_KEYS}
        return Fingerprint({"weights": _hash_weights(files), "config": hash_value(settings)}, _commit(config))
    except UNREADABLE:
        return Fingerprint()


def hash_value(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def _weight_files(source: Source) -> list[Path]:
    """Return all of a model's safetensors files, or an empty list if any of them is missing."""
    if single := source.file(SAFE_WEIGHTS_NAME):
        return [single]
    files = [source.file(name) for name in {*source.read_json(SAFE_WEIGHTS_INDEX_NAME).get("weight_map", {}).values()}]
    return [file for file in files if file] if all(files) else []


def _hash_weights(files: list[Path]) -> str:
    """Hash the tensors in safetensors files, with the same result however they are split between the files."""
    digests = {}
    is_sampled = sum(file.stat().st_size for file in files) > WHOLE_BYTES
    for file in files:
        with safe_open(file, "pt") as stored:
            pages = MappedFiles()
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
                pages.release(tensor)
    return hash_value(digests)


def _text_parts(source: Source) -> dict[str, str]:
    """Hash a model's tokenizer, chat template and stop tokens, leaving out those that it has no file for."""
    parts = {}
    if vocabulary := source.file("tokenizer.json"):
        parts["tokenizer"] = checksum(vocabulary)
    if settings := source.read_json("tokenizer_config.json"):
        file = source.file("chat_template.jinja")
        parts["chat template"] = hash_value(file.read_text(encoding="utf-8") if file else settings.get("chat_template"))
    if generation := source.read_json("generation_config.json"):
        parts["stop tokens"] = hash_value(generation.get("eos_token_id"))
    return parts


def _commit(file: Path) -> str | None:
    found = re.search(r"/snapshots/([0-9a-f]{40})/", file.as_posix())
    return found[1] if found else None
