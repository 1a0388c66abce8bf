"""Runs that a release stored resume as that release would have gone on. Never write their folders again."""

import json
import shutil
from pathlib import Path

import pytest

import grouptune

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
