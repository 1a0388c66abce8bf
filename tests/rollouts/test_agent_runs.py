"""Whole runs with an agent, through the commands and methods that users have."""

import base64
import io
import json
import math
import re
import time
from pathlib import Path

import pytest
import tiny
import tiny_vision
import torch
from command_line import json_lines, log_of, run
from safetensors.torch import load_file
from tiny_agents import Stage, agent_recipe, ask, rewriting_agent, user

import grouptune
from grouptune.training.loop.step import Progress

pytestmark = pytest.mark.slow


def showing_agent(row, base_url, api_key):
    """Shows one picture, then another in the same chat, and then the second alone to a helper."""

    def picture(number):
        tiny_vision.photo(number).save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return user([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": row["question"]}])

    messages = [picture(0)]
    messages += [*ask(base_url, api_key, messages), picture(1)]
    said = ask(base_url, api_key, messages) + ask(base_url, api_key, [picture(1)])
    return sum(json.dumps(said).encode()) % 7


def test_the_manuals_agent_is_checked_trained_scored_and_diagnosed(tmp_path, model_folder):
    page = (Path(__file__).parents[2] / "docs/guide/agents.md").read_text(encoding="utf-8")
    recipe, program = (re.search(f"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("toml", "python"))
    (tmp_path / "my_agent.py").write_text(program)
    (file := tmp_path / "agent.toml").write_text(recipe.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model_folder))
    rows = [{"question": f"What is {n} + 2?", "answer": str(n + 2)} for n in range(6)]
    (tmp_path / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    small = ["data.hold_out=2", "sampling.group_size=2", "sampling.max_tokens=3", "run.prompts_per_step=2"]
    assert "Check your answer." in run("check", file, *small).output
    run("train", file, *small)
    folder = tmp_path / "runs/agent"
    assert {row["turns/mean"] for row in log_of(folder) if "reward" in row} == {3}
    assert grouptune.evaluate(folder)["eval_rewards/agent/mean"] == 0
    [record] = grouptune.generate(folder, rows[:1])
    assert isinstance(record["prediction"], str)


def test_the_report_shows_each_branch_and_the_doctor_an_agents_failures(tmp_path, model_folder):
    def solve(row, base_url, api_key):
        if (reward := rewriting_agent(row, base_url, api_key)) < 3:
            raise ValueError("<b>no luck</b>")
        return reward

    grouptune.train(agent_recipe(tmp_path, model_folder, solve), "run.steps=4")
    [group, _] = json_lines((tmp_path / "run/samples/train-000001.jsonl").read_text())
    assert [message["role"] for message in group["prompt"]] == ["system", "user"]
    first, helper, rest = ["assistant", "user", "assistant"], ["user", "assistant"], ["user", "assistant"] * 3
    assert [own["role"] for own in group["answers"][0]["messages"]][:13] == [*first, "branch", *helper, "branch", *rest]
    page = (tmp_path / "run/report.html").read_text()
    assert "It keeps the first 1 of the earlier messages" in page
    assert "&lt;b&gt;no luck" in page
    assert "agent failed on" in " ".join(run("doctor", tmp_path / "run").output.split())


@pytest.mark.parametrize("has_images", [False, True])
def test_a_run_resumes_between_the_updates_on_a_batch_with_branches(tmp_path, model_folder, monkeypatch, has_images):
    model = tiny_vision.save_model(tmp_path / "model") if has_images else model_folder
    agent, restored, read = showing_agent if has_images else rewriting_agent, [], Progress.read
    monkeypatch.setattr(Progress, "read", lambda *args: (restored.append(read(*args)), restored[-1])[1])
    settings = ["objective.passes=2", "objective.ratio=sequence", "optimizer.schedule=constant"]
    settings += ["optimizer.adam_epsilon=1e-2", "run.prompts_per_step=1"]
    whole = grouptune.train(agent_recipe(tmp_path / "whole", model, agent), *settings, "run.steps=3")
    grouptune.train(agent_recipe(tmp_path, model, agent), *settings, "run.steps=1")
    resumed = grouptune.train(agent_recipe(tmp_path, model, agent), *settings, "run.steps=3", "agent.timeout=99")
    assert {len(episode.branches) for episode in restored[0].batches[0].episodes} == {2 if has_images else 3}
    weights = (load_file(result.model_dir / "model.safetensors") for result in (whole, resumed))
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


def test_each_branch_is_scored_with_its_own_pictures(tmp_path):
    stage = Stage(agent_recipe(tmp_path, tiny_vision.save_model(tmp_path / "model"), showing_agent))
    episodes = stage.collect().episodes
    assert sorted(len(branch.images) for branch in episodes[0].branches) == [1, 2]
    for episode, scores in zip(episodes, stage.engine.logprobs(episodes), strict=True):
        torch.testing.assert_close(scores.logprobs, torch.tensor(episode.logprobs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["rloo", "distill", "entropy"])
def test_each_method_that_samples_trains_on_branches(tmp_path, model_folder, method):
    settings = {
        "rloo": ["method=rloo", "objective.beta=0.1"],
        "distill": ["method=distill", f"distillation.teacher={tiny.save_model(tmp_path / 'teacher', 'qwen3')}"],
        "entropy": ["objective.entropy_coef=0.1", "objective.top_entropy_quantile=0.5", "objective.loss=grpo"],
    }[method]

    def first_step(folder, budget):
        source = agent_recipe(folder, model_folder, rewriting_agent)
        row = grouptune.train(source, *settings, "run.steps=1", f"run.token_budget={budget}").log_history[0]
        return row["loss"], row["grad_norm"]

    assert (apart := first_step(tmp_path / "apart", 90)) == pytest.approx(first_step(tmp_path, 2000), abs=1e-4)
    assert apart[1] > 0


def test_an_agent_is_one_task_of_a_mixture_and_may_outlast_a_step(tmp_path, model_folder):
    def slow(row, base_url, api_key):
        reward = rewriting_agent(row, base_url, api_key)
        time.sleep(1.0 * (row["question"] == "Question 0?"))
        return reward + rewriting_agent({"question": "Again?"}, base_url, api_key)

    source = agent_recipe(tmp_path, model_folder, slow)
    own = {key: source.pop(key) for key in ("agent", "data")}
    plain = {"data": {"train": [{"prompt": "Hi"}] * 4}, "rewards": [{"use": "length"}]}
    source["tasks"] = [{"name": "own", **own}, {"name": "plain", **plain}]
    history = grouptune.train(source, "sampling.max_staleness=2", "run.steps=6", "data.shuffle=false").log_history
    assert all(math.isfinite(row["tasks/own/reward"] + row["tasks/plain/reward"]) for row in history[:-1])
    assert {row["tasks/own/turns/mean"] for row in history[:-1]} == {10}
