import json
import math
from collections import Counter
from itertools import islice

import pytest
import torch
from safetensors.torch import load_file
from tiny_agents import Echo, Stage

import grouptune
from grouptune.commands.check_view import describe_check
from grouptune.core.errors import InputError
from grouptune.data.order import EndlessOrder, MixedOrder, RowOrder
from grouptune.data.sources.loading import load_source
from grouptune.data.sources.row_hashes import hash_rows
from grouptune.engine.sampling.protocol import Sampler
from grouptune.export.usage import Usage
from grouptune.recipe.loading import load_recipe
from grouptune.runs.record import SavedRun
from grouptune.training.inference.generation import Answerer
from grouptune.training.inference.saved_model import find_model
from grouptune.training.job import Job
from grouptune.training.task_job import load_task_tables

REWARDS = """
def small(completion_ids, **_):
    return [sum(ids) % 5 for ids in completion_ids]

def large(completion_ids, **_):
    return [1000 * (sum(ids) % 7) for ids in completion_ids]

def flat(completion_ids, **_):
    return [0.0] * len(completion_ids)
"""


@pytest.fixture
def mixture(tmp_path, model_folder):
    """Two tasks in a recipe file, whose rewards have one name and scales a thousand times apart."""
    for name, count in (("one", 9), ("two", 5)):
        rows = (
            {name: f"{name} {number}", "gold": "ab"[number % 2] * len(name + "x" * count)} for number in range(count)
        )
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "scores.py").write_text(REWARDS)
    (tmp_path / "mixture.toml").write_text(f"""
        output_dir = "run"
        model = {{ name = {json.dumps(model_folder)}, dtype = "float32" }}
        data = {{ hold_out = 2 }}
        sampling = {{ group_size = 4, max_tokens = 6 }}
        optimizer = {{ learning_rate = 1e-3 }}
        run = {{ steps = 2, prompts_per_step = 4 }}
        [[tasks]]
        name = "one"
        weight = 3
        data = {{ train = "one.jsonl", prompt = "First: {{one}}" }}
        rewards = [{{ use = "scores.py:small", name = "score" }}]
        [[tasks]]
        name = "two"
        data = {{ train = "two.jsonl", prompt = "Second: {{two}}" }}
        rewards = [{{ use = "scores.py:large", name = "score" }}]
        sampling = {{ max_tokens = 2 }}
    """)
    return tmp_path / "mixture.toml"


SFT = ("method=sft", "sampling={}", "tasks.one.rewards=[]", "tasks.two.rewards=[]", "tasks.two.sampling={}")
SFT += ('data.completion="{gold}"',)


def weights_of(result):
    return load_file(result.model_dir / "model.safetensors")


@pytest.mark.parametrize("weights", [(3, 1), (0.1, 0.7, 0.2), (1, 1, 1, 1, 100)])
def test_tasks_get_their_shares_and_go_through_their_rows(weights):
    names = dict(zip("abcde", weights, strict=False))

    def order(seed):
        return MixedOrder({name: RowOrder(range(7), 5, seed) for name in names}, names, 5, 1, seed)

    drawn = [row for step in range(1, 201) for row in order(0).rows(step)]  # a new order for each step, as on resuming
    for end in range(5, 1001, 5):
        counts = Counter(task for task, _ in drawn[:end])
        assert counts.total() == end
        assert all(abs(counts[name] - end * weight / sum(weights)) < 2 for name, weight in names.items())
    for name in names:
        assert sorted(islice((row for task, row in drawn if task == name), 7)) == list(range(7))
    assert order(1).rows(1) != order(0).rows(1)


