"""The load-balancing loss of mixtures of experts, beside the stock model's own on one padded batch."""

import pytest
import tiny
import torch
import trl
from peft import LoraConfig
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import grouptune.trl
from grouptune.core.errors import InputError
from grouptune.engine.sampling.generate import Batching
from grouptune.engine.scoring.backward import BackwardPass
from grouptune.engine.scoring.load_balancing import choose_balancing
from grouptune.engine.stopwatch import Stopwatch
from grouptune.models.lora.adapters import add_adapter
from tests.trl.test_against_trl import COMMON, Gradients, compare_grpo, sft_rows

FAMILIES = {
    "mixtral": {**tiny.GATED, "num_local_experts": 4},
    "doge": {**tiny.GATED, "is_moe": True, "num_experts": 16, "num_experts_per_tok": 2},
    "lfm2_moe": {**tiny.GATED, **tiny.EXPERTS, "num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
}


@pytest.fixture(autouse=True)
def more_families(monkeypatch):
    for family, shape in FAMILIES.items():
        monkeypatch.setitem(tiny.NOT_SHARING, family, shape)


def stock_aux_loss(model, episodes):
    ids = pad_sequence([torch.tensor(item.tokens) for item in episodes], batch_first=True).to(model.device)
    return model(input_ids=ids, attention_mask=(ids > 0).long(), output_router_logits=True, use_cache=False).aux_loss


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2_moe", {}),
        ("qwen2_moe", {"budget": 25, "filler": 5}),
        ("qwen2_moe", {"batching": Batching.ROWS}),
        ("gpt_oss", {"budget": 25, "checkpointed": True}),
        ("mixtral", {"budget": 25, "checkpointed": True, "lora": True}),
        ("qwen3_next", {"budget": 25, "checkpointed": True}),
        ("granitemoehybrid", {}),
        ("granitemoehybrid", {"budget": 60, "batching": Batching.ROWS, "checkpointed": True}),
    ],
    ids=str,
)
def test_the_loss_and_its_gradient_are_the_stock_models_on_the_whole_step(family, options, monkeypatch):
    model, options, on = tiny.make_model(family), dict(options), tiny.backend()
    if options.pop("lora", False):
        add_adapter(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    if filler := options.pop("filler", 0):
        monkeypatch.setattr(type(on.runtime), "padded_size", lambda _, size: size + filler)
    # Repeats, forks, an answer that another continues, and prompts with a common start.
    answers = [7, 8, 9], [11, 12], [7, 8, 9], [7], [7, 8, 20, 21, 22]
    episodes = [tiny.episode([4, 5, 6, *range(start, 40)], answer) for start in (30, 37, 28) for answer in answers]
    weights = torch.full([len(episodes)], 0.01).double().index_fill(0, torch.tensor([1]), 0)  # one is masked
    advantages = (torch.arange(len(episodes)) % 3 - 1).double()  # and some are tied

    expected = stock_aux_loss(model, [episodes[0], *episodes[2:]])
    logprobs = torch.stack([tiny.stock_logprobs(model, [item]).sum() for item in episodes]).cpu()
    (2 * expected - logprobs @ (weights * advantages).float()).backward()
    expected_gradients = tiny.take_gradients(model)

    balancing, engine = choose_balancing(model, 2.0), tiny.engine(model, on, **options)
    assert tiny.shares(engine) == ("batching" not in options)
    assert (len(engine.scorer.micro_batches(episodes, engine.budget.size)) > 1) == ("budget" in options)
    batch = tiny.grpo_batch(episodes, weights, advantages)
    metrics = BackwardPass(engine, batch, Stopwatch(engine.backend), None, balancing).run()
    assert metrics["aux_loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert_close(tiny.take_gradients(model), expected_gradients, atol=2e-5, rtol=1e-4)


def test_the_coefficient_is_the_users_or_else_the_configs():
    model = tiny.make_model("qwen2_moe", router_aux_loss_coef=0.02)
    assert [choose_balancing(model, asked).coefficient for asked in (None, 0.5)] == [0.02, 0.5]
    assert choose_balancing(model, 0.0) is None
    without_own = tiny.make_model("lfm2_moe")
    assert choose_balancing(without_own, None) is None
    assert choose_balancing(without_own, 0.5).top_k == 2


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {}, "not a mixture of experts"),
        ("granitemoehybrid", {"num_local_experts": 0}, "has no router"),
        ("doge", {}, "in a way that is not supported"),
    ],
)
def test_a_model_that_cannot_have_the_loss_trains_without_unless_the_user_asks(family, changes, message, caplog):
    model = tiny.make_model(family, **changes)
    assert choose_balancing(model, None) is None
    assert ("without its load-balancing loss" in caplog.text) == (family == "doge")
    with pytest.raises(InputError, match=message):
        choose_balancing(model, 0.1)


@pytest.fixture
def folder(tmp_path):
    shape = {"vocab_size": len(tiny.make_tokenizer()), "eos_token_id": list(range(2, 40)), "router_aux_loss_coef": 0.5}
    return tiny.save_model(tmp_path / "model", "qwen2_moe", **shape)


def test_grpo_has_trls_gradients_with_the_configs_coefficient(folder, tmp_path, monkeypatch):
    ours, theirs = compare_grpo(folder, tmp_path, monkeypatch, {})
    assert ours[0]["frac_reward_zero_std"] > 0
    assert ours[0]["aux_loss"] == pytest.approx(theirs[0]["aux_loss"], abs=1e-5)


def test_sft_has_trls_gradients_with_the_scripts_coefficient(folder, tmp_path):
    config = {**COMMON, "per_device_train_batch_size": 4, "max_steps": 1, "train_sampling_strategy": "sequential"}
    results = []
    for module in (grouptune.trl, trl):
        args = module.SFTConfig(str(tmp_path / module.__name__), router_aux_loss_coef=2.0, max_grad_norm=0, **config)
        trainer = module.SFTTrainer(folder, args, None, sft_rows("pairs"), callbacks=[gradients := Gradients()])
        assert (trainer.aux_loss_enabled, trainer.router_aux_loss_coef) == (True, 2.0)
        trainer.train()
        results.append((gradients.steps, [trainer.state.log_history[0][name] for name in ("loss", "aux_loss")]))
    assert_close(*results, atol=1e-4, rtol=1e-4)
