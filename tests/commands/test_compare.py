"""`grouptune compare` on real runs of tiny models. `eval` of each side is the oracle."""

import json
import math
import os
import weakref

import pytest
import tiny
import tiny_agents
from command_line import json_lines, refusal, run
from scipy import stats

import grouptune
from grouptune.training.inference.saved_model import SavedModel

SAMPLED = "sampling.eval_temperature=1.0", "sampling.eval_group_size=2"


@pytest.fixture
def folder(project, monkeypatch):
    """The project's folder as the working directory, with twelve held-out rows."""
    rows = [{"text": f"remark {number}", "label": "xyz"[number % 3], "half": number // 6} for number in range(12)]
    write_rows(project.parent / "validation.jsonl", rows)
    monkeypatch.chdir(project.parent)
    return project.parent


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def sides(result, metric):
    return result["overall"][metric]["a"], result["overall"][metric]["b"]


def test_a_run_is_compared_with_its_start_on_the_draws_of_eval(folder, model_folder, monkeypatch):
    grouptune.train("grpo.toml", "optimizer.learning_rate=3e-2", *SAMPLED)
    by_row = []
    for overrides in ([f"model.name={model_folder}"], []):
        grouptune.evaluate("run", *overrides, predictions="out.jsonl")
        rewards = [row["reward"] for row in json_lines((folder / "out.jsonl").read_text())]
        by_row.append([sum(rewards[n : n + 2]) / 2 for n in range(0, 24, 2)])
    load, models = SavedModel.engine, []

    def engine(self, job):
        assert not any(model() for model in models), "an earlier model is still in memory"
        models.append(weakref.ref((own := load(self, job)).model))
        return own

    monkeypatch.setattr(SavedModel, "engine", engine)
    result = json.loads(run("compare", "run", "--by", "half", "--json").stdout)
    assert (result["a"], result["b"], len(models)) == (f"{model_folder} (the starting model)", "run/final", 2)
    before, after = by_row
    assert result["overall"]["reward"]["interval"] == pytest.approx(
        stats.ttest_rel(after, before).confidence_interval()
    )
    assert result["by"]["half"]["1"]["reward"]["difference"] == pytest.approx((sum(after[6:]) - sum(before[6:])) / 6)
    [page] = (folder / "run" / "predictions").glob("*.html")
    most = max(range(12), key=lambda row: after[row] - before[row])
    assert page.read_text().partition("validation.jsonl, line ")[2].startswith(f"{most + 1} ")

    same = run("compare", "run", "run/final", "--html", page).stdout
    assert "No difference: reward is the same on each of 12 rows" in same
    for arguments, message in (
        (["run", "--by", "hafl"], "Did you mean 'half'?"),
        (["run", "--html", "train.jsonl"], "is not a report"),
        ([model_folder, model_folder], "Add --recipe FILE"),
        ([folder / "runn", "run"], "Did you mean 'run'?"),
        (["sft.toml"], "has no trained run"),
        (["run", f"model.name={model_folder}"], "as an argument"),
        (["run", "run", "run"], "takes two models"),
    ):
        assert message in refusal("compare", *arguments)
    assert len(models) == 4


@pytest.mark.slow
def test_runs_keep_their_own_prompts_and_neither_is_scored_on_its_training_rows(folder):
    seen = json_lines((folder / "validation.jsonl").read_text())[:4]
    write_rows(folder / "more.jsonl", seen)
    write_rows(folder / "rest.jsonl", json_lines((folder / "validation.jsonl").read_text())[4:])
    grouptune.train(
        "sft.toml", "output_dir=a", "data.train=more.jsonl", "data.eval=train.jsonl", "data.prompt=Hm {text}"
    )
    grouptune.train("sft.toml", "output_dir=b")
    result = grouptune.compare("a", "b")
    losses = [grouptune.evaluate(name, "data.eval=rest.jsonl")["eval_loss"] for name in "ab"]
    assert (sides(result, "loss"), result["overall"]["loss"]["rows"]) == (pytest.approx(losses), 8)
    assert "A's own run differs in data.eval." in result["notes"][0]
    assert "A is asked as in its own run, which differs in data.prompt." in result["notes"][1]
    assert grouptune.compare("sft.toml", None, "output_dir=b")["b"] == "b/final"
    assert "remark" in next((folder / "b" / "predictions").glob("*.html")).read_text()


@pytest.mark.slow
def test_losses_of_two_tokenizers_are_compared_for_whole_rows_and_an_overlong_row_keeps_its_place(folder, model_folder):
    rows = [{"text": "x" * 300, "label": "x"}, {"text": "a", "label": "yyyy"}, {"text": "b", "label": "z"}]
    write_rows(folder / "validation.jsonl", rows)
    (tokenizer := tiny.make_tokenizer()).add_tokens(["yy"])
    other = tiny.save_model(folder / "other", tokenizer=tokenizer, vocab_size=len(tokenizer))
    result = grouptune.compare(model_folder, other, "data.max_length=100", recipe="sft.toml", by="label")
    assert (result["metric"], result["overall"]["loss_per_row"]["rows"]) == ("loss_per_row", 2)
    by_label = {label: own["loss_per_row"] for label, own in result["by"]["label"].items() if own}
    per_token = math.log(len(tokenizer))  # the models are random
    assert by_label["yyyy"]["difference"] == pytest.approx(-2 * per_token, rel=0.25)
    assert by_label["z"]["difference"] == pytest.approx(0, abs=0.5 * per_token)
    assert "different tokenizers" in result["notes"][0]
    assert not (folder / "sft").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "metric"), [("dpo", "rewards/accuracies"), ("reward", "accuracy"), ("kto", "loss"), ("distill", "loss")]
)
def test_runs_on_preferences_and_teachers_get_the_scores_of_eval(tmp_path, model_folder, method, metric):
    rows = [{"prompt": f"a{n}", "chosen": " b" * (1 + n % 3), "rejected": " c"} for n in range(12)]
    if method in ("kto", "distill"):
        rows = [{"prompt": f"a{n}"} | {"completion": " b", "label": n % 2 == 0} for n in range(12)]
    write_rows(tmp_path / "rows.jsonl", [{"prompt": row["prompt"]} for row in rows] if method == "distill" else rows)
    recipe = {"method": method, "output_dir": tmp_path / "run", "model": {"name": model_folder, "dtype": "float32"}}
    recipe |= {"data": {"train": tmp_path / "rows.jsonl", "hold_out": 6}, "optimizer": {"learning_rate": 1e-2}}
    if method == "distill":
        teacher = tiny.save_model(tmp_path / "teacher", seed=1)
        recipe |= {"distillation": {"teacher": teacher}, "sampling": {"max_tokens": 4}}
    grouptune.train(recipe | {"run": {"steps": 2, "prompts_per_step": 3}})
    result, expected = grouptune.compare(tmp_path / "run"), grouptune.evaluate(tmp_path / "run")
    assert (result["metric"], result["overall"][metric]["rows"]) == (metric, 6)
    assert [sides(result, name)[1] for name in (metric, "loss")] == pytest.approx(
        [expected[f"eval_{metric}"], expected["eval_loss"]]
    )
    if method == "dpo":
        assert (sides(result, metric)[0], sides(result, "loss")[0]) == pytest.approx((0.5, math.log(2)))
        spelt_otherwise = os.path.relpath(model_folder)
        assert sides(grouptune.compare(spelt_otherwise, tmp_path / "run"), metric)[0] == 0.5
        later = {"output_dir": tmp_path / "later", "model": {"name": tmp_path / "run", "dtype": "float32"}}
        grouptune.train(recipe | later | {"run": {"steps": 1, "prompts_per_step": 3}})
        result = grouptune.compare(tmp_path / "run", tmp_path / "later")
        assert (sides(result, metric)[0], "differs in preference.reference" in result["notes"][0]) == (0.5, True)


