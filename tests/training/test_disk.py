"""A run stores its weights once, knows how much disk it needs, and does not start without that."""

import shutil
from types import SimpleNamespace

import pytest
import tiny

import grouptune
from grouptune.core.errors import InputError
from grouptune.runs.checkpoints import copy_model


@pytest.fixture
def recipe(tmp_path):
    tiny.save_model(tmp_path / "model")
    return {
        "method": "sft",
        "output_dir": str(tmp_path / "run"),
        "model": {"name": str(tmp_path / "model")},
        "data": {"train": [{"text": f"row {number}"} for number in range(8)]},
        "run": {"steps": 4, "prompts_per_step": 2, "save_every": 1},
    }


def stored_bytes(folder):
    files = {file.stat().st_ino: file.stat().st_size for file in folder.glob("*/*.safetensors")}
    return sum(files.values())


def leave_free(monkeypatch, size):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**12, free=size))


@pytest.mark.parametrize("adapter", [None, {"rank": 64}])
def test_check_foresees_the_disk_use_and_the_final_model_adds_none(recipe, tmp_path, adapter):
    recipe["adapter"] = adapter
    expected = grouptune.check(recipe).estimate.disk
    final = grouptune.train(recipe).model_dir
    assert (expected.kept, expected.most) == (2, 3)
    assert stored_bytes(tmp_path / "run") == pytest.approx(expected.kept_bytes, rel=0.05)
    [weights] = final.glob("*.safetensors")
    assert weights.samefile(tmp_path / "run" / "checkpoint-4" / weights.name)


@pytest.mark.parametrize("command", [grouptune.check, grouptune.train])
def test_a_run_that_cannot_fit_is_refused_before_its_first_step(recipe, tmp_path, monkeypatch, command):
    leave_free(monkeypatch, 1000)
    with pytest.raises(InputError, match=r"GB of disk for checkpoints.*lower run.keep_checkpoints"):
        command(recipe)
    assert not list(tmp_path.glob("run/checkpoint-*"))


def test_a_run_that_has_only_its_final_model_to_write_needs_no_room(recipe, monkeypatch):
    final = grouptune.train(recipe, "run.save_every=3").model_dir
    shutil.rmtree(final)
    leave_free(monkeypatch, 1000)
    assert (grouptune.train(recipe, "run.save_every=3").model_dir / "model.safetensors").is_file()


def test_a_step_that_both_saves_and_evaluates_counts_once(recipe):
    recipe["data"]["eval"] = [{"text": "held out"}]
    recipe["run"] |= {"save_every": 2, "eval_every": 2, "keep_best": "eval_loss", "keep_checkpoints": 5}
    assert grouptune.check(recipe).estimate.disk.most == len([0, 2, 4])


@pytest.mark.slow
@pytest.mark.parametrize("command", [grouptune.check, grouptune.train])
def test_what_a_killed_run_left_of_a_checkpoint_counts_as_room(recipe, tmp_path, monkeypatch, command):
    grouptune.train(recipe, "run.steps=2")
    leftover = shutil.copytree(tmp_path / "run" / "checkpoint-2", tmp_path / "run" / "checkpoint-3.partial")
    size = sum(file.stat().st_size for file in leftover.iterdir())
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(total=10**12, free=size * (not leftover.exists()))
    )
    command(recipe)
    assert leftover.exists() == (command is grouptune.check)


def test_a_copy_keeps_the_further_tokenizers_of_a_processor(tmp_path):
    for name in ("qformer_tokenizer", "checkpoint-1"):
        (tmp_path / "model" / name).mkdir(parents=True)
        (tmp_path / "model" / name / "tokenizer.json").touch()
    copy_model(tmp_path / "model", tmp_path / "copy")
    assert [file.parent.name for file in tmp_path.glob("copy/*/*")] == ["qformer_tokenizer"]
