"""`grouptune init`, and the recipes that it writes."""

import runpy
from pathlib import Path

import every_recipe
import numpy as np
import pytest
from every_recipe import run
from PIL import ImageColor

from grouptune.core.errors import InputError
from grouptune.recipe.loading import load_recipe
from grouptune.recipe.starter import STARTERS, write_starter

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return every_recipe.save_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_init_lists_every_recipe_and_writes_nothing(tmp_path):
    listed = dict(line.split(maxsplit=1) for line in run("init").splitlines())
    assert listed.keys() == STARTERS.keys() >= {"label", "math", "boxes", "custom", "sft"}
    assert listed["label"] == "GRPO: give each text its label."
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", STARTERS)
def test_a_recipe_is_valid_and_keeps_its_runs_in_the_folder(name, tmp_path):
    recipes = write_starter(name, tmp_path).recipes
    assert recipes[-1] == Path(f"{name}.toml")
    assert {Path(load_recipe(path).output_dir).parent for path in recipes} == {tmp_path.resolve() / "runs"}


def test_init_overwrites_nothing(tmp_path):
    Path("train.jsonl").write_text("mine")
    assert "no sample data, because train.jsonl exists" in run("init", "boxes")
    with pytest.raises(InputError, match=r"boxes\.toml exists already"):
        write_starter("boxes", tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"boxes.toml", "train.jsonl"}
    assert Path("train.jsonl").read_text() == "mine"


@pytest.mark.parametrize(
    "name",
    [name if name == "label" else pytest.param(name, marks=pytest.mark.slow) for name in STARTERS],
)
def test_a_recipe_passes_check_trains_and_exports(name, models):
    run("export", every_recipe.try_recipe(name, models), "plain")
    assert Path("plain", "model.safetensors").is_file()


@pytest.mark.parametrize("name", STARTERS)
def test_a_recipe_is_in_the_gallery(name):
    assert f"`{name}`" in (ROOT / "docs" / "guide/examples.md").read_text(encoding="utf-8")


def test_a_comment_is_kept_if_its_emotions_are_in_one_group(monkeypatch):
    monkeypatch.setattr("datasets.load_dataset", every_recipe.stand_in_set)
    code = runpy.run_path(STARTERS["emotion"] / "go_emotions.py")
    assert len(code["GROUP_OF"]) == 28
    labels = {row["text"]: row["label"] for row in code["test"]()}
    assert (labels["test 2"], labels["test 4"]) == ("sadness", "joy")  # grief; pride and love
    assert "test 5" not in labels  # grief and love


def test_a_generated_box_is_tight_around_its_shape():
    rows = runpy.run_path(STARTERS["shapes"] / "pictures.py")["rows"]
    for row in (row for seed in range(20) for row in rows(seed)):
        is_shape = (np.array(row["image"].crop(row["bbox"])) == ImageColor.getrgb(row["label"].split()[0])).all(-1)
        assert is_shape.any(0).all()
        assert is_shape.any(1).all()
