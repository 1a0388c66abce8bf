"""What a run records is what it was given: no input is rewritten, no secret is stored, and no default shifts."""

import json
from contextlib import nullcontext

import pytest

import grouptune
from grouptune import InputError
from grouptune.recipe.loading import load_recipe, unset_values
from grouptune.runs.record import SavedRun
from grouptune.training import recipe_run
from grouptune.training.recipes import open_recipe

LOOKS_SECRET = "GET /items?sort_key={text}&token=abc at ftp://me:pw@host, Bearer 0123456789abcdefgh, my-project-name"


def store(project, *overrides):
    recipe = load_recipe(project, overrides)
    SavedRun.of(recipe.model_dump(), unset_values(recipe)).write()
    return recipe, project.with_name("run")


@pytest.mark.parametrize(
    "override",
    [
        ("data.prompt", LOOKS_SECRET),
        ("data.prompt", [{"role": "system", "content": LOOKS_SECRET}]),
        ("data.chat_template_kwargs", {"password": LOOKS_SECRET}),
        ("sampling.stop", [LOOKS_SECRET, "***"]),
        ("rewards.1", {"use": "match", "pattern": r"\?api_key=(\w+)"}),
        ("rewards.0.options", {"sort_key": "name", "eos_token": "</s>", "path": "/items?sort_key=id"}),
    ],
    ids=lambda override: override[0],
)
def test_an_input_that_looks_like_a_secret_is_stored_as_it_is(project, override, monkeypatch):
    monkeypatch.setenv("PROJECT_KEY", "my-project-name")
    recipe, run = store(project, override)
    assert open_recipe(run).model_dump() == recipe.model_dump()


@pytest.mark.parametrize(
    ("environment", "key"),
    [
        ({"use": "wss://me:hunter2@example.org/ws"}, "use"),
        ({"use": "https://example.org/?api_key=hunter2"}, "use"),
        ({"use": "https://example.org", "headers": {"X-Pass": "hunter2"}}, "headers.X-Pass"),
        ({"use": "game.py:Game", "kwargs": {"db": {"password": "hunter2"}}}, "kwargs.db.password"),
        ({"use": "game.py:Game", "kwargs": {"token": "hunter2"}}, "kwargs.token"),
        ({"use": "game.py:Game", "kwargs": {"stores": ["postgres://me:hunter2@db/x"]}}, "kwargs.stores.0"),
    ],
)
def test_a_secret_is_not_stored_and_is_asked_for_again(project, environment, key):
    recipe, run = store(project, ("environment", environment))
    assert "hunter2" not in (run / "recipe.json").read_text()
    with pytest.raises(InputError, match=f"does not hold the secret in environment.{key}. Give it again"):
        open_recipe(run)
    assert open_recipe(run, runnable=False).data == recipe.data
    assert open_recipe(run, [("environment", environment)]).environment.kwargs == recipe.environment.kwargs


@pytest.mark.parametrize(
    ("key", "value", "secret"),
    [
        ("environment", {"use": "wss://me:hunter2@example.org/ws"}, "environment.use"),
        ("environment", {"use": "game.py:Game", "kwargs": {"password": "hunter2"}}, "environment.kwargs.password"),
        ("rewards", [{"use": "judge", "base_url": "https://me:hunter2@example.org"}], "rewards.0.base_url"),
        ("data", {"train": "rows.py:make", "source_kwargs": {"token": "hunter2"}}, "data.source_kwargs.token"),
        ("agent", {"command": ["node", "a.js", "--api-key", "hunter2"]}, "agent.command.3"),
        ("agent", {"command": ["node", "a.js", "--password=hunter2", "--max-tokens", "9"]}, "agent.command.2"),
        ("agent", {"command": ["env", "SEARCH_API_KEY=hunter2", "node", "a.js"]}, "agent.command.1"),
        ("agent", {"command": ["node", "a.js", "postgres://me:hunter2@db/x"]}, "agent.command.2"),
    ],
)
def test_a_tasks_secret_is_not_stored_and_is_asked_for_again(tmp_path, key, value, secret):
    task = {"data": {"train": "rows.jsonl"}, "rewards": [{"use": "math"}]}
    tasks = [{"name": "open", **task}, {"name": "closed", **task, key: value}]
    recipe, run = load_recipe({"output_dir": tmp_path, "model": {"name": "any"}, "tasks": tasks}), tmp_path
    SavedRun.of(recipe.model_dump(), unset_values(recipe)).write()
    assert "hunter2" not in (run / "recipe.json").read_text()
    with pytest.raises(InputError, match=f"does not hold the secret in tasks.closed.{secret}. Give it again"):
        open_recipe(run, ["task=closed"])
    assert open_recipe(run, ["task=open"]).tasks == recipe.tasks[:1]
    assert open_recipe(run, [(f"tasks.closed.{key}", value)]).tasks == recipe.tasks


