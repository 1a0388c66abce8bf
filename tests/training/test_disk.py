"""A run stores its weights once, knows how much disk it needs, and does not start without that."""

import shutil
from types import SimpleNamespace

import pytest
import tiny

import grouptune
from grouptune.core.errors import InputError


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
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**12, free=1000))
    with pytest.raises(InputError, match=r"GB of disk for checkpoints.*lower run.keep_checkpoints"):
        command(recipe)
    assert not list(tmp_path.glob("run/checkpoint-*"))
