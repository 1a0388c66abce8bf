"""A run's folder stands for its recipe and overrides."""

import json
import shutil
import tomllib
from dataclasses import replace

import pytest
from command_line import log_of, refusal, run

import grouptune
from grouptune.core.errors import InputError
from grouptune.recipe.loading import load_recipe, unset_values
from grouptune.recipe.starter import STARTERS, write_starter
from grouptune.runs.record import SavedRun
from grouptune.training.job import check_names
from grouptune.training.recipes import open_recipe


def store(recipe, folder):
    replace(SavedRun.of(recipe.model_dump(), unset_values(recipe)), path=folder).write()


@pytest.mark.parametrize("name", STARTERS)
def test_a_stored_recipe_reads_as_the_one_that_was_written(name, tmp_path):
    for file in write_starter(name, tmp_path).recipes:
        recipe = load_recipe(tmp_path / file)
        store(recipe, folder := tmp_path / recipe.output_dir)
        check_names(stored := open_recipe(folder))
        assert stored.model_dump() == recipe.model_dump()


@pytest.mark.slow
def test_a_moved_project_is_checked_extended_and_scored_by_its_run_alone(project, tmp_path_factory, monkeypatch):
    run("train", project, "optimizer.learning_rate=0.01", "sampling.max_tokens=3")
    project.unlink()
    monkeypatch.chdir(moved := shutil.move(project.parent, tmp_path_factory.mktemp("elsewhere")))
    assert "Time: about" in run("check", "run").stdout
    assert "from step 2 to 3" in run("train", "run", "run.steps=3").stderr
    *_, step, held_out, _ = log_of(project.parent / moved / "run")
    assert (step["step"], step["learning_rate"], step["completions/max_length"]) == (3, 0.01, 3)
    assert json.loads(run("eval", "run", "--json").stdout)["eval_entropy"] == pytest.approx(held_out["eval_entropy"])


def test_a_run_that_was_moved_alone_keeps_the_paths_of_its_files(project, tmp_path_factory):
    store(recipe := load_recipe(project), folder := tmp_path_factory.mktemp("elsewhere") / "deep" / "renamed")
    assert open_recipe(folder).model_dump() == recipe.model_dump() | {"output_dir": str(folder)}


def test_what_could_not_be_saved_is_asked_for(project, monkeypatch):
    monkeypatch.chdir(project.parent)
    recipe = tomllib.loads(project.read_text())
    recipe["data"]["eval"] = [{"text": "a", "label": "x"}]
    store(load_recipe(recipe), project.with_name("run"))
    with pytest.raises(InputError, match=r"could not save <rows in memory>. Give it again: data.eval="):
        grouptune.train("run")
    assert open_recipe("run", ["data.eval=validation.jsonl"]).data.eval == str(project.with_name("validation.jsonl"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "neither a recipe nor a run folder"),
        ("{", "is damaged"),
        ("[]", "is damaged"),
        ('{"format_version": 1, "recipe": {}}', "is damaged"),
        ('{"format_version": 3, "recipe": {"output_dir": "/a"}}', "needs a newer grouptune"),
    ],
)
@pytest.mark.parametrize("command", ["train", "eval", "chat"])
def test_a_folder_that_holds_no_run_is_refused(tmp_path, command, content, message):
    if content:
        (tmp_path / "recipe.json").write_text(content)
    elif command == "chat":  # which takes a bare model too
        message = "holds neither a run nor a model"
    assert message in refusal(command, tmp_path)
