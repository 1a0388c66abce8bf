"""The default learning rate follows the method and the adapter, and a run keeps the one that it began with."""

import json
import shutil
from pathlib import Path

import pytest
from datasets import Dataset

import grouptune
from grouptune.recipe.loading import load_recipe
from grouptune.trl import SFTConfig, SFTTrainer


def rates(result):
    return {row["learning_rate"] for row in result.log_history if "learning_rate" in row}


@pytest.fixture
def sft(project):
    """The SFT recipe, without its rate."""
    file = project.with_stem("sft")
    file.write_text(file.read_text().replace("learning_rate = 1e-3", ""))
    return file


@pytest.mark.parametrize(
    ("tables", "full", "adapter"),
    [
        ({"method": "sft"}, 5e-5, 5e-4),
        ({"method": "reward"}, 5e-5, 5e-4),
        ({"method": "distill", "distillation": {"teacher": "other/model"}}, 5e-5, 5e-4),
        ({"method": "dpo"}, 1e-5, 2e-4),
        ({"method": "kto"}, 1e-5, 2e-4),
        ({"method": "grpo", "rewards": [{"use": "math"}]}, 1e-5, 1e-4),
        ({"method": "rloo", "rewards": [{"use": "math"}]}, 1e-5, 1e-4),
    ],
)
def test_the_default_follows_the_method_and_the_adapter(tables, full, adapter):
    recipe = {"output_dir": "run", "model": {"name": "some/model"}, "data": {"train": "rows.jsonl"}, **tables}
    changes = [[], ["adapter.rank=8"], ["adapter.rank=8", "optimizer.learning_rate=1e-5"], []]
    assert [load_recipe(recipe, each).optimizer.learning_rate for each in changes] == [full, adapter, 1e-5, full]


def test_an_adapter_that_trains_on_gets_an_adapters_rate_and_keeps_it(sft):
    assert rates(grouptune.train(sft, "adapter.rank=2")) == {5e-4}
    second = ["model.name=./sft", "output_dir=second"]
    assert rates(grouptune.train(sft, *second)) == {5e-4}
    assert rates(grouptune.train(sft, *second, "run.steps=3")) == {5e-4}
    assert rates(grouptune.train(sft.with_name("second"), "run.steps=4")) == {5e-4}


@pytest.mark.parametrize("source", ["sft-csv.toml", "runs/sft-csv"])
def test_a_stored_run_keeps_the_old_default(tmp_path, source):
    project = shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1", tmp_path / "project")
    assert "learning_rate" not in (project / "sft-csv.toml").read_text()
    result = grouptune.train(project / source)
    assert (rates(result), result.log_history[-1]["step"]) == ({1e-5}, 6)
    assert json.loads((project / "runs/sft-csv/recipe.json").read_text())["defaults"]["optimizer.learning_rate"] == 1e-5


def test_a_script_keeps_trls_default(tmp_path, model_folder):
    config = SFTConfig(str(tmp_path), max_steps=1, use_cpu=True, logging_steps=1)
    (trainer := SFTTrainer(model_folder, config, train_dataset=Dataset.from_dict({"text": ["some text"]}))).train()
    assert rates(trainer.state) == {2e-5}
