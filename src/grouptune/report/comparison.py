"""Find the settings in which runs differ, and whether their held-out scores measure the same thing."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from grouptune.core.tables import within_task
from grouptune.core.tasks import TASK_KEY, task_setting
from grouptune.doctor.log import Metric, RunLog
from grouptune.doctor.scores import held_out_rewards

ABSENT = "-"  # for a key that a run does not have
# These keys affect how answers are obtained, and not what counts as a good one.
OPERATIONAL = {"name", "timeout", "max_outage", "threads", "max_turns", "max_tokens", "headers", "concurrency"}
LOSS_KEYS = ("method", "data.completion", "data.text_column", "data.train_on", "sft.", "preference.", "distillation.")

Settings = Mapping[str, Any]


def differing(runs: Sequence[Settings]) -> list[str]:
    """Return the keys whose values differ among the runs that have them. An old run lacks the newer keys."""
    keys = dict.fromkeys(key for run in runs for key in run)
    return [key for key in keys if len({json.dumps(run[key], sort_keys=True) for run in runs if key in run}) > 1]


def differing_settings(logs: Sequence[RunLog]) -> dict[str, list[str]]:
    """Return each setting in which the runs differ, with its value in each run as text."""
    runs = [log.settings.recipe for log in logs]
    if not all(runs):
        runs = [{**_logged_settings(log), **log.settings.recipe} for log in logs]
    elif not any(
        within_task(key).startswith("data.") for key in differing(runs)
    ):  # a file may have been edited between runs
        digests = [{f"digest of {key}": digest[:8] for key, digest in log.settings.digests.items()} for log in logs]
        runs = [{**run, **own} for run, own in zip(runs, digests, strict=True)]
    return {key: _as_text(key, runs) for key in differing(runs)}


def meaning_of_score(log: RunLog, metric: str) -> Settings:
    """Return all that decides what a held-out metric measures in a run. Each key begins with a name for users."""
    settings = log.settings.recipe
    meaning: dict[str, Any] = {"the metric": metric}
    if log.tasks:
        return meaning | _meaning_in_mixture(log, metric)
    if digest := log.settings.digests.get("data.eval"):
        meaning["the held-out rows"] = digest
    if metric.endswith("loss"):
        return meaning | {f"the loss: {key}": value for key, value in settings.items() if key.startswith(LOSS_KEYS)}
    is_total = metric in Metric.HELD_OUT_REWARD.value
    if is_total and settings:
        meaning["the rewards: in the recipe"] = sorted(settings["rewards"])
    if is_total and (names := sorted(held_out_rewards(log))):
        meaning["the rewards: in the log"] = names
    for key, value in settings.items():
        table, _, own = key.rpartition(".")
        is_part = table.startswith("rewards.") and metric.startswith(f"eval_rewards/{table.removeprefix('rewards.')}/")
        value = os.path.basename(value) if own == "use" and isinstance(value, str) else value  # projects get copied
        if own in OPERATIONAL:
            continue
        if table in ("environment", "agent") and own != "folder":
            meaning[f"the {table}: {own}"] = value
        elif (is_total and table.startswith("rewards.")) or (is_part and own != "weight"):
            meaning[f"the {'reward weights' if own == 'weight' else 'rewards'}: {key}"] = value
    return meaning


def _meaning_in_mixture(log: RunLog, metric: str) -> dict[str, Any]:
    """Return what decides the score of one task, or the mean score of all."""
    if (key := TASK_KEY.fullmatch(metric)) and key["task"] in log.tasks:
        return dict(meaning_of_score(log.tasks[key["task"]], key["held_out"] + key["metric"]), **{"the metric": metric})
    meaning: dict[str, Any] = {
        f"{name}: {task}": value
        for task, own in log.tasks.items()
        for name, value in meaning_of_score(own, metric).items()
    }
    return meaning | {"the tasks": {task: log.settings.recipe.get(task_setting(task, "weight")) for task in log.tasks}}


def _logged_settings(log: RunLog) -> dict[str, Any]:
    """Return the few settings that can be read from the log of any trainer."""
    rate = log[Metric.LEARNING_RATE]
    known = {
        "highest learning rate": float(f"{rate.values.max():.3g}") if rate else None,
        "planned steps": log.planned_steps or None,
        "reward functions": sorted(log.rewards) or None,
    }
    return {name: value for name, value in known.items() if value is not None}


def _as_text(key: str, runs: Sequence[Settings]) -> list[str]:
    texts = [_value_text(run[key]) if key in run else ABSENT for run in runs]
    folders = [os.path.dirname(text) for text in texts if os.path.isabs(text)]
    shared = os.path.commonpath(folders) if len({Path(folder).anchor for folder in folders}) == 1 else None
    return [text.removeprefix(shared + os.sep) for text in texts] if shared else texts


def _value_text(value: Any) -> str:
    if value is None:
        return "none"
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
