"""The sampler's, the old and the current log-probs stay apart. TRL is the oracle."""

import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import tiny
import trl
from datasets import Dataset
from safetensors.torch import load_file
from torch.testing import assert_close

import grouptune
import grouptune.trl
from grouptune import InputError
from grouptune.engine.engine import TokenEngine
from tests.trl.test_against_trl import COMMON, ROWS, Gradients, folder, spread  # noqa: F401

STILL = ["optimizer.learning_rate=0", "model.dtype=bfloat16", "objective.epsilon=3e-4", "sampling.max_tokens=24"]
SAMPLING = {**COMMON, "num_generations": 4, "max_completion_length": 12, "shuffle_dataset": False, "max_steps": 2}
SAMPLING |= {"per_device_train_batch_size": 16, "max_grad_norm": 0.0, "adam_epsilon": 0.01, "learning_rate": 0.01}


def column(log, name):
    return [row[name] for row in log if name in row]


@pytest.mark.parametrize(
    "settings",
    [
        ["objective.passes=2", "objective.ratio=sequence"],
        ["objective.passes=2", "objective.minibatches=2", "adapter.rank=4"],
        ["objective.passes=2", "method=rloo"],
        ["objective.minibatches=2", "method=rloo", "objective.beta=0.5"],
    ],
    ids=" ".join,
)
def test_weights_that_do_not_move_clip_nothing_in_bf16(project, settings):
    log = grouptune.train(project, *STILL, *settings, "run.steps=4").log_history
    assert max(column(log, "sampling/sampling_logp_difference/max")) > 3e-3  # ten times the clip range
    assert column(log, "clip_ratio/region_mean") == [0] * 4


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_mixture_of_experts_clips_nothing_and_is_corrected_in_16_bits(project, dtype):
    model = tiny.save_model(project.parent / "experts", "qwen2_moe")
    settings = "objective.passes=2", "objective.ratio=sequence", "objective.router_aux_loss_coef=0.01"
    log = grouptune.train(project, *STILL, *settings, f"model.name={model}", f"model.dtype={dtype}").log_history
    assert column(log, "clip_ratio/region_mean") == [0, 0]
    weights = column(log, "sampling/importance_sampling_ratio/max")
    assert [1 < weight <= 3 for weight in weights] == [True, True] * (dtype == "bfloat16")


def test_rloos_kl_leaves_tied_groups_tied_in_bf16(project):
    (project.parent / "my_rewards.py").write_text("def letters(prompts, **_):\n    return [1.0] * len(prompts)\n")
    log = grouptune.train(project, *STILL, "method=rloo", "objective.beta=0.5", "rewards.1.weight=0").log_history
    assert (column(log, "kl"), column(log, "frac_reward_zero_std")) == ([0, 0], [1, 1])


@pytest.mark.parametrize(("setting", "passes"), [("passes=1", 0), ("passes=2", 1), ("minibatches=2", 1)])
def test_old_logprobs_cost_a_pass_only_for_later_updates(project, monkeypatch, setting, passes):
    calls, score = [], TokenEngine.batch_logprobs
    monkeypatch.setattr(TokenEngine, "batch_logprobs", lambda *given: calls.append(1) or score(*given))
    grouptune.train(project, f"objective.{setting}")
    assert len(calls) == passes


def test_a_run_resumes_exactly_between_the_updates_of_a_batch(project):
    settings = ["model.dtype=bfloat16", "objective.passes=2", "objective.minibatches=2", "objective.epsilon=0.01"]
    settings += ["run.steps=4", "run.save_every=1", "run.keep_checkpoints=4"]
    whole = grouptune.train(project, *settings)
    weights, run = load_file(whole.model_dir / "model.safetensors"), project.parent / "run"
    for name in ("final", "checkpoint-2", "checkpoint-3", "checkpoint-4"):
        shutil.rmtree(run / name)
    resumed = grouptune.train(project, *settings)
    assert_close(load_file(resumed.model_dir / "model.safetensors"), weights, atol=0, rtol=0)
    clipped = column(whole.log_history, "clip_ratio/region_mean")
    assert column(resumed.log_history, "clip_ratio/region_mean") == clipped
    assert min(clipped[1:]) > 0