def test_a_chosen_task_keeps_its_own_stored_defaults(tmp_path):
    tasks = [{"name": name, "data": {"train": "rows.jsonl"}} for name in ("first", "second")]
    tasks[0]["data"]["shuffle"] = True
    recipe = load_recipe({"method": "sft", "output_dir": tmp_path, "model": {"name": "any"}, "tasks": tasks})
    saved = SavedRun.of(recipe.model_dump(), unset_values(recipe))
    saved.recipe["tasks"][1]["data"]["shuffle"] = saved.defaults["tasks.1.data.shuffle"] = False  # as if it once was
    saved.write()
    (tmp_path / "final").mkdir()
    assert [task.data.shuffle for task in open_recipe(tmp_path).tasks] == [True, False]
    assert [task.data.shuffle for task in open_recipe(tmp_path, ["task=second"]).tasks] == [False]


def test_a_prompt_reaches_the_samples_and_a_later_evaluation_unchanged(project):
    run = grouptune.train(project, f"data.prompt={LOOKS_SECRET}").model_dir.parent
    sampled = json.loads((run / "samples" / "eval-000002.jsonl").read_text().splitlines()[0])
    assert sampled["prompt"][0]["content"] == LOOKS_SECRET.replace("{text}", "comment 7")
    assert (
        grouptune.evaluate(run)["eval_entropy"]
        == grouptune.evaluate(project, f"data.prompt={LOOKS_SECRET}")["eval_entropy"]
    )


@pytest.mark.parametrize(("rival", "outcome"), [("seed=1", "seed was 1 and is now 0"), ("seed=0", None)])
def test_a_run_that_ends_while_another_starts_in_its_folder_is_left_alone(project, rival, outcome, monkeypatch):
    run, lock, written = project.with_name("run"), recipe_run.locked_for_all, {}

    def lock_after_the_rival(*arguments):
        monkeypatch.setattr(recipe_run, "locked_for_all", lock)
        grouptune.train(project, rival)
        written.update({file: file.read_bytes() for file in run.rglob("*.*") if file.is_file()})
        return lock(*arguments)

    monkeypatch.setattr(recipe_run, "locked_for_all", lock_after_the_rival)
    with pytest.raises(InputError, match=outcome) if outcome else nullcontext():
        grouptune.train(project)
    assert run / "recipe.json" in written
    assert {file: file.read_bytes() for file in run.rglob("*.*") if file.is_file()} == written


def test_a_run_keeps_its_defaults_through_every_resume_and_a_new_run_does_not(project):
    grouptune.train(project, "run.steps=1")
    saved = json.loads((file := project.with_name("run") / "recipe.json").read_text())
    saved["recipe"]["optimizer"]["adam_beta2"] = saved["defaults"]["optimizer.adam_beta2"] = 0.5  # as if it once was
    file.write_text(json.dumps(saved))
    for steps, source in enumerate((project, file.parent, project), 2):
        grouptune.train(source, f"run.steps={steps}")
        assert SavedRun.read(file.parent).settings["optimizer.adam_beta2"] == 0.5
    assert open_recipe(file.parent, [f"output_dir={project.with_name('new')}"]).optimizer.adam_beta2 == 0.999
    with pytest.raises(InputError, match=r"optimizer\.adam_beta2 was 0\.5 and is now 0\.999"):
        grouptune.train(project, "optimizer.adam_beta2=0.999")


def test_a_key_that_was_set_and_is_now_left_out_is_a_change(project):
    grouptune.train(project, "optimizer.adam_beta2=0.5")
    with pytest.raises(InputError, match=r"optimizer\.adam_beta2 was 0\.5 and is now 0\.999"):
        grouptune.train(project)


@pytest.mark.parametrize(
    ("name", "text", "stored"),
    [
        ("openai_key", "a1b2c3d4e5f6g7h8i9j0k1", "***"),
        ("slack_token", "xoxb-1234567890-abcdefghij", "***"),
        ("pwd", "hunter2", "***"),
        ("database", "Server=db;Password=hunter2;Port=1", "Server=db;Password=***;Port=1"),
        ("dsn", "host=db password=hunter2 port=1", "host=db password=*** port=1"),
        ("sort_key", "time_of_the_last_purchase", "time_of_the_last_purchase"),
        ("eos_token", "<|reserved_special_token_12|>", "<|reserved_special_token_12|>"),
    ],
)
def test_a_credential_under_a_name_of_the_users_own_is_hidden_and_a_setting_is_not(name, text, stored):
    record = SavedRun.of({"output_dir": "run", "environment": {"kwargs": {name: text}}}, {})
    assert record.recipe["environment"]["kwargs"][name] == stored
    assert record.hidden == ([] if stored == text else [f"environment.kwargs.{name}"])
