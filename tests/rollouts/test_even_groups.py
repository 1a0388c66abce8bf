"""`sampling.even_draws` reaches single answers, environments and agents, and a resumed run keeps its samples."""

import pytest
import tiny
import torch
from tiny_agents import Echo, Stage, agent_recipe, ask, recipe, user

import grouptune

ROWS = [{"prompt": f"Question {number}?"} for number in range(8)]


def one_call(row, base_url, api_key):
    return len(ask(base_url, api_key, [user(row["question"])])[0]["content"])


def length(completions, **_):
    return [sum(str(each).encode()) % 7 for each in completions]


def single_turns(folder, model):
    return recipe(folder, model, None) | {"environment": None, "data": {"train": ROWS}, "rewards": [{"use": length}]}


RECIPES = {
    "answers": single_turns,
    "environment": lambda folder, model: recipe(folder, model, Echo),
    "agent": lambda folder, model: agent_recipe(folder, model, one_call),
}


@pytest.mark.parametrize("kind", RECIPES)
def test_a_group_begins_at_evenly_spaced_points_of_the_stock_distribution(tmp_path, model_folder, kind):
    stage = Stage(RECIPES[kind](tmp_path, model_folder))
    episodes = stage.collect().episodes
    for group in (episodes[:4], episodes[4:]):
        prompt = torch.tensor([group[0].tokens[: group[0].loss_positions[0]]], device=tiny.DEVICE)
        logits = stage.engine.policy.model(prompt).logits[0, -1, : stage.job.method.vocabulary]
        points = logits.softmax(0).cumsum(0)[sorted(episode.loss_tokens[0] for episode in group)]
        assert points.diff().tolist() == pytest.approx([0.25] * 3, abs=0.05)


@pytest.mark.slow
def test_a_resumed_run_with_even_draws_ends_with_the_same_weights(tmp_path, model_folder):
    def weights(name, *stops):
        for steps in stops:
            options = "optimizer.schedule=constant", f"run.steps={steps}"
            final = grouptune.train(single_turns(tmp_path / name, model_folder), *options).model_dir
        return (final / "model.safetensors").read_bytes()

    assert weights("whole", 4) == weights("resumed", 2, 4) != weights("short", 2)