def test_an_endless_task_takes_each_row_once_however_late_the_step():
    order = MixedOrder({"a": EndlessOrder(4, 1, 0), "b": RowOrder(range(3), 4, 0)}, {"a": 1, "b": 1}, 4, 1, 0)
    rows = [row for step in (10**9, 10**9 + 1) for task, row in order.rows(step) if task == "a"]
    assert rows == list(range(2 * 10**9 - 2, 2 * 10**9 + 2))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tasks.three.weight=2", "there is no task 'three'"),
        ("tasks.two.name=One", "two tasks are named"),
        ("tasks.two.name=a/b", "a task's name is a letter"),
        ("tasks.two.weight=0", "tasks.two.weight: must be greater than 0"),
        ("tasks.two.data.promt=x", "unknown key 'tasks.two.data.promt'"),
        ("tasks.two.sampling.temperature=0.5", r"temperature is the same for all tasks"),
        ("tasks.two.rewards=[]", "task 'two': GRPO needs at least one"),
        ("rewards.0.weight=2", "say which task it is for, as in tasks.one.rewards.0.weight"),
        ("data.train=other.jsonl", "say which task it is for"),
        ("environment.timeout=2", "say which task it is for"),
        ("data.drop_last=true", "does nothing in a mixture"),
    ],
)
def test_a_mistake_is_refused_by_name(mixture, override, message):
    with pytest.raises(InputError, match=message):
        load_recipe(mixture, [override])


@pytest.mark.parametrize("table", ['[[rewards]]\nuse = "math"', '[environment]\nuse = "consulting"'])
def test_a_table_that_no_task_would_read_is_refused(mixture, table):
    mixture.write_text(f"{mixture.read_text()}\n{table}")
    with pytest.raises(InputError, match=r"stands outside \[\[tasks\]\]"):
        load_recipe(mixture)


def test_shared_keys_are_defaults_and_overrides_reach_every_task(mixture):
    def settings(*overrides):
        tasks = load_recipe(mixture, overrides).by_task
        return {name: (task.data.hold_out, task.sampling.max_tokens) for name, task in tasks.items()}

    assert settings() == {"one": (2, 6), "two": (2, 2)}
    assert settings("sampling.max_tokens=9", "data.hold_out=3") == {"one": (3, 9), "two": (3, 9)}
    assert settings("tasks.two.data.hold_out=1", "tasks.0.sampling.max_tokens=3") == {"one": (2, 3), "two": (1, 2)}
    assert settings("rewards.0.weight=2", "task=two") == {"two": (2, 2)}
    assert load_recipe(mixture).by_task["two"].data.train == str(mixture.with_name("two.jsonl"))


def test_a_default_skips_a_task_that_cannot_use_it(mixture):
    more = """
        [[tasks]]
        name = "game"
        environment = { use = "consulting" }
        [[tasks]]
        name = "tested"
        data = { train = "one.jsonl", eval = "two.jsonl" }
        rewards = [{ use = "math" }]
    """
    mixture.write_text(mixture.read_text() + more)
    assert [task.data.hold_out for task in load_recipe(mixture).by_task.values()] == [2, 2, None, None]
    overridden = load_recipe(mixture, ["data.hold_out=3"])
    assert [task.data.hold_out for task in overridden.by_task.values()] == [3, 3, None, None]


def test_the_datas_seed_alone_decides_the_order_of_the_rows(mixture):
    def rows(seed):
        order = Job(load_recipe(mixture, ["data.seed=7", f"seed={seed}"])).order
        return [order.rows(step) for step in (1, 2)]

    assert rows(0) == rows(1) == rows(2)


def test_a_server_and_an_export_suit_the_task_with_tools_and_long_answers(mixture, model_folder):
    agent = """
        [[tasks]]
        name = "support"
        data = { train = "one.jsonl" }
        agent = { use = "support.py:solve", response_template = "hermes" }
        sampling = { max_tokens = 500 }
    """
    mixture.write_text(mixture.read_text() + agent)
    overrides = [f"model.name={model_folder}", 'sampling.stop=["all"]', 'tasks.two.sampling.stop=["two"]']
    served = Answerer(mixture, overrides, writes_prompts=False)
    assert (served.sampling.max_tokens, served.sampling.stop) == (500, ["all"])
    assert served.agent.response_template == "hermes"
    run = SavedRun.of(load_recipe(mixture).model_dump(), {})
    assert Usage.of(model_folder, run, True).call_format == "hermes"


