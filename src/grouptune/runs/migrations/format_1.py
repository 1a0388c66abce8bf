"""Turns the files of format 1 into those of format 2."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from grouptune.core.files import checksum
from grouptune.core.redaction import HIDDEN, without_secrets
from grouptune.core.state import TrainerState
from grouptune.core.tables import dotted_keys, texts_in
from grouptune.runs.migrations.added_keys import ADDED_KEYS

Json = dict[str, Any]

# Format 1 hid whatever looked like a secret, under any key.
HIDDEN_TEXT = re.compile(r"://\*\*\*@|[?&][\w-]+=\*\*\*|^(?:Bearer )?\*\*\*$")


def upgrade_record(record: Json, run: Path) -> Json:
    """Upgrade a recipe.json, adding which values were defaults, which were hidden, and which had no effect."""
    usual = json.loads(Path(__file__).with_name("format_1_defaults.json").read_bytes())
    stored = record["recipe"]
    usual["rewards"] = [usual["rewards"]] * len(stored["rewards"])
    for table in ("adapter", "environment"):
        usual[table] = usual[table] if stored.get(table) is not None else None
    recipe = _filled(usual, stored)
    ignored = ["rewards"] if recipe["method"] == "sft" and recipe["rewards"] and _never_scored(run) else []
    if ignored:
        recipe["rewards"] = []
    for reward in recipe["rewards"]:
        if reward["timeout"] == 5.0:  # which stood for each reward's own default
            del reward["timeout"]
    values, safe = dotted_keys(recipe), without_secrets(recipe)
    defaults = {key: value for key, value in dotted_keys(usual).items() if key in values and values[key] == value}
    hidden = [
        key
        for (key, old), (_, new) in zip(texts_in(recipe), texts_in(safe), strict=True)
        if old != new or (HIDDEN_TEXT.search(old) and (old != HIDDEN or key.startswith("environment")))
    ]
    added = {"recipe": safe, "defaults": defaults, "hidden": hidden, "ignored": ignored}
    return {"origins": {}, "plain_prompts": False} | record | added


def _filled(usual: Json, stored: Json) -> Json:
    """Return a stored recipe with the keys that it lacks, because format 1 gained keys over time."""
    tables = {name: table | (stored.get(name) or {}) for name, table in usual.items() if isinstance(table, dict)}
    rewards = [defaults | reward for defaults, reward in zip(usual["rewards"], stored["rewards"], strict=True)]
    return usual | stored | tables | {"rewards": rewards}


def _never_scored(run: Path) -> bool:
    """Return whether an SFT run was evaluated without its rewards, as format 1 did if they did not fit the rows."""
    logged = {name for row in (TrainerState.find(run) or TrainerState()).log_history for name in row}
    return "eval_loss" in logged and "eval_reward" not in logged


def upgrade_manifest(manifest: Json, folder: Path) -> Json:
    """Upgrade an engine.json, adding the defaults to resume with and the facts that decide which model to export."""
    run, best = folder.parent, TrainerState.read(folder).best_global_step
    saved_by_script = list(run.glob("*model*.safetensors"))
    if saved_by_script and (state := TrainerState.find(run)) and state.has_ended:
        # The script saved its model at the end, unless that is the same as a checkpoint other than the best.
        others = set(run.glob("**/checkpoint-*/engine.json")) - {run / f"checkpoint-{best}" / "engine.json"}
        supersedes = [digest for file in others for digest in _checksums_in(file)]
    else:
        supersedes = list(map(checksum, saved_by_script))
    checksums = manifest.get("checksums") or dict.fromkeys(manifest["files"])
    added = {"keeps_best": best is not None, "supersedes": supersedes, "defaults": ADDED_KEYS}
    return manifest | added | {"checksums": checksums}


def _checksums_in(manifest: Path) -> list[str]:
    with suppress(OSError, ValueError, KeyError):
        return list(json.loads(manifest.read_bytes())["checksums"].values())
    return []


def upgrade_progress(progress: Json, _: Path) -> Json:
    """Upgrade a progress.json, adding its missing fields. The sampler's log-probs serve as each batch's old ones."""
    for batch in progress["batches"]:
        batch.setdefault("old_logprobs", [episode["logprobs"] for episode in batch["episodes"]])
    return {"owes_evaluation": False, "latest": {}, "ties": {"streaks": [], "extremes": []}} | progress
