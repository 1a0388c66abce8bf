import copy
import math

import pytest
import tiny
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import grouptune
from grouptune.core.errors import InputError, TrainingError
from grouptune.engine.optimizer import Optimizer, check_optimizer
from grouptune.engine.settings import OptimizerSettings
from grouptune.engine.torch_optimizers import CLASSES, UNUSABLE
from grouptune.models.weights import MasterWeights


def build(dtype=torch.float32, steps=10, **settings):
    model = tiny.make_model(num_hidden_layers=1)
    weights = MasterWeights(model, dtype)
    optimizer = Optimizer(weights, OptimizerSettings(**settings), steps, scale_loss=dtype == torch.float16)
    return model, weights, optimizer


def push(model, optimizer, gradient):
    """Give each of the final norm's 32 weights this gradient."""
    (model.model.norm.weight.float().sum() * gradient * optimizer.loss_scale).backward()


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0, 0.5, 1, 1, 1, 1]),
        ("linear", [0, 0.5, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0, 0.5, 1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_schedules_with_warm_up(schedule, rates):
    _, _, optimizer = build(steps=6, learning_rate=1.0, schedule=schedule, warmup_steps=2)
    assert [optimizer.step(step)["learning_rate"] for step in range(1, 7)] == pytest.approx(rates, abs=1e-6)


def test_steps_equal_plain_adamw_and_a_step_without_loss_still_moves():
    model, _, optimizer = build(learning_rate=0.01, weight_decay=0.1, max_grad_norm=0.0)
    twin = copy.deepcopy(model)
    groups = [{"params": [p], "weight_decay": 0.0 if "norm" in n else 0.1} for n, p in twin.named_parameters()]
    plain = torch.optim.AdamW(groups, lr=0.01)
    for step in (1, 2):
        if step == 1:
            for network in (model, twin):
                tiny.stock_logprobs(network, tiny.random_episodes(0)).sum().backward()
        assert optimizer.step(step)["weight_change"] > 0
        plain.step()
        plain.zero_grad(set_to_none=False)
        assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(("dtype", "norm"), [(torch.float32, 1200), (torch.float16, 12)])
def test_the_log_holds_the_norm_before_clipping_and_without_the_loss_scale(dtype, norm):
    model, weights, optimizer = build(dtype, max_grad_norm=0.5)
    push(model, optimizer, norm / math.sqrt(32))
    assert optimizer.step(1)["grad_norm"] == pytest.approx(norm, rel=1e-3)
    momentum = optimizer.inner[0].state[weights.tensors["model.norm.weight"]]["exp_avg"]
    assert momentum.norm().item() / 0.1 == pytest.approx(0.5, rel=1e-4)


def test_a_nan_gradient_changes_nothing_and_a_run_of_them_stops(caplog):
    model, _, optimizer = build(learning_rate=0.01)
    for step in (1, 2):
        push(model, optimizer, 1.0)
        assert optimizer.step(step)["skipped_step"] == 0
    before = copy.deepcopy((model.state_dict(), optimizer.inner[0].state_dict()["state"]))
    for step in range(3, 7):
        push(model, optimizer, math.nan)
        assert optimizer.step(step)["skipped_step"] == 1
    assert_close((model.state_dict(), optimizer.inner[0].state_dict()["state"]), before, atol=0, rtol=0)
    assert "Step 3" in caplog.text
    push(model, optimizer, math.nan)
    with pytest.raises(TrainingError, match="learning_rate"):
        optimizer.step(7)


def test_an_fp16_overflow_lowers_the_scale_until_steps_succeed():
    model, _, optimizer = build(torch.float16)
    skipped = []
    for step in range(1, 10):
        push(model, optimizer, 1200.0)
        skipped.append(optimizer.step(step)["skipped_step"])
    assert skipped == [1] * 7 + [0] * 2


def test_small_steps_move_a_bf16_weight():
    model, weights, optimizer = build(torch.bfloat16, learning_rate=1e-6)
    weights.tensors["model.norm.weight"].data.fill_(0.02)
    for step in range(1, 1001):
        push(model, optimizer, 0.01)
        optimizer.step(step)
    assert model.model.norm.weight.dtype == torch.bfloat16
    assert model.model.norm.weight[0].item() == pytest.approx(0.019, abs=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_the_tables_take_the_stock_gradient_of_several_micro_batches_in_place(tied):
    model, episodes = tiny.make_model(tie_word_embeddings=tied), tiny.random_episodes(3)
    stock, engine, handed = copy.deepcopy(model), tiny.engine(model), []
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    accumulators = [torch.autograd.graph.get_gradient_edge(table.weight).node for table in tables]
    for accumulator in accumulators:
        accumulator.register_prehook(handed.extend)
    for episode in episodes:
        tiny.logprobs(engine, [episode]).sum().backward()
        tiny.stock_logprobs(stock, [episode]).sum().backward()
    assert set(handed) == {None}
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-4)


def test_a_users_gradient_hook_still_sees_and_changes_the_gradient():
    model = tiny.make_model()
    engine, weights = (
        tiny.engine(model),
        [model.model.embed_tokens.weight, model.lm_head.weight, model.model.layers[0].mlp.up_proj.weight],
    )
    for weight in weights:
        weight.register_hook(torch.ones_like)
    tiny.logprobs(engine, tiny.random_episodes(0)).sum().backward()
    assert all((weight.grad == 1).all() for weight in weights)


def test_a_reference_is_kept_in_bf16_only_where_that_loses_nothing():
    model = tiny.make_model()
    model.lm_head.weight.data = model.lm_head.weight.data.bfloat16().float()
    weights, before = MasterWeights(model, torch.float32), copy.deepcopy(model.state_dict())
    snapshot = weights.snapshot(compact=True)
    assert (snapshot["lm_head.weight"].dtype, snapshot["model.embed_tokens.weight"].dtype) == (
        torch.bfloat16,
        torch.float32,
    )
    model.load_state_dict(tiny.make_model(seed=1).state_dict())
    with weights.restored(snapshot):
        assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_reference_of_weights_published_in_bf16_is_the_starting_policy(project, dtype):
    tiny.make_model().bfloat16().save_pretrained(project.with_name("published"))
    tiny.make_tokenizer().save_pretrained(project.with_name("published"))
    history = grouptune.train(project, "model.name=published", f"model.dtype={dtype}", "objective.beta=0.1").log_history
    first, second = (row["kl"] for row in history if "kl" in row)
    assert first == 0 < second


@pytest.mark.parametrize("name", sorted(CLASSES.keys() - UNUSABLE.keys()))
def test_each_optimizer_of_torch_steps_as_it_does_alone_and_through_a_save(name, tmp_path):
    kwargs = {"momentum": 0.9} if name == "sgd" else {}
    settings = OptimizerSettings(name=name.upper(), kwargs=kwargs, learning_rate=0.01, max_grad_norm=0.0)
    model, tables = tiny.make_model(num_hidden_layers=1), ["model.embed_tokens.weight", "lm_head.weight"]
    twin, weights = copy.deepcopy(model), MasterWeights(model, torch.float32)
    decay = {} if name == "rprop" else {"weight_decay": 0.0}
    plain = [CLASSES[name](twin.parameters(), lr=0.01, **decay, **kwargs)] if name != "muon" else []
    if name == "muon":
        hidden = {p for key, p in twin.named_parameters() if p.ndim == 2 and key not in tables}
        plain.append(torch.optim.Muon(list(hidden), lr=0.01, adjust_lr_fn="match_rms_adamw", **decay))
        plain.append(torch.optim.AdamW([p for p in twin.parameters() if p not in hidden], lr=0.01, **decay))
    for step in (1, 2, 3):
        optimizer = Optimizer(weights, settings, None, False, embeddings=tables)
        if step > 1:
            optimizer.load(tmp_path)
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            ours.grad = torch.randn_like(ours)
            theirs.grad = ours.grad.clone()
        optimizer.step(step)
        optimizer.save(tmp_path)
        for each in plain:
            each.step()
        assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "LBFGS"}, "many times"),
        ({"name": "sgd", "kwargs": {"momentun": 0.9}}, "momentun"),
        ({"kwargs": {"lr": 0.1}}, "learning_rate"),
        ({"name": "rprop", "weight_decay": 0.1}, "no weight decay"),
    ],
)
def test_an_optimizer_that_cannot_be_made_is_refused_without_a_model(settings, message):
    with pytest.raises(InputError, match=message):
        check_optimizer(OptimizerSettings(**settings), 10)


def test_a_recipe_gives_muon_the_hidden_matrices_alone(project):
    checkpoint = grouptune.train(project, "optimizer.name=Muon").model_dir.with_name("checkpoint-2")
    kinds = dict(sorted(key.split(":") for key in load_file(checkpoint / "optimizer.safetensors") if ":" in key))
    assert {name for name, kind in kinds.items() if kind == "momentum_buffer"} == {n for n in kinds if "_proj" in n}
    assert kinds["lm_head.weight"] == kinds["model.embed_tokens.weight"] == kinds["model.norm.weight"] == "step"
