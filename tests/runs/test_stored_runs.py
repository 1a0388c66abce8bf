"""Runs that a release stored resume as that release would have gone on. Never write their folders again."""

import json
import shutil
from pathlib import Path
from unittest import mock

import datasets
import pytest
from transformers import TrainerCallback
from typer.testing import CliRunner

import grouptune
from grouptune import trl
from grouptune.commands import app
from grouptune.training.recipes import open_recipe, open_sweep

STORED = Path(__file__).parents[1] / "stored"
RECIPES = sorted(STORED.glob("format-*/*.toml"))


@pytest.mark.parametrize("source", ["recipe", "folder"])
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_stored_run_resumes_with_the_numbers_of_an_unbroken_one(recipe, source, tmp_path, capsys):
    """Each was stopped at step 3 of 6. The recipes leave most keys unset, so the old defaults must hold."""
    project = shutil.copytree(recipe.parent, tmp_path / "project")
    result = grouptune.train(project / recipe.name if source == "recipe" else project / "runs" / recipe.stem)
    assert "from step 3 to 6" in capsys.readouterr().err
    steps = [row for row in result.log_history if "grad_norm" in row]
    for name, expected in json.loads((project / "unbroken.json").read_text())[recipe.stem].items():
        tolerance = {"rel": 1e-2} if name == "weight_change" else {"rel": 1e-4, "abs": 2e-6}
        assert [row[name] for row in steps] == pytest.approx(expected, **tolerance), name


class StopAtStep4(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = control.should_save = state.global_step == 4


@pytest.mark.parametrize(
    ("kind", "file", "options"), [("SFT", "chats.jsonl", {"assistant_only_loss": True}), ("DPO", "turns.jsonl", {})]
)
def test_a_stored_script_resumes_twice_with_the_defaults_that_it_began_with(kind, file, options, tmp_path):
    """The release ran this script to step 3. Its SFT trained on turns of weight 0, which a new run leaves out."""
    project = shutil.copytree(STORED / "format-1-scripts", tmp_path / "project")
    rows = datasets.Dataset.from_list(list(map(json.loads, (project / file).read_text().splitlines())))
    options = options | {"learning_rate": 1e-2, "adam_epsilon": 1e-2, "use_cpu": True, "bf16": False}
    args = getattr(trl, f"{kind}Config")(
        str(project / "runs" / kind.lower()), max_steps=6, logging_steps=1, per_device_train_batch_size=2, **options
    )
    for callbacks, last_step in (([StopAtStep4], 4), ([], 6)):
        model = str(STORED / "format-1" / "model")
        trainer = getattr(trl, f"{kind}Trainer")(model, args=args, train_dataset=rows, callbacks=callbacks)
        assert trainer.train(resume_from_checkpoint=True).global_step == last_step
    steps = [row for row in trainer.state.log_history if "grad_norm" in row]
    for name, expected in json.loads((project / "unbroken.json").read_text())[kind.lower()].items():
        assert [row[name] for row in steps] == pytest.approx(expected, rel=1e-4, abs=2e-6), name


@pytest.fixture
def release(tmp_path):
    return shutil.copytree(STORED / "format-1", tmp_path / "project")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.suffix != ".pyc"}


def test_opening_a_run_of_format_1_changes_no_file(release, tmp_path):
    before, run = contents(release), release / "runs" / "sft-csv"
    assert CliRunner().invoke(app, ["doctor", str(run), "--html", tmp_path / "report.html"]).exit_code == 0
    grouptune.export(run, tmp_path / "plain")
    assert grouptune.evaluate(run)["eval_loss"] == pytest.approx(5.52, abs=0.01)
    assert contents(release) == before


def test_a_run_of_format_1_that_dies_before_its_first_new_checkpoint_still_resumes(release):
    with mock.patch("grouptune.runs.checkpoints.to_json", side_effect=SystemExit), pytest.raises(SystemExit):
        grouptune.train(release / "rloo.toml")
    assert json.loads((release / "runs/rloo/recipe.json").read_text())["format_version"] == 2
    assert [path.name for path in release.glob("runs/rloo/checkpoint-*")] == ["checkpoint-3"]
    steps = [row for row in grouptune.train(release / "rloo.toml").log_history if "grad_norm" in row]
    expected = json.loads((release / "unbroken.json").read_text())["rloo"]
    for name in ("learning_rate", "grad_norm"):
        assert [row[name] for row in steps] == pytest.approx(expected[name], rel=1e-4)


def test_a_prompt_that_format_1_rewrote_is_never_used_and_its_recipe_file_mends_it(release, tmp_path):
    file, run = release / "runs/sft-csv/recipe.json", release / "runs/sft-csv"
    file.write_text(file.read_text().replace("?q={text}", "?q=***"))
    for use in (grouptune.train, grouptune.evaluate, lambda run: grouptune.export(run, tmp_path / "plain")):
        with pytest.raises(grouptune.InputError, match=r"data\.prompt"):
            use(run)
    with pytest.raises(grouptune.InputError, match=r"data\.prompt was"):
        grouptune.train(release / "sft-csv.toml", "data.prompt=POST /items?q={text}")
    grouptune.train(release / "sft-csv.toml")
    assert open_recipe(run).data.prompt == "GET /items?q={text}"


def test_the_new_runs_of_a_stored_sweep_get_the_defaults_of_its_first(release):
    def settings():
        recipes = open_sweep(release / "sft-lora.toml", ["seed=0,1"])
        return [(recipe.optimizer.learning_rate, recipe.data.layout) for recipe in recipes]

    assert settings() == [(5e-4, "auto")] * 2
    shutil.copytree(release / "runs/sft-lora", release / "runs/sft-lora-sweep/seed=0")
    assert settings() == [(1e-5, "literal")] * 2