def test_a_task_without_held_out_rows_can_be_chosen_from_a_run_that_keeps_its_best(mixture):
    overrides = ["run.keep_best=eval_reward", "tasks.two.data={ train = 'two.jsonl', eval = 'one.jsonl' }"]
    mixture.write_text(mixture.read_text().replace("data = { hold_out = 2 }", ""))
    assert not find_model(mixture, [*overrides, "task=one"]).recipe.has_held_out


def test_tasks_are_decoded_together_and_scaled_apart(mixture, monkeypatch):
    stage, calls, generate = (
        Stage(mixture, "objective.scale_rewards=batch", "run.prompts_per_step=8"),
        [],
        Sampler.generate,
    )
    monkeypatch.setattr(Sampler, "generate", lambda *args, **keys: calls.append(generate(*args, **keys)))
    batch = stage.collect()
    assert len(calls) == 1
    assert Counter(batch.tasks) == {"one": 24, "two": 8}
    for task, longest in (("one", 6), ("two", 2)):
        rewards = torch.tensor([[a.reward for a in g.answers] for g in batch.samples if g.task == task]).double()
        expected = (rewards - rewards.mean(-1, keepdim=True)) / (rewards.std() + 1e-4)
        torch.testing.assert_close(batch.advantages[[own == task for own in batch.tasks]], expected.flatten())
        assert batch.metrics[f"tasks/{task}/rewards/score/mean"] == pytest.approx(rewards.mean().item())
        assert batch.metrics[f"tasks/{task}/completions/max_length"] == longest
    assert batch.metrics["reward"] == pytest.approx(sum(a.reward for g in batch.samples for a in g.answers) / 32)


def test_a_tied_group_is_replaced_from_its_own_task(mixture):
    batch = Stage(mixture, "objective.resample_tries=2", "tasks.two.rewards.0.use=scores.py:flat").collect()
    assert Counter(batch.tasks) == {"one": 12, "two": 4}
    assert batch.metrics["resampled_groups"] >= 2


def test_stop_strings_end_only_their_own_tasks_answers(mixture):
    letters = json.dumps([chr(code) for code in range(33, 127)])
    batch = Stage(mixture, f"tasks.one.sampling.stop={letters}", "sampling.max_tokens=20").collect()
    stops = {task: {a.stop for g in batch.samples if g.task == task for a in g.answers} for task in ("one", "two")}
    assert "stop_string" in stops["one"] - stops["two"]


def test_sft_logs_each_tasks_loss_as_the_stock_model_gives_it(mixture):
    stage = Stage(mixture, *SFT, "run.token_budget=40")
    batch, model = stage.collect(), stage.engine.policy.model
    stage.engine.start_training(1)
    metrics, losses = stage.engine.forward_backward(batch), {"one": [], "two": []}
    for task, episode in zip(batch.tasks, batch.episodes, strict=True):
        logprobs = model(torch.tensor([episode.tokens])).logits[0].log_softmax(-1)
        losses[task] += [-logprobs[place - 1, episode.tokens[place]].item() for place in episode.loss_positions]
    for task, own in losses.items():
        assert metrics[f"tasks/{task}/loss"] == pytest.approx(sum(own) / len(own), rel=1e-4)


def test_a_row_that_another_task_trains_on_is_not_held_out(mixture, caplog):
    overrides = ("tasks.two.data={ train = 'two.jsonl', eval = 'one.jsonl', prompt = '{gold}' }",)
    job = Stage(mixture, *overrides, "tasks.one.data.prompt='{gold}'").job
    assert "among the training rows of the task 'one'" in caplog.text
    assert "tasks.two.data.eval" not in job.tables


