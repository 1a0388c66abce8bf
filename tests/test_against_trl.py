"""The installed TRL as the oracle: it is given our episodes, and computes all the rest itself."""

import pytest
import tiny
import torch
from datasets import Dataset
from torch.testing import assert_close
from trl import GRPOConfig, GRPOTrainer

from grouptune.model.probe import choose_policy
from grouptune.model.tape import Tape
from grouptune.recipe.loading import load_recipe
from grouptune.runlog.state import TrainerState
from grouptune.training.gradients import Scorer
from grouptune.training.job import Job
from grouptune.training.method import Stopwatch

ROWS = [{"prompt": [{"role": "user", "content": text}], "ties": text == "c"} for text in ("a long one", "b", "c")]
GROUP, MAX_TOKENS, TEMPERATURE = 4, 9, 0.8


def spread(completion_ids, ties, **_):
    return [1.0 if tie else sum(ids) % 7 / 7 for ids, tie in zip(completion_ids, ties, strict=True)]


def sometimes(completion_ids, ties, **_):
    return [None if tie or ids[0] % 2 else len(ids) for ids, tie in zip(completion_ids, ties, strict=True)]


@pytest.mark.parametrize("beta", [0.0, 0.3])
@pytest.mark.parametrize("loss", ["grpo", "dapo", "dr_grpo"])
def test_loss_gradient_and_metrics_equal_trls(loss, beta, tmp_path, monkeypatch):
    # Many stop ids, for answers of uneven length; no spare ids, which TRL would give probability.
    shape = {"vocab_size": len(tiny.make_tokenizer()), "eos_token_id": list(range(2, 40))}
    folder = tiny.save_model(tmp_path / "model", **shape)
    reference = tiny.make_model(seed=1, **shape)
    recipe = {
        "output_dir": str(tmp_path / "run"),
        "model": {"name": folder, "dtype": "float32"},
        "data": {"train": ROWS},
        "sampling": {"group_size": GROUP, "max_tokens": MAX_TOKENS, "temperature": TEMPERATURE},
        "rewards": [{"use": spread}, {"use": sometimes, "weight": 0.2}],
        "objective": {"loss": loss, "beta": beta},
    }
    job = Job.prepare(load_recipe(recipe), folder)
    policy, _ = job.load_policy(folder)
    watch = Stopwatch(policy.device)
    batch = job.method.collect(
        policy,
        [0, 1, 2],
        TrainerState(1, 1, 1, 1, 1),
        watch,
        Tape(policy.model.base_model, 100) if policy.device.type == "cpu" else None,
    )
    scorer = Scorer(policy, 40, TEMPERATURE, beta, choose_policy(reference.to(policy.device)) if beta else None)
    ours = batch.metrics | scorer.backward(batch, watch)
    assert len({len(item.chosen) for item in batch.episodes}) > 2

    config = GRPOConfig(
        output_dir=str(tmp_path / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=len(batch.episodes),
        num_generations=GROUP,
        max_completion_length=MAX_TOKENS,
        temperature=TEMPERATURE,
        loss_type=loss,
        beta=beta,
        reward_weights=[1.0, 0.2],
    )
    trainer = GRPOTrainer(folder, [spread, sometimes], config, train_dataset=Dataset.from_list(ROWS))
    if beta:
        trainer.ref_model.load_state_dict(reference.state_dict())

    def our_answers(prompt_ids, *_, **__):
        assert [tuple(ids) for ids in prompt_ids] == [item.tokens[: item.chosen[0]] for item in batch.episodes]
        return [item.chosen_tokens for item in batch.episodes], None, None

    monkeypatch.setattr(trainer, "_generate_single_turn", our_answers)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([row for row in ROWS for _ in range(GROUP)])
    their_loss = trainer.compute_loss(trainer.model, inputs)
    their_loss.backward()

    assert_close(batch.advantages.float(), inputs["advantages"], atol=1e-5, rtol=0)
    assert ours["loss"] == pytest.approx(their_loss.item(), rel=1e-5, abs=1e-6)
    gradients = tiny.take_gradients(policy.model)
    assert_close(gradients, tiny.take_gradients(trainer.model), atol=1e-5, rtol=1e-4, check_device=False)
    assert torch.nn.utils.get_total_norm(gradients.values()) > 0.1
    theirs = {name: values[0] for name, values in trainer._metrics["train"].items()}
    compared = {name for name in theirs if not name.startswith(("clip_ratio", "num_tokens"))}
    assert {name: ours[name] for name in compared} == pytest.approx({name: theirs[name] for name in compared}, rel=1e-4)
