"""Writes each recipe of the installed package into an empty folder, checks it, and trains two steps with a tiny model.

`python tests/every_recipe.py` does all in one process, since importing torch takes longer than any of them.
"""

import contextlib
import json
import tempfile
import tomllib
from pathlib import Path

import tiny
import tiny_vision
from typer.testing import CliRunner

from grouptune.cli import app
from grouptune.recipe.starter import STARTERS

NEED_THE_HUB = set()  # for their data
CONTEXT = 4096  # a tiny model's tokens are bytes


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
    if "sampling" in recipe:
        changes += ["sampling.max_tokens=3"]
    if "group_size" in recipe.get("sampling", {}):
        changes += ["sampling.group_size=2"]
    if "processor" in recipe.get("images", {}):
        changes += ["images.processor={}"]
    if "environment" in recipe:
        changes += ["environment.eval_episodes=2", "environment.max_turns=2"]
    if "eval" in data or "hold_out" in data:
        changes += ["data.eval_rows=2"]
    if "train" in data:
        changes += ["data.train_rows=4"] * (data["train"].endswith("random_play"))  # its rows are long
    return changes


def try_recipe(name, models, *overrides):
    """In the working directory. Returns the folder of its last run."""
    files = run("init", name).rpartition("grouptune train ")[2].split()
    for file in files:
        recipe = tomllib.loads(Path(file).read_text(encoding="utf-8"))
        changes = [*made_small(recipe, models), *overrides]
        assert "Time: about" in run("check", file, *changes)
        run("train", file, *changes)
        state = json.loads(Path(recipe["output_dir"], "final", "trainer_state.json").read_text())
        assert state["global_step"] == 2
    return Path(recipe["output_dir"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as top:
        tiny_models = save_models(Path(top))
        for starter in sorted(STARTERS.keys() - NEED_THE_HUB):
            with contextlib.chdir(tempfile.mkdtemp(dir=top)):
                print(f"{starter}: trained two steps in {try_recipe(starter, tiny_models)}", flush=True)