@pytest.mark.slow
def test_episodes_of_an_environment_are_paired_by_their_seeds(tmp_path, model_folder):
    recipe = tiny_agents.recipe(tmp_path, model_folder, {"use": tiny_agents.Echo, "eval_episodes": 4})
    history = grouptune.train(recipe, "optimizer.learning_rate=3e-2").log_history
    result = grouptune.compare(recipe, html=tmp_path / "page.html")
    logged = [row["eval_reward"] for row in history if "eval_reward" in row]
    assert sides(result, "reward") == pytest.approx((logged[0], logged[-1]))
    assert "heard" in (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_a_mixture_is_compared_task_by_task(folder, model_folder):
    def task(name, share, rows, **own):
        data = {"train": "train.jsonl", "eval": "validation.jsonl", "eval_rows": rows, "prompt": name + " {text}"}
        return {"name": name, "weight": share, "data": data, "rewards": [{"use": "my_rewards.py:letters", **own}]}

    recipe = {"output_dir": "mixed", "model": {"name": model_folder, "dtype": "float32"}}
    recipe |= {"tasks": [task("one", 3, 4), task("two", 1, 12, weight=5.0)], "optimizer": {"learning_rate": 3e-2}}
    grouptune.train(
        recipe | {"sampling": {"max_tokens": 6, "group_size": 4}, "run": {"steps": 2, "prompts_per_step": 4}}
    )
    result, expected = grouptune.compare("mixed", by="task"), grouptune.evaluate("mixed")
    assert sides(result, "reward")[1] == pytest.approx(expected["eval_reward"])
    for name, rows in (("one", 4), ("two", 12)):
        own = result["tasks"][name]["reward"]
        assert (own["b"], own["rows"]) == (pytest.approx(expected[f"eval_tasks/{name}/reward"]), rows)


@pytest.mark.slow
def test_an_agent_gets_the_same_draws_from_both_models(tmp_path, model_folder):
    recipe = tiny_agents.agent_recipe(tmp_path, model_folder, tiny_agents.rewriting_agent)
    overrides = "data.hold_out=2", "optimizer.learning_rate=3e-2", *SAMPLED
    history = grouptune.train(recipe, *overrides).log_history
    logged = [row["eval_reward"] for row in history if "eval_reward" in row]
    assert sides(grouptune.compare(recipe, None, *overrides), "reward") == pytest.approx((logged[0], logged[-1]))
