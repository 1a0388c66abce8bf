import contextlib
import re
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

import grouptune
from grouptune.data.sources.loading import load_source
from grouptune.recipe.loading import load_recipe
from grouptune.recipe.settings import Recipe
from grouptune.rollouts.environments.settings import EnvironmentSettings
from scripts import write_keys

ROOT = Path(__file__).parent.parent
MANUAL = (ROOT / "docs" / "reference/recipes.md").read_text(encoding="utf-8")


def test_every_key_and_built_in_reward_has_a_description():
    classes = {"": Recipe} | {f"{name}.": kind for name, kind in write_keys.tables().items()}
    rows = [row for prefix, kind in classes.items() for row in write_keys.rows(kind, prefix)]
    assert ("`sampling.top_p`", "number, above 0, at most 1", "`1.0`") in [row[:3] for row in rows]
    assert [key for key, *_, description in rows if not description] == []
    assert [name for name, summary, _ in write_keys.built_in_rewards() if not summary] == []


def test_the_page_of_keys_is_current():
    assert write_keys.PAGE.read_text(encoding="utf-8") == write_keys.page(), "run: python scripts/write_keys.py"


def test_the_manuals_recipe_and_program_run(project, model_folder, monkeypatch, capsys):
    recipe, program = (re.search(f"```{kind}\n(.*?)```", MANUAL, re.DOTALL)[1] for kind in ("toml", "python"))
    project.with_stem("recipe").write_text(recipe.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model_folder))
    monkeypatch.chdir(project.parent)
    exec(program, {})
    assert "runs/emotion/final" in capsys.readouterr().out


def test_the_manuals_environment_trains(tmp_path, model_folder):
    page = (ROOT / "docs" / "guide/environments.md").read_text(encoding="utf-8")
    recipe, program = (re.search(f"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("toml", "python"))
    (tmp_path / "game.py").write_text(program)
    (tmp_path / "game.toml").write_text(recipe)
    history = grouptune.train(tmp_path / "game.toml", f"model.name={model_folder}", "run.steps=1").log_history
    assert history[1]["rewards/tries/mean"] < 0


def block(page, kind, number=0):
    return re.findall(f"```{kind}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)[number]


def test_the_manuals_reward_adapter_and_stopping_rule_train(project):
    project.with_name("my_rewards.py").write_text(block("guide/rewards.md", "python"))
    recipe = tomllib.loads(project.read_text().replace("letters", "brevity"))
    for table, keys in tomllib.loads(block("guide/adapters.md", "toml") + block("guide/checking.md", "toml")).items():
        recipe[table] = keys | recipe.get(table, {})
    with contextlib.chdir(project.parent):
        result = grouptune.train(recipe)
    assert result.log_history[1]["rewards/brevity/mean"] < 0
    assert (result.model_dir / "base_quantization.json").is_file()


def test_the_manuals_image_recipe_trains(photo_project):
    rows = photo_project.with_name("train.jsonl")
    rows.write_text(rows.read_text().replace('"bbox"', '"label": "cat", "bbox"'))
    photo_project.write_text(block("guide/images.md", "toml"))
    assert (
        "rewards/iou/mean" in grouptune.train(photo_project, "model.name=model", "sampling.max_tokens=3").log_history[0]
    )


def test_the_manuals_exported_model_answers(project, monkeypatch, capsys):
    monkeypatch.chdir(project.parent)
    grouptune.export(grouptune.train(project, "adapter.rank=2").model_dir.parent, "my-model")
    exec(block("guide/exporting.md", "python"), {})
    assert "'role': 'assistant'" in capsys.readouterr().out


def test_the_manuals_callback_and_server_address_are_valid():
    callbacks = []
    exec(block("guide/checking.md", "python"), {"trainer": SimpleNamespace(add_callback=callbacks.append)})
    assert callbacks[0].stop_on == {"saturated"}
    assert EnvironmentSettings(**tomllib.loads(block("guide/environments.md", "toml", 2))["environment"]).action_field


def test_the_readmes_recipe_and_the_engines_programs_run(project, model_folder, monkeypatch):
    monkeypatch.chdir(project.parent)
    name, scope = "HuggingFaceTB/SmolLM2-135M-Instruct", {}
    project.write_text(block("../README.md", "toml").replace(name, model_folder))
    assert "eval_reward" in grouptune.train(project).log_history[0]
    for page, number in (("../README.md", 0), ("guide/engine.md", 0), ("guide/engine.md", 1)):
        exec(block(page, "python", number).replace(name, model_folder), scope)
    assert (scope["engine"].steps_taken, Path("my-model/model.safetensors").is_file()) == (1, True)


def test_the_paths_on_the_page_of_internals_exist():
    page, source = (ROOT / "docs" / "internals.md").read_text(encoding="utf-8"), ROOT / "src" / "grouptune"
    paths = {path for path in re.findall(r"`([\w/]+(?:\.py|\.h|/))`", page) if "NAME" not in path} - {"site/"}
    assert len(paths) > 30
    assert [path for path in paths if not (ROOT / path).exists() and not any(source.rglob(path))] == []


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            file = page.parent / (target or page.name)
            assert file.exists(), page.name
            titles = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles], page.name


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.toml")), ids=lambda path: path.name)
def test_the_examples_recipes_are_valid(path):
    assert Path(load_recipe(path).output_dir).parent == ROOT.resolve() / "runs"


def test_the_manuals_row_function_and_task_give_rows(tmp_path):
    (tmp_path / "sums.py").write_text(block("guide/data.md", "python"))
    recipe = {"output_dir": tmp_path, "model": {"name": "any"}} | tomllib.loads(block("guide/data.md", "toml"))
    assert load_source(load_recipe(recipe).data_request, "train")[0]["task"] == "chain_sum"
    recipe["data"] = {"train": f"{tmp_path}/sums.py:rows", "source_kwargs": {"largest": 0}}
    assert load_source(load_recipe(recipe).data_request, "train")[0] == {"prompt": "0 + 0 =", "answer": 0}
