"""Commented recipes to start from."""

from importlib.resources import files
from pathlib import Path

from grouptune.errors import InputError, suggestion

STARTERS = {
    "label": ["label.toml"],
    "math": ["math.toml"],
    "boxes": ["boxes.toml"],
    "custom": ["custom.toml", "my_rewards.py"],
    "sft": ["sft.toml"],
}


def write_starter(task: str, folder: Path) -> list[Path]:
    if task not in STARTERS:
        raise InputError(f"there is no starter {task!r}. {suggestion(task, STARTERS)}")
    paths = [folder / name for name in STARTERS[task]]
    if taken := [path for path in paths if path.exists()]:
        raise InputError(f"{taken[0]} exists already")
    for path in paths:
        path.write_bytes((files("grouptune.recipe") / "starters" / path.name).read_bytes())
    return paths