def test_a_task_whose_held_out_rows_were_all_trained_on_does_not_stop_an_evaluation(mixture):
    recipes = load_recipe(mixture, ["tasks.two.data.eval=two.jsonl"]).by_task
    trained = load_source(recipes["two"].data_request, "train")
    earlier = {"run": hash_rows(trained, recipes["two"].data_request)}
    assert list(load_task_tables(recipes, False, earlier)) == ["one"]


def test_a_column_of_the_predictions_means_the_same_for_all_tasks(mixture, model_folder, tmp_path):
    rows = tmp_path / "two.jsonl"
    rows.write_text(rows.read_text().replace("{", '{"task": "its own", '))
    grouptune.evaluate(mixture, f"model.name={model_folder}", predictions=tmp_path / "answers.jsonl")
    records = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())
    assert {(record["task"], record["task_"]) for record in records} == {(None, "one"), ("its own", "two")}


def test_an_error_in_the_rows_names_the_task(mixture):
    with pytest.raises(InputError, match=r"task 'two': .*two\.jsonl.*'one'"):
        Stage(mixture, "tasks.two.data.prompt='{one}'")


@pytest.mark.slow
def test_a_run_logs_each_task_resumes_exactly_and_serves_every_command(mixture, tmp_path):
    options = ("objective.passes=2", "run.keep_best=eval_tasks/two/reward")
    whole = grouptune.train(mixture, *options[:1], "run.steps=4", "output_dir=whole")
    grouptune.train(mixture, *options[:1], "run.steps=1")  # in the middle of a batch's updates
    resumed = grouptune.train(tmp_path / "run", "run.steps=4")
    assert all(torch.equal(value, weights_of(resumed)[name]) for name, value in weights_of(whole).items())
    last = [row for row in whole.log_history if "eval_reward" in row][-1]
    assert last["eval_reward"] == pytest.approx(
        0.75 * last["eval_tasks/one/reward"] + 0.25 * last["eval_tasks/two/reward"]
    )
    errors = 0.75 * last["eval_tasks/one/reward_stderr"], 0.25 * last["eval_tasks/two/reward_stderr"]
    assert last["eval_reward_stderr"] == pytest.approx(math.hypot(*errors))

    with pytest.raises(InputError, match=r"tasks\.two\.weight was 1\.0 and is now 2\.0"):
        grouptune.train(tmp_path / "run", "run.steps=5", "tasks.two.weight=2")
    grouptune.train(tmp_path / "run", "run.steps=5", "tasks.two.rewards.0.timeout=9", options[1])

    scores = grouptune.evaluate(tmp_path / "whole", predictions=tmp_path / "answers.jsonl")
    assert scores["eval_tasks/two/reward"] == last["eval_tasks/two/reward"]
    tasks = [json.loads(line)["task"] for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
    assert tasks == ["one", "one", "two", "two"]
    assert "eval_tasks/one/reward" not in grouptune.evaluate(tmp_path / "whole", "task=two")
    with pytest.raises(InputError, match="Choose one with task=NAME: one, two"):
        grouptune.generate(tmp_path / "whole", ["x"])
    assert grouptune.generate(tmp_path / "whole", ["x"], "task=two")[0]["prompt"][0]["content"] == "Second: x"
    grouptune.export(tmp_path / "whole", tmp_path / "export")
    card = (tmp_path / "export" / "README.md").read_text()
    assert all(text in card for text in ("First: {one}", "### The task `two`", "[[tasks]]", "tasks/two/reward"))

    with (tmp_path / "two.jsonl").open("a") as rows:
        rows.write('{"two": "new", "gold": "a"}\n')
    with pytest.raises(InputError, match=r"the rows of .*tasks\.two\.data\.train have changed"):
        grouptune.train(tmp_path / "run", "run.steps=6")


@pytest.mark.slow
def test_check_judges_each_task(mixture):
    overrides = ("tasks.two.rewards.0.use=scores.py:flat", "tasks.two.weight=0.01", "objective.minibatches=2")
    result = grouptune.check(mixture, *overrides)
    assert ("two", "dead_reward") in [(finding.task, finding.code) for finding in result.findings]
    assert "dead_reward" not in [finding.code for finding in result.tasks["one"].findings]
    first, second = describe_check(result, load_recipe(mixture, overrides)).split("== Task two ==")
    assert "First: one" in first
    assert "Second: two" in second


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "metrics"),
    [
        (SFT, ["loss"]),
        ((*SFT, "tasks.one.data.packing=true", "data.max_length=200"), ["loss"]),
        (("method=rloo", "objective.beta=0.1", "objective.normalise_advantages=true"), ["reward"]),
        (("method=distill", "distillation.teacher=MODEL"), ["loss", "completions/mean_length"]),
    ],
)
def test_other_methods_take_mixtures(mixture, model_folder, overrides, metrics):
    log = grouptune.train(mixture, *(text.replace("MODEL", model_folder) for text in overrides)).log_history
    keys = {key for row in log for key, value in row.items() if math.isfinite(value)}
    assert {
        f"{kind}tasks/{task}/{name}" for kind in ("", "eval_") for task in ("one", "two") for name in metrics
    } <= keys


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpo", "kto", "reward"])
def test_preferences_take_mixtures(tmp_path, model_folder, method):
    def rows(name):
        answers = (
            {"completion": "yes", "label": name == "a"} if method == "kto" else {"chosen": "yes", "rejected": "no"}
        )
        return [{"prompt": f"{name} {number}?", **answers} for number in range(6)]

    tasks = [{"name": name, "data": {"train": rows(name), "hold_out": 2}} for name in "ab"]
    run = {"steps": 2, "prompts_per_step": 4}
    recipe = {
        "method": method,
        "output_dir": tmp_path / "run",
        "model": {"name": model_folder},
        "tasks": tasks,
        "run": run,
    }
    first, step, *_ = grouptune.train(recipe).log_history
    assert step["loss"] == pytest.approx((step["tasks/a/loss"] + step["tasks/b/loss"]) / 2)
    assert first["eval_loss"] == pytest.approx((first["eval_tasks/a/loss"] + first["eval_tasks/b/loss"]) / 2)


