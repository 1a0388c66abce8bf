"""Programs and run folders of a release keep working."""

import shutil
from pathlib import Path

import interface
import pytest
from transformers import AutoModelForCausalLM, TrainerState
from typer.testing import CliRunner

import grouptune
from grouptune.commands import app


def test_the_public_interface_is_the_pinned_one():
    pinned, present = set(interface.PINNED.read_text().splitlines()), interface.present()
    assert pinned - present == set(), "users' programs rely on these"
    assert present - pinned == set(), "if these are meant to stay for good, run: python tests/interface.py"


def test_a_run_of_format_1_opens_and_resumes(tmp_path, capsys):
    """It was stopped at step 3, between two updates on the same answers. Never write this folder again."""
    project = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "project")
    assert TrainerState.load_from_json(project / "run" / "trainer_state.json").global_step == 3
    assert CliRunner().invoke(app, ["doctor", str(project / "run"), "--html", tmp_path / "report.html"]).exit_code == 0
    grouptune.export(project / "run", tmp_path / "plain")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "plain").config.hidden_size == 8

    history = grouptune.train(project / "recipe.toml", "run.steps=6").log_history
    assert "from step 3 to 6" in capsys.readouterr().err
    # From an unbroken run of the release that wrote the folder.
    expected = [0.9404266, 0.6110250, 1.0590276, 1.0578545, 0.6980834, 0.7023578]
    assert [row["grad_norm"] for row in history if "grad_norm" in row] == pytest.approx(expected, abs=1e-5)
