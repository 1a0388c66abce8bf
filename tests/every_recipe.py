"""Writes each recipe of the installed package into an empty folder, checks it, and trains two steps with a tiny model.

`python tests/every_recipe.py` does all in one process, since importing torch takes longer than any of them.
"""

import contextlib
import json
import tempfile
import tomllib
from pathlib import Path
from unittest import mock

import datasets
import tiny
import tiny_vision
from typer.testing import CliRunner

from grouptune.commands import app
from grouptune.recipe.starter import STARTERS

CONTEXT = 4096  # a tiny model's tokens are bytes


def stand_in_set(name, *_, split):
    """A few rows in the columns of a hub set, so that nothing is downloaded."""
    numbers = range(8)
    if name == "openai/gsm8k":
        return datasets.Dataset.from_list([{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in numbers])
    if name == "databricks/databricks-dolly-15k":
        return datasets.Dataset.from_list(
            [{"instruction": "Say", "context": "a" * n, "response": "b"} for n in numbers]
        )
    assert name == "google-research-datasets/go_emotions"
    rows = datasets.Dataset.from_list([{"text": f"{split} {n}", "labels": [n % 3, 0][: 1 + n // 4]} for n in numbers])
    return rows.cast_column("labels", datasets.List(datasets.ClassLabel(names=["love", "pride", "grief"])))


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def save_models(folder):
    text = tiny.save_model(folder / "text", max_position_embeddings=CONTEXT)
    return {"text": text, "vision": tiny_vision.save_model(folder / "vision")}


def made_small(recipe, models):
    """Overrides for two short steps. A recipe that starts from its warm start's run still does."""
    data, changes = recipe.get("data", {}), ["run.steps=2", "run.prompts_per_step=2"]
    if not recipe["model"]["name"].startswith("."):
        changes += [f"model.name={models['vision' if 'images' in recipe else 'text']}"]
    if "distillation" in recipe:
        changes += [f"distillation.teacher={models['text']}"]
    if "sampling" in recipe:
        changes += ["sampling.max_tokens=3"]
    if "group_size" in recipe.get("sampling", {}):
        changes += ["sampling.group_size=2"]
    if "processor" in recipe.get("images", {}):
        changes += ["images.processor={}"]
    if "environment" in recipe:
        changes += ["environment.eval_episodes=2", "environment.max_turns=2"]
    if "eval" in data:
        changes += ["data.eval_rows=2"]
    if "hold_out" in data:
        changes += ["data.hold_out=2"]
    if data.get("train", "").startswith("random_play.py"):  # its rows are long
        changes += ["data.source_kwargs.episodes=4"]
    return changes


@mock.patch("datasets.load_dataset", stand_in_set)
def try_recipe(name, models):
    """In the working directory. Returns the folder of its last run."""
    files = run("init", name).rpartition("grouptune train ")[2].split()
    for file in files:
        recipe = tomllib.loads(Path(file).read_text(encoding="utf-8"))
        changes = made_small(recipe, models)
        assert "Time: about" in run("check", file, *changes)
        run("train", file, *changes)
        state = json.loads(Path(recipe["output_dir"], "final", "trainer_state.json").read_text())
        assert state["global_step"] == 2
    return Path(recipe["output_dir"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as top:
        tiny_models = save_models(Path(top))
        for starter in STARTERS:
            with contextlib.chdir(tempfile.mkdtemp(dir=top)):
                print(f"{starter}: trained two steps in {try_recipe(starter, tiny_models)}", flush=True)
