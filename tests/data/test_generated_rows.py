"""Rows from a function, and from reasoning-gym."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import reasoning_gym
from safetensors.torch import load_file
from tiny_rewards import built
from torch.testing import assert_close

import grouptune
from grouptune.core.episodes import Answer, Episode, Prompt
from grouptune.data.sources.loading import load_source, load_tables
from grouptune.recipe.loading import load_recipe
from grouptune.rewards.protocol import Context
from grouptune.training.job import Job, model_info

CODE = """
import os, random

def rows(seed, word="n"):
    return {"text": f"{word} {seed}", "label": "xyz"[seed % 3]}

def pairs(seed):
    return [rows(seed, word) for word in "ab"]

def listed():
    return map(rows, range(5))

def unseeded(seed):
    return rows(random.getrandbits(60))

def uneven(seed):
    return [rows(seed)] * (1 + seed % 2)

def nothing(seed):
    pass

def fails_late(seed):
    if seed == 100_000_070 and (fault := os.environ.get("FAULT")):
        return {"raise": lambda: 1 / 0, "gap": dict, "long": lambda: rows(seed, "a" * 99)}[fault]()
    return rows(seed)
"""
GENERATED = ["data.train=make.py:rows", "data.eval=make.py:rows", "data.eval_rows=3"]


@pytest.fixture
def recipe(project):
    project.with_name("make.py").write_text(CODE)
    return project


def job_of(recipe, *overrides):
    settings = load_recipe(recipe, [*GENERATED, *overrides])
    return Job(settings, model_info(settings))


def texts(job, step):
    return [job.tables["data.train"][row]["text"] for _, row in job.order.rows(step)]


def test_steps_take_new_seeds_without_end_and_none_that_is_held_out(recipe):
    job = job_of(recipe)
    assert texts(job, 1) == ["n 100000000", "n 100000001", "n 100000002"]
    assert texts(job, 1_000_001)[0] == "n 103000000"
    assert texts(job_of(recipe, "seed=1"), 1)[0] == texts(job_of(recipe, "data.seed=1"), 1)[0] == "n 200000000"
    draws = job.order.draws(2)
    assert [row for _, row in next(draws)] == [3, 4, 5]
    assert min(next(draws)).row > 10**7
    for overrides, first in (([], 0), (["seed=1"], 0), (["data.eval_split=validation"], 50_000_000)):
        held_out = job_of(recipe, *overrides).tables["data.eval"]
        assert [row["text"] for row in held_out] == [f"n {first + place}" for place in range(3)]


def test_a_seeds_rows_stay_together_and_get_the_arguments(recipe):
    job = job_of(recipe, "data.train=make.py:pairs", "run.prompts_per_step=4")
    assert texts(job, 2) == ["a 100000002", "b 100000002", "a 100000003", "b 100000003"]
    assert texts(job_of(recipe, "data.source_kwargs.word=w"), 1)[0] == "w 100000000"


def test_hold_out_takes_other_seeds_or_else_splits_a_list(recipe):
    for name, expected in (("rows", ["n 0", "n 1"]), ("listed", ["n 0", "n 2"])):
        settings = load_recipe(recipe, [f"data.train=make.py:{name}", "data.hold_out=2"])
        request = replace(settings.data_request, data=settings.data.model_copy(update={"eval": None}))
        train, held_out = load_tables(request, True, {}).values()
        assert [row["text"] for row in held_out] == expected
        assert not {row["text"] for row in train} & set(expected)


def test_a_fixed_number_of_rows_has_epochs(recipe):
    job = job_of(recipe, "data.train_rows=6", "run.epochs=2", "data.balance=label")
    assert job.steps == 4
    assert sorted(texts(job, 1) + texts(job, 2)) == sorted(texts(job, 3) + texts(job, 4))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.train=make.py:row"], "Did you mean 'rows'"),
        (["data.train=make.py:unseeded"], "different rows for the same seed"),
        (["data.train=make.py:uneven"], "2 rows for the seed 100000001, and 1 for"),
        (["data.train=make.py:nothing"], "seed 100000000: it must return a dict"),
        (["data.source_kwargs.words=1"], "no parameter 'words'. Did you mean 'word'"),
        (["data.source_kwargs.seed=1"], "set data.seed"),
        (["data.train=train.jsonl", "data.eval=train.jsonl", "data.source_kwargs.a=1"], "is for rows from a function"),
        (["run.epochs=1"], "need run.steps"),
        (["data.balance=label"], "cannot be balanced"),
        (["data.eval_split=dev"], '"test" or "validation"'),
        (["data.train=reasoning-gym:chain_sums"], "Did you mean 'chain_sum'"),
        (["data.train=reasoning-gym:gcd", "data.source_kwargs.max_values=1"], "Did you mean 'max_value'"),
        (["data.train=reasoning-gym:gcd", "data.source_kwargs.min_numbers=0"], "min_numbers must be at least 2"),
        (["rewards.1.use=reasoning-gym"], "needs the rows of a task"),
    ],
)
def test_a_bad_source_is_explained(recipe, overrides, message):
    with pytest.raises(grouptune.InputError, match=message):
        job_of(recipe, *overrides)


@pytest.mark.parametrize(
    ("method", "fault", "message"),
    [
        ("sft", "raise", "it raised ZeroDivisionError"),
        ("grpo", "long", "the prompt has 1.. tokens"),
        pytest.param("sft", "gap", "there is no value for 'text'", marks=pytest.mark.slow),
    ],
)
def test_a_late_bad_row_saves_the_run_which_then_resumes_exactly(recipe, monkeypatch, method, fault, message):
    settings = [*GENERATED, "data.train=make.py:fails_late", "run.prompts_per_step=33", "run.steps=3"]
    settings += ["data.max_length=80"] + ["sampling.group_size=2", "sampling.max_tokens=2"] * (method == "grpo")
    unbroken = grouptune.train(recipe.with_stem(method), *settings, "output_dir=unbroken")
    monkeypatch.setenv("FAULT", fault)
    with pytest.raises(grouptune.InputError, match=f"(?s)fails_late, seed 100000070: {message}.*Step 2 is saved"):
        grouptune.train(recipe.with_stem(method), *settings)
    monkeypatch.delenv("FAULT")
    resumed = grouptune.train(recipe.with_stem(method), *settings)
    assert_close(*(load_file(run.model_dir / "model.safetensors") for run in (resumed, unbroken)), rtol=0, atol=0)
    with pytest.raises(grouptune.InputError, match="have changed"):
        grouptune.train(recipe.with_stem(method), *settings, "data.train=make.py:pairs")


def test_a_step_whose_rows_are_all_too_long_stops_the_run(model_folder, tmp_path):
    data = {"train": lambda seed: {"prompt": "a" * (1 + 9 * (seed >= 100_000_064)), "completion": "b"}, "max_length": 5}
    recipe = {"method": "sft", "output_dir": tmp_path, "model": {"name": model_folder}, "data": data}
    with pytest.raises(grouptune.InputError, match="step 2 has nothing to train on within 5 tokens"):
        grouptune.train(recipe, "run.steps=2", "run.prompts_per_step=64")


def test_a_task_that_cannot_resume_says_so(recipe, monkeypatch, caplog):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    gym_rows(recipe, "ransom_note")
    assert "PYTHONHASHSEED=0" in caplog.text


def gym_rows(recipe, task, *overrides):
    return load_source(load_recipe(recipe, [f"data.eval=reasoning-gym:{task}", *overrides]).data_request, "eval")


def scores(reward, row, *written):
    prompt, context = Prompt(row, "here", "", ()), Context()
    answer = Answer(prompt, Episode((1, 2), (1,)), "")
    return reward([replace(answer, text=text) for text in written], context), [sum(context.counts["timeouts"])]


def test_a_tasks_rows_are_the_librarys_own(recipe):
    rows = gym_rows(recipe, "gcd", "data.source_kwargs.max_value=50", "data.eval_rows=130")
    expected = reasoning_gym.create_dataset("gcd", seed=0, size=130, max_value=50)
    assert [(row["question"], row["answer"]) for row in rows] == [(row["question"], row["answer"]) for row in expected]


@pytest.mark.slow
def test_the_tasks_checker_scores_the_final_answer_within_a_time_limit(recipe):
    row, task = gym_rows(recipe, "lcm")[0], reasoning_gym.create_dataset("lcm")
    right, wordy = row["answer"], f"It is {row['answer']}"
    written = f" {right}\n", f"<think>1</think><answer>{right}</answer>", wordy, "x"
    partial = task.score_answer(wordy, row)
    assert 0 < partial < 1
    assert scores(built("reasoning-gym", [row], exact=True, timeout=20), row, *written) == ([1, 1, 0, 0], [0])
    assert scores(reward := built("reasoning-gym", [row], timeout=2), row, *written) == ([1, 1, partial, 0], [0])
    row = gym_rows(recipe, "countdown")[0]  # whose checker evaluates the answer
    assert scores(reward, row, "9**9**9**9", row["answer"]) == ([0, 1], [1])


def test_a_recipe_in_python_may_give_the_function_itself(model_folder, tmp_path):
    data = {"train": lambda seed: {"text": str(seed)}, "hold_out": 2}
    recipe = {"method": "sft", "output_dir": tmp_path, "model": {"name": model_folder}, "data": data}
    result = grouptune.train(recipe, "run.steps=2")
    assert [row["epoch"] for row in result.log_history if "loss" in row] == [0.5, 1]
    assert json.loads(Path(tmp_path, "recipe.json").read_text())["recipe"]["data"]["train"] == "<function <lambda>>"