def ask_twice(row, base_url, api_key):
    from openai import OpenAI

    client, messages = OpenAI(base_url=base_url, api_key=api_key), [{"role": "user", "content": row["question"]}]
    for _ in range(2):
        text = client.chat.completions.create(model="any", messages=messages).choices[0].message.content or ""
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "Again."}]
    return sum(text.encode()) % 3


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 2])
def test_rewards_an_environment_and_an_agent_train_together(tmp_path, model_folder, staleness):
    questions = [{"question": f"Question {number}"} for number in range(8)]
    plain = {"train": questions, "prompt": "{question}", "hold_out": 2}
    tasks = [
        {
            "name": "plain",
            "data": plain,
            "rewards": [{"use": lambda completion_ids, **_: list(map(sum, completion_ids))}],
        },
        {"name": "game", "environment": {"use": Echo, "eval_episodes": 2}},
        {"name": "agent", "data": {"train": questions, "hold_out": 2}, "agent": {"use": ask_twice}},
    ]
    recipe = {
        "output_dir": tmp_path / "run",
        "model": {"name": model_folder, "dtype": "float32"},
        "tasks": tasks,
        "sampling": {"group_size": 3, "max_tokens": 4, "max_staleness": staleness},
        "run": {"steps": 4, "prompts_per_step": 3},
    }
    log = grouptune.train(recipe).log_history
    steps, last = [row for row in log if "grad_norm" in row], [row for row in log if "eval_reward" in row][-1]
    assert [(row["tasks/game/turns/mean"], row["tasks/agent/turns/mean"]) for row in steps] == [(3, 2)] * 4
    assert all(row["grad_norm"] > 0 and math.isfinite(row["tasks/plain/reward"]) for row in steps)
    assert all(row.get("staleness/max", 0) <= staleness for row in steps)
    assert all(math.isfinite(last[f"eval_tasks/{task['name']}/reward"]) for task in tasks)
