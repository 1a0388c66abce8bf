import re
from pathlib import Path

import pytest

import grouptune
from grouptune.recipe.loading import _known_keys, load_recipe
from grouptune.recipe.settings import Recipe

ROOT = Path(__file__).parent.parent
MANUAL = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")


def test_every_key_is_in_the_manual():
    keys = list(_known_keys(Recipe))
    leaves = [key for key in keys if not any(other.startswith(f"{key}.") for other in keys)]
    tables = MANUAL + "".join(
        (ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("objectives.md", "images.md", "environments.md")
    )
    assert [key for key in leaves if f"`{key}`" not in tables] == []


def test_the_manuals_recipe_and_program_run(project, model_folder, monkeypatch, capsys):
    recipe, program = (re.search(f"```{kind}\n(.*?)```", MANUAL, re.DOTALL)[1] for kind in ("toml", "python"))
    project.with_stem("recipe").write_text(recipe.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model_folder))
    monkeypatch.chdir(project.parent)
    exec(program, {})
    assert "runs/emotion/final" in capsys.readouterr().out


def test_the_manuals_environment_trains(tmp_path, model_folder):
    page = (ROOT / "docs" / "environments.md").read_text(encoding="utf-8")
    recipe, program = (re.search(f"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("toml", "python"))
    (tmp_path / "game.py").write_text(program)
    (tmp_path / "game.toml").write_text(recipe)
    history = grouptune.train(tmp_path / "game.toml", f"model.name={model_folder}", "run.steps=1").log_history
    assert history[1]["rewards/tries/mean"] < 0


@pytest.mark.parametrize("path", sorted((ROOT / "recipes").glob("*.toml")), ids=lambda path: path.name)
def test_shipped_recipes_are_valid(path):
    assert Path(load_recipe(path).output_dir).parent == ROOT.resolve() / "runs"