@pytest.mark.parametrize("rate", [0.0, 3e-3])
def test_the_clip_shares_in_bf16_agree_with_trls(rate, folder, tmp_path, monkeypatch):  # noqa: F811
    options = {"bf16": True, "num_iterations": 2, "learning_rate": rate, "loss_type": "grpo"}
    options |= {"epsilon": 0.1} if rate else {"epsilon": 3e-4, "importance_sampling_level": "sequence"}
    sampled, shares = [], []

    def keep(completion_ids, **others):
        sampled.append(completion_ids)
        return spread(completion_ids, **others)

    for module in (grouptune.trl, trl):
        args = module.GRPOConfig(str(tmp_path / module.__name__), **SAMPLING | options)
        trainer = module.GRPOTrainer(folder, keep, args, Dataset.from_list(ROWS))
        if module is trl:
            monkeypatch.setattr(trainer, "_generate_single_turn", lambda *_, **__: (sampled[0], None, None))
        trainer.train()
        shares.append(column(trainer.state.log_history, "clip_ratio/region_mean"))
    assert shares[0] == pytest.approx(shares[1], abs=0.04 if rate else 0)
    assert (shares[1][1] > 0.1) == bool(rate)


def never_tied(completion_ids, **_):
    return [sum(ids) ** 0.5 for ids in completion_ids]


def from_another_sampler(prompts, trainer):
    """Answers whose log-probs are near the policy's first ones, as if a rounded copy of it had written them."""
    rngs = [np.random.default_rng((ord(prompt[0]["content"][0]), n % 4)) for n, prompt in enumerate(prompts)]
    answers = [rng.integers(40, 90, size=rng.integers(2, 7)).tolist() for rng in rngs]
    logprobs = [rng.normal(-5.9, 0.4, len(answer)).tolist() for rng, answer in zip(rngs, answers, strict=True)]
    logprobs[0][0] = None
    return {"prompt_ids": [[50, 51]] * len(prompts), "completion_ids": answers, "logprobs": logprobs}


@pytest.mark.parametrize(
    "options",
    [
        {"use_vllm": True},
        {"mode": "token_truncate", "clip_max": 1.5, "clip_min": 0.7, "beta": 0.2},
        {"mode": "token_mask", "cap": 1.5, "loss_type": "vespo"},
        {"mode": "sequence_truncate", "clip_max": None, "clip_min": 0.5, "off_policy_mask_threshold": 0.05},
    ],
    ids=str,
)
def test_importance_weights_for_a_rollout_function_equal_trls(options, folder, tmp_path):  # noqa: F811
    own = {(f"vllm_importance_sampling_{k}" if k[:3] in ("mod", "cli", "cap") else k): v for k, v in options.items()}
    results = []
    for module in (grouptune.trl, trl):
        config = SAMPLING | own | {"num_iterations": 2} | ({"use_vllm": False} if module is trl else {})
        args, gradients = module.GRPOConfig(str(tmp_path / module.__name__), **config), Gradients()
        rows = Dataset.from_list(ROWS)
        trainer = module.GRPOTrainer(
            folder, never_tied, args, rows, callbacks=[gradients], rollout_func=from_another_sampler
        )
        if module is trl:  # its loss then takes the log-probs for vLLM's
            trainer.use_vllm, trainer.vllm_generation, trainer._last_loaded_step = True, Mock(), -1
        trainer.train()
        names = ("loss", "sampling/importance_sampling_ratio/mean", "sampling/frac_modified_importance_sampling_ratio")
        results.append(
            (gradients.steps, [value for name in names for value in column(trainer.state.log_history, name)])
        )
    assert_close(*results, atol=1e-4, rtol=1e-3)
    assert 0 < results[0][1][-1] < 1


def test_a_rollout_function_is_corrected_unless_the_script_says_no(folder, tmp_path):  # noqa: F811
    def train(function, **options):
        args = grouptune.trl.GRPOConfig(str(tmp_path), **SAMPLING | {"max_steps": 1}, **options)
        trainer = grouptune.trl.GRPOTrainer(folder, spread, args, ROWS, rollout_func=function)
        trainer.train()
        return trainer.state.log_history[0]

    def colder(prompts, trainer):
        drawn = grouptune.trl.generate_rollout_completions(trainer, prompts, generation_overrides={"temperature": 0.3})
        return {key: [answer[key] for answer in drawn] for key in ("prompt_ids", "completion_ids", "logprobs")}

    corrected, plain = train(colder), train(colder, vllm_importance_sampling_correction=False)
    without = train(lambda *given: colder(*given) | {"logprobs": None})
    assert corrected["sampling/importance_sampling_ratio/mean"] < 0.7
    assert corrected["grad_norm"] != pytest.approx(plain["grad_norm"], rel=0.03)
    assert plain["grad_norm"] == pytest.approx(without["grad_norm"], rel=1e-4)
    with pytest.raises(InputError, match="logprobs must be as long as completion_ids"):
        train(lambda *given: colder(*given) | {"logprobs": [[-1.0, -2.0] * 9] * 16})
