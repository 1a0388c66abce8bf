"""A recipe's own loss and advantages. The built-in ones are the oracle."""

import re
import tomllib
from contextlib import chdir
from pathlib import Path

import pytest

import grouptune
from grouptune import InputError

PAGE = (Path(__file__).parents[2] / "docs/guide/objectives.md").read_text(encoding="utf-8")
MINE = """
import torch

def clipped(logprobs, old_logprobs, advantage):
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(0.99, 1.01) * advantage)

def standardised(rewards_by_name, lengths):
    assert lengths.shape == (3, 4) and lengths.max() == 6
    rewards = rewards_by_name["letters"] + 0.5 * rewards_by_name["label"]
    return (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)

def away_from_the_reference(logprobs, reference_logprobs):
    return -(logprobs - reference_logprobs - 1).square()

def summed(logprobs): return logprobs.sum()
def constant(old_logprobs): return old_logprobs
def misspelt(log_probs): return log_probs
def raising(**_): raise KeyError("oops")
def flat(rewards): return rewards.flatten()
def undefined(rewards): return rewards * 0 / 0
"""


@pytest.fixture
def train(project):
    project.with_name("mine.py").write_text(MINE + re.search("```python\n(.*?)```", PAGE, re.DOTALL)[1])

    def gradient_norms(*overrides, name="run"):
        with chdir(project.parent):
            log = grouptune.train(project, f"output_dir={name}", *overrides).log_history
        return [row["grad_norm"] for row in log if "grad_norm" in row]

    return gradient_norms


def test_own_functions_that_spell_out_the_defaults_train_as_those_do(train):
    shared = "objective.passes=2", "objective.epsilon=0.01", "objective.beta=0.1", "optimizer.adam_epsilon=1e-3"
    own = train(*shared, "objective.loss=mine.py:clipped", "objective.advantages=mine.py:standardised")
    assert own == pytest.approx(train(*shared, name="built-in"), rel=1e-4)
    assert 0 < own[1] < 0.9 * own[0]  # the second update was clipped


def test_the_manuals_functions_and_table_train(train):
    table = tomllib.loads(re.search("```toml\n(.*?)```", PAGE, re.DOTALL)[1])["objective"]
    assert min(train(*(f"objective.{key}={value}" for key, value in table.items()), name="table")[:1]) > 0
    assert min(train("objective.loss=mine.py:reinforce", "objective.advantages=mine.py:above_median")) > 0


def test_an_own_loss_gets_a_reference_by_naming_it_and_sees_tied_groups(train):
    assert min(train("objective.loss=mine.py:away_from_the_reference", "rewards.0.weight=0", "rewards.1.weight=0")) > 0


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("loss=mine.py:summed", r"objective.loss: summed must return a tensor of shape \[6\].*the shape \[\]"),
        ("loss=mine.py:constant", "without a gradient"),
        ("loss=mine.py:misspelt", "'log_probs', but can take only logprobs"),
        ("loss=mine.py:raising", "raising raised KeyError: 'oops'"),
        ("loss=mine.py:clippd", "Did you mean 'clipped'"),
        ("advantages=mine.py:flat", r"objective.advantages: flat must return a tensor of shape \[3, 4\]"),
        ("advantages=mine.py:undefined", "gave NaN or infinity for a group with the rewards"),
        ("advantages=median", "give a function as file.py:function"),
    ],
)
def test_a_faulty_function_is_explained(train, setting, message):
    with pytest.raises(InputError, match=message):
        train(f"objective.{setting}")


def test_a_recipes_rollout_function_writes_the_answers_and_gives_the_rewards_a_column(project):
    project.with_name("mine.py").write_text("""
def rollout(prompts, generate):
    ids = [[40, 41, ord(prompt[0]["content"][-1])] for prompt in prompts]
    episodes = generate(ids, {"temperature": 0.5, "max_tokens": 3})
    written = {"completion_ids": [e.loss_tokens for e in episodes], "logprobs": [e.logprobs for e in episodes]}
    return {"prompt_ids": ids, "place": list(range(len(prompts))), **written}

def placed(place, **_):
    return place
""")
    with chdir(project.parent):
        log = grouptune.train(project, "sampling.rollout=mine.py:rollout", "rewards.0.use=mine.py:placed").log_history
    assert (log[1]["rewards/placed/mean"], log[1]["completions/max_length"]) == (5.5, 3)
    assert log[1]["sampling/importance_sampling_ratio/min"] < 0.5
    assert log[0]["eval_entropy"] > 1
