import math
from dataclasses import replace

import pytest
import tiny
import torch
from torch.testing import assert_close

from grouptune.methods.grpo.advantages import group_advantages, tied, weighted_total
from grouptune.methods.grpo.losses import LOSSES, kl_penalty
from grouptune.methods.grpo.settings import ObjectiveSettings
from grouptune.methods.sft.method import SftBatch
from grouptune.models.weights import MasterWeights

EPISODES = [tiny.episode([5, 6, 7 + n // 4], range(20 + n, 21 + 2 * n)) for n in range(8)]
LENGTHS = torch.tensor([len(item.loss_positions) for item in EPISODES])


def gradients(engine, *batches, reference=None):
    loss = sum(tiny.backward(engine, batch, reference)["loss"] for batch in batches)
    return loss, tiny.take_gradients(engine.policy.model)


def another_model():
    return MasterWeights(tiny.make_model(seed=1), torch.float32).snapshot()


def test_the_leave_one_out_baseline_is_the_mean_of_the_others():
    advantages = group_advantages(torch.tensor([[4, 1, 1, math.nan]]), "none", "leave_one_out")
    assert advantages[0].tolist() == pytest.approx([4 - 1, 1 - 2.5, 1 - 2.5, 0])


@pytest.mark.parametrize("right", [1, 4, 15])
def test_scaling_by_the_mean_gives_the_gradient_of_the_log_of_the_success_rate(right):
    logits = torch.tensor([right, 16.0 - right]).log().requires_grad_()  # the group below is an exact sample
    answers = torch.tensor([0] * right + [1] * (16 - right))
    advantages = group_advantages((answers == 0)[None], "mean")[0]
    [found] = torch.autograd.grad((advantages * logits.log_softmax(-1)[answers]).mean(), logits)
    assert_close(found, torch.autograd.grad(logits.log_softmax(-1)[0], logits)[0], rtol=2e-3, atol=0)


def test_advantages_use_the_sample_standard_deviation():
    assert group_advantages(torch.tensor([[1, 0, 0, 0]]))[0].tolist() == pytest.approx(
        [1.5, -0.5, -0.5, -0.5], abs=1e-3
    )


def test_equal_rewards_give_advantages_of_exactly_zero():
    rewards = torch.tensor(
        [[2] * 3, [-8] * 3, [0.1] * 3, [1e9 + 0.1] * 3, [1, math.nan, math.nan], [math.nan] * 3], dtype=torch.float64
    )
    assert group_advantages(rewards).count_nonzero() == 0
    assert tied(rewards).all()


def test_an_unscored_answer_is_left_out_of_its_group():
    advantages = group_advantages(weighted_total(torch.tensor([[1], [math.nan], [0], [1]]), torch.ones(1))[None])
    assert (advantages[0] * (3**-0.5 + 1e-4)).tolist() == pytest.approx([1 / 3, 0, -2 / 3, 1 / 3])


def test_a_reward_that_does_not_apply_adds_nothing():
    assert weighted_total(torch.tensor([[1, math.nan], [1, 2]]), torch.tensor([3, 0.5])).tolist() == [3, 4]


@pytest.mark.parametrize(("gap", "value"), [(0.1, 0.005171), (-0.1, 0.004837), (100, None), (-100, 99)])
def test_the_kl_penalty_is_finite_and_its_gradient_exact(gap, value):
    logprobs = torch.tensor([-101.0 if gap > 1 else -0.5], requires_grad=True)
    penalty = kl_penalty(logprobs, logprobs.detach(), logprobs.detach() + gap)
    penalty.backward()
    assert penalty.isfinite()
    assert value is None or penalty.item() == pytest.approx(value, rel=1e-3)
    assert logprobs.grad.item() == pytest.approx(-gap, rel=1e-5)


@pytest.mark.parametrize("loss", LOSSES)
def test_micro_batches_do_not_change_the_gradient(loss):
    objective = ObjectiveSettings(loss=loss, beta=0.1, ratio="sequence")
    weights, advantages = LOSSES[loss].token_weights(LENGTHS, 16), torch.linspace(-1, 2, 8)

    def split(*sizes, budget=1000):
        parts = [part.tolist() for part in torch.arange(8).split(sizes)]
        batches = [
            tiny.grpo_batch([EPISODES[n] for n in part], weights[part], advantages[part], objective) for part in parts
        ]
        return gradients(tiny.engine(tiny.make_model(), budget=budget), *batches, reference=another_model())

    for other in (split(4, 4), split(*[1] * 8), split(3, 5), split(8, budget=1), split(8, budget=15)):
        assert_close(other, split(8), atol=1e-5, rtol=1e-5)


def test_a_tied_group_is_skipped_but_stays_in_the_divisor():
    model = tiny.make_model()
    engine, advantages = tiny.engine(model), torch.tensor([0, 0, 0, 0, 1, -1, 2, -2.0])
    seen = []
    model.get_input_embeddings().register_forward_hook(
        lambda module, inputs, output: seen.extend(inputs[0][0].tolist())
    )
    batch = tiny.grpo_batch(EPISODES, LOSSES["dapo"].token_weights(LENGTHS, 16), advantages)
    _, found = gradients(engine, batch)
    assert 7 not in seen  # the tied group's prompt
    gradients(engine, replace(batch, objective=ObjectiveSettings(beta=0.1)), reference=another_model())
    assert 7 in seen  # it has a KL term

    by_token = advantages.repeat_interleave(LENGTHS).to(tiny.DEVICE)
    (-(tiny.stock_logprobs(model, EPISODES) * by_token).sum() / LENGTHS.sum()).backward()
    assert_close(found, tiny.take_gradients(model), atol=1e-5, rtol=0)


def test_sft_weighs_tokens_and_not_micro_batches():
    model = tiny.make_model()
    episodes = [tiny.episode([5], [9]), tiny.episode([6], [10, 11, 12])]
    batch = SftBatch(episodes=episodes, weights=LOSSES["dapo"].token_weights(torch.tensor([1, 3]), 0))
    assert (batch.weights @ torch.tensor([4.0, 0.0]).double()).item() == 1.0
    loss, _ = gradients(tiny.engine(model, budget=1), batch)
    assert loss == pytest.approx(-tiny.stock_logprobs(model, episodes).mean().item(), abs=1e-5)


def test_dropout_is_off_in_grpo_and_on_in_sft():
    engine, weights = tiny.engine(tiny.make_model(attention_dropout=0.5)), LOSSES["dapo"].token_weights(LENGTHS, 16)
    grpo, sft = (
        tiny.grpo_batch(EPISODES, weights, torch.linspace(-1, 2, 8)),
        SftBatch(episodes=EPISODES, weights=weights),
    )
    for batch, repeatable in ((grpo, True), (sft, False)):
        first, second = (gradients(engine, batch)[1]["lm_head.weight"] for _ in range(2))
        assert torch.allclose(first, second, atol=1e-6) == repeatable
