"""Runs that are shaped like other trainers' published ones: their schedules, metrics and best checkpoint."""

import json
import math

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import grouptune
from grouptune.engine.optimizer import Optimizer
from grouptune.engine.settings import OptimizerSettings
from grouptune.models.weights import MasterWeights


def reference_rows(real_data, name):
    return json.loads((real_data.parent / "logs" / "reference" / f"{name}.json").read_text())["log_history"]


def steps(result):
    return [row for row in result.log_history if "loss" in row]


@pytest.mark.parametrize(
    ("name", "schedule", "peak", "warmup", "total"),
    [
        ("emotion", "cosine", 5e-7, 0, 100),
        ("maths", "cosine", 3e-6, 0.1, 138),
        ("consulting", "linear", 1e-6, 0, 304),
        ("supervised", "linear", 5e-5, 0, 37620),
        ("detection", "linear", 1e-6, 0, 714),
    ],
)
def test_schedules_give_the_reference_runs_rates(real_data, name, schedule, peak, warmup, total):
    settings = OptimizerSettings(learning_rate=peak, schedule=schedule, warmup_steps=warmup)
    optimizer = Optimizer(MasterWeights(tiny.make_model(num_hidden_layers=1), torch.float32), settings, total, False)
    logged = {row["step"]: row["learning_rate"] for row in reference_rows(real_data, name) if "learning_rate" in row}
    # These logs hold the rate after a step, which is the rate that the next step uses.
    rates = {step: optimizer.step(step + 1)["learning_rate"] for step in logged}
    assert rates == pytest.approx(logged, abs=1e-12 * peak, rel=0)


def test_a_run_can_log_all_that_the_reference_runs_do(project, real_data):
    settings = ["run.diagnostics=true", "objective.beta=0.1"]
    history = [
        row for name in ("grpo", "sft") for row in grouptune.train(project.with_stem(name), *settings).log_history
    ]
    names = ("emotion", "maths", "consulting", "supervised", "detection")
    theirs = {key for name in names for row in reference_rows(real_data, name) for key in row}
    assert {key for key in theirs if not key.startswith("rewards/")} | {"rewards/letters"} <= set().union(*history)


def test_diagnostics_equal_a_calculation_on_the_stock_models(project, model_folder):
    answers = {}

    def keep(prompts, completion_ids, trainer_state, **_):
        answers[trainer_state.global_step] = list(zip(prompts, completion_ids, strict=True))
        return [ids[0] % 3 for ids in completion_ids]

    tokenizer = tiny.make_tokenizer()
    tiny.save_model(project.parent / "start", eos_token_id=list(range(2, 60)))
    recipe = {
        "output_dir": project.parent / "run",
        "model": {"name": project.parent / "start", "dtype": "float32"},
        "data": {"train": [{"prompt": "one"}, {"prompt": "two"}]},
        "sampling": {"max_tokens": 6, "temperature": 0.9},
        "rewards": [{"use": keep}],
        "objective": {"beta": 0.1},
        "optimizer": {"learning_rate": 1e-2},
        "run": {"steps": 2, "save_every": 1, "diagnostics": True},
    }
    row = steps(grouptune.train(recipe))[1]
    models = [AutoModelForCausalLM.from_pretrained(project.parent / name) for name in ("run/checkpoint-1", "start")]
    by_answer = []
    for prompt, ids in answers[1]:
        episode = tiny.episode(tokenizer.encode(prompt), ids)
        policy, reference = (
            torch.distributions.Categorical(logits=tiny.stock_logits(model, episode, len(tokenizer)) / 0.9)
            for model in models
        )
        own, start = policy.log_prob(torch.tensor(ids)), reference.log_prob(torch.tensor(ids))
        d = own - start
        by_answer.append(
            {
                "k1_kl": d,
                "kimi_kl": d**2 / 2,
                "k3_kl": (-d).exp() + d - 1,
                "ppl": -own,
                "delta_ref_ppl": start - own,
                "entropy_loss": -policy.entropy(),
                "delta_ref_entropy_loss": reference.entropy() - policy.entropy(),
            }
        )
    expected = {name: sum(one[name].mean().item() for one in by_answer) / len(by_answer) for name in by_answer[0]}
    assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert len({len(ids) for _, ids in answers[1]}) > 2


def test_sft_evaluates_each_epoch_and_keeps_the_best_model(project):
    recipe = project.with_stem("sft")
    settings = ["run.epochs=25", "optimizer.learning_rate=1e-2", "run.eval_every=epoch", "run.keep_best=eval_loss"]
    result = grouptune.train(recipe, *settings, "data.completion={text}", "run.log_every=10", "run.keep_checkpoints=1")
    losses = {row["step"]: row["eval_loss"] for row in result.log_history if "eval_loss" in row}
    best = min(losses, key=losses.get)
    assert list(losses) == list(range(0, 76, 3))
    assert 0 < best < 75
    assert {path.name for path in result.model_dir.parent.glob("checkpoint-*")} == {
        f"checkpoint-{best}",
        "checkpoint-75",
    }
    assert grouptune.evaluate(recipe, "data.completion={text}")["eval_loss"] == pytest.approx(losses[best])

    rows, summary = steps(result), result.log_history[-1]
    assert [row["step"] for row in rows] == [*range(10, 71, 10), 75]
    assert summary["train_loss"] == pytest.approx(
        (10 * sum(row["loss"] for row in rows[:-1]) + 5 * rows[-1]["loss"]) / 75
    )
    size = tiny.make_model().num_parameters(exclude_embeddings=True)
    assert summary["total_flos"] == 6 * size * rows[-1]["num_tokens"]


@pytest.mark.parametrize(("useful_rows", "tries"), [("xy", 20), ("", 3)])
def test_tied_groups_are_resampled_a_bounded_number_of_times(project, useful_rows, tries):
    (project.parent / "my_rewards.py").write_text(
        "def letters(label, **_):\n"
        f"    return [n % 2 if name in {useful_rows!r} else 0 for n, name in enumerate(label)]\n"
    )
    rows = steps(grouptune.train(project, f"objective.resample_tries={tries}", "rewards.1.weight=0"))
    saved = [json.loads(line) for path in project.parent.glob("run/samples/train-*") for line in path.open()]
    assert len(saved) == 6
    assert {len({answer["reward"] for answer in group["answers"]}) for group in saved} == {2 if useful_rows else 1}
    assert max(row["frac_reward_zero_std"] for row in rows) > 0  # of the first draw
    assert {row["frac_tied_after_resampling"] for row in rows} == {0 if useful_rows else 1}
    assert useful_rows or [row["resampled_groups"] for row in rows] == [3 * tries] * 2
    assert math.isfinite(rows[0]["loss"])
