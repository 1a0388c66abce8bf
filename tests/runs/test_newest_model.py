"""A script's folder stands for the model that the script ended with, by what it recorded and never by file times."""

import json
import os
import shutil
from pathlib import Path

import pytest

from grouptune.runs.checkpoints import newest_model
from grouptune.trl import SFTConfig, SFTTrainer

# The held-out text is unlike the training one, so each step makes its loss worse.
BEST = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}


@pytest.fixture
def train(model_folder, tmp_path):
    def train(steps, resume=False, **options):
        options = {"use_cpu": True, "bf16": False, "save_steps": 1, "learning_rate": 1e-2} | options
        args = SFTConfig(str(tmp_path / "out"), max_steps=steps, **options)
        trainer = SFTTrainer(model_folder, args, None, [{"text": "aaaa"}], [{"text": "QRSTUVW" * 9}])
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    return train


def picks(folder):
    """The choice in the folder, in two copies with opposite file times, and in a copy with the files of format 1."""
    found = []
    for sign in (1, -1, 0):
        copy = shutil.copytree(folder, folder.with_name(f"copy{sign}"))
        for path in copy.rglob("*"):
            os.utime(path, (0, 1000 + sign * ("checkpoint-" in str(path.relative_to(copy)))))
        for file in copy.rglob("engine.json") if sign == 0 else ():
            newer = ("format_version", "keeps_best", "supersedes")
            file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k not in newer}))
        found.append(str(Path(newest_model(copy)).relative_to(copy)))
        shutil.rmtree(copy)
    return found


def test_a_saved_model_counts_until_the_script_trains_on(train, tmp_path):
    trainer, out = train(2), tmp_path / "out"
    assert picks(out) == ["checkpoint-2"] * 3
    trainer.model.model.norm.weight.data += 1
    trainer.model.save_pretrained(out)
    assert picks(out)[:2] == ["."] * 2
    train(3, resume=True)
    assert picks(out)[:2] == ["checkpoint-3"] * 2


def test_a_model_that_an_earlier_run_saved_does_not_count(train, tmp_path):
    train(2).save_model()
    train(1, seed=1, learning_rate=1e-3)
    assert picks(tmp_path / "out") == ["checkpoint-1"] * 3


def test_load_best_model_at_end_is_honoured_with_or_without_save_model(train, tmp_path):
    trainer = train(3, load_best_model_at_end=True, **BEST)
    assert trainer.state.best_global_step == 1
    assert picks(tmp_path / "out") == ["checkpoint-1"] * 3
    trainer.save_model()
    assert picks(tmp_path / "out") == ["."] * 3


def test_a_best_model_that_was_only_noted_is_not_the_result(train, tmp_path):
    assert train(3, **BEST).state.best_global_step == 1
    assert picks(tmp_path / "out")[:2] == ["checkpoint-3"] * 2
