"""The engine in a user's own loop, against the stock model."""

import copy
import random
import signal
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tiny
import tiny_vision
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from pretend_gpu import PretendGpu
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from grouptune import Engine, InputError, TrainingError
from grouptune.backends.protocol import FastPath
from grouptune.engine.scoring.scorers import PaddedScorer, TreeScorer

ROOT = Path(__file__).parents[2]
# One step of this moves each weight by minus its gradient.
PLAIN = {"name": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0}
PROMPTS = ["Once upon", [{"role": "user", "content": "Name a colour."}], "Once upon a time"]


def flat(groups):
    return [episode for group in groups for episode in group]


def entangled(logprobs):
    """A loss that is no sum over episodes."""
    means = torch.stack([values.mean() for values in logprobs])
    return means.softmax(0) @ torch.arange(len(means), dtype=means.dtype) + means.std() * logprobs[0].sum()


def stock_scores(model, episodes):
    vocabulary = len(tiny.make_tokenizer())
    return [tiny.stock_logprobs(model, [item], item.temperature, vocabulary) for item in episodes]


def assert_stepped_as_stock(engine, stock, loss):
    loss.backward()
    expected = {name: weight - weight.grad for name, weight in stock.named_parameters()}
    assert engine.step()["grad_norm"] > 1e-2
    assert_close(dict(engine.model.named_parameters()), expected, atol=1e-4, rtol=1e-4)


@pytest.fixture
def stock(model_folder):
    return AutoModelForCausalLM.from_pretrained(model_folder)


@pytest.fixture(scope="module")
def engine(model_folder):
    """For tests that leave the weights alone."""
    return Engine(model_folder, dtype="float32")


@pytest.mark.parametrize(("budget", "passes"), [(1000, 1), (40, 3)])
@pytest.mark.parametrize("with_given", [False, True])
def test_any_loss_has_the_stock_gradient(model_folder, stock, monkeypatch, budget, passes, with_given):
    engine = Engine(model_folder, dtype="float32", optimizer=PLAIN, token_budget=budget)
    episodes = flat(engine.sample(PROMPTS, n=3, max_tokens=6, temperature=0.7))
    episodes += [engine.encode("Once upon", " a hill")] * with_given
    forwards, features = [], TreeScorer.features
    monkeypatch.setattr(TreeScorer, "features", lambda *a: forwards.append(torch.is_grad_enabled()) or features(*a))
    value, expected = engine.forward_backward(episodes, entangled), entangled(stock_scores(stock, episodes))
    assert value == pytest.approx(expected.item(), abs=1e-4)
    assert sum(forwards) == 1 if passes == 1 else sum(forwards) >= passes
    assert_stepped_as_stock(engine, stock, expected)


def test_a_sum_over_episodes_takes_one_pass_and_gradients_add_up(model_folder, stock, monkeypatch):
    engine = Engine(model_folder, dtype="float32", optimizer=PLAIN, token_budget=40)
    episodes = [engine.encode(prompt, text) for prompt in PROMPTS for text in ("red", "blue and green")]
    forwards, features = [], TreeScorer.features
    monkeypatch.setattr(TreeScorer, "features", lambda *a: forwards.append(torch.is_grad_enabled()) or features(*a))
    engine.forward_backward(episodes, lambda logprobs, index: index * logprobs.mean() / 9, per_episode=True)
    assert len(forwards) > 1
    assert all(forwards)
    engine.forward_backward(episodes[:3], entangled)
    scores = stock_scores(stock, episodes)
    assert_stepped_as_stock(
        engine, stock, sum(n * own.mean() / 9 for n, own in enumerate(scores)) + entangled(scores[:3])
    )


def test_an_old_episode_with_a_new_ones_tokens_is_scored_by_the_new_weights(model_folder):
    engine = Engine(model_folder, dtype="float32", optimizer={"learning_rate": 1e-4})
    [[old]] = engine.sample(["Once"], max_tokens=2, temperature=0)
    engine.forward_backward([old], lambda logprobs: -logprobs[0].sum())
    engine.step()
    [[new]] = engine.sample(["Once"], max_tokens=2, temperature=0)
    assert (new.tokens == old.tokens, sum(new.logprobs) > sum(old.logprobs) + 1e-3) == (True, True)
    assert engine.forward_backward([old], lambda logprobs: logprobs[0].sum()) == pytest.approx(
        sum(new.logprobs), abs=1e-4
    )


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_episodes_hold_their_text_and_the_log_probs_that_scoring_gives(engine, stock, temperature):
    groups = engine.sample(PROMPTS, n=2, max_tokens=5, temperature=temperature)
    assert [len(group) for group in groups] == [2, 2, 2]
    for episode, scored, expected in zip(
        flat(groups), engine.logprobs(flat(groups)), stock_scores(stock, flat(groups)), strict=True
    ):
        assert episode.text == engine.tokenizer.decode(episode.loss_tokens, skip_special_tokens=True)
        assert_close((torch.tensor(episode.logprobs), scored), (expected, expected), atol=1e-4, rtol=0)
    assert (groups == engine.sample(PROMPTS, n=2, max_tokens=5, temperature=temperature)) == (temperature == 0)


def test_an_encoded_answer_follows_the_prompt_that_sampling_uses_and_ends_its_turn(engine):
    for prompt in PROMPTS:
        episode, [[sampled]] = engine.encode(prompt, "red"), engine.sample([prompt], max_tokens=1)
        assert episode.tokens[: episode.loss_positions[0]] == sampled.tokens[:-1]
        assert (episode.text, engine.tokenizer.decode(episode.loss_tokens)) == ("red", "red<|im_end|>")


@pytest.mark.parametrize("adapter", [None, {"rank": 2}])
def test_a_save_loads_in_transformers_and_training_goes_on_from_it_exactly(model_folder, stock, tmp_path, adapter):
    def train(engine, steps):
        for _ in range(steps):
            episodes = flat(engine.sample(PROMPTS, n=2, max_tokens=4))
            engine.forward_backward(episodes, entangled)
            engine.step()
        return episodes, engine.logprobs(episodes), engine.logprobs(episodes, reference=True)

    keys = {
        "dtype": "float32",
        "adapter": adapter,
        "optimizer": {"learning_rate": 1e-2, "schedule": "linear"},
        "steps": 5,
    }
    first, second = Engine(model_folder, **keys), Engine(model_folder, **keys)
    episodes, policy, reference = train(first, 2)
    assert_close(reference, stock_scores(stock, episodes), atol=1e-4, rtol=0)
    assert (torch.cat(policy) - torch.cat(reference)).abs().max() > 1e-2
    first.save(tmp_path / "saved", optimizer=True)
    loaded = (
        PeftModel.from_pretrained(stock, tmp_path / "saved")
        if adapter
        else type(stock).from_pretrained(tmp_path / "saved")
    )
    assert_close(policy, stock_scores(loaded, episodes), atol=1e-4, rtol=0)
    second.load(tmp_path / "saved")
    expected, found = train(first, 2), train(second, 2)
    assert (found[0], second.steps_taken) == (expected[0], 4)
    assert_close(found[1:], expected[1:], atol=0, rtol=0)


def test_a_save_replaces_only_an_earlier_save_and_keeps_what_the_user_added(engine, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not written by Engine"):
        engine.save(tmp_path)
    engine.save(folder := tmp_path / "saved", optimizer=True)
    (folder / "README.md").write_text("mine")
    engine.save(folder)
    assert ((folder / "README.md").read_text(), list(folder.glob("optimizer*"))) == ("mine", [])
    with pytest.raises(InputError, match="optimizer=True"):
        engine.load(folder)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_loaded_model_trains_in_place_with_the_users_optimizer(stock, dtype):
    stock.to(dtype)
    before, state = copy.deepcopy(stock.state_dict()), random.getstate()
    own = torch.optim.SGD(stock.model.norm.parameters(), lr=0.5)
    engine = Engine(stock, optimizer=own)
    assert (engine.model, stock.dtype, random.getstate()) == (stock, dtype, state)
    engine.forward_backward([engine.encode("Once", " upon")], lambda logprobs: -logprobs[0].sum())
    assert engine.step()["learning_rate"] == 0.5
    assert [name for name, values in stock.state_dict().items() if not values.equal(before[name])] == [
        "model.norm.weight"
    ]


def test_images_reach_the_model_and_train_its_tower(tmp_path):
    engine = Engine(tiny_vision.save_model(tmp_path), dtype="float32", images={"tower": "trained"}, optimizer=PLAIN)
    rows = [{"prompt": "What is it?", "image": tiny_vision.photo(seed)} for seed in (0, 1)]
    first, second = engine.logprobs([engine.encode(row, "A cat") for row in rows])
    assert (first - second).abs().max() > 1e-3
    tower = engine.model.model.vision_model.embeddings.patch_embedding.weight
    before = tower.clone()
    engine.forward_backward(flat(engine.sample(rows, n=2, max_tokens=3)), entangled)
    engine.step()
    assert not tower.equal(before)


@pytest.mark.slow
def test_a_loaded_vision_model_is_adapted_and_frozen_as_a_named_one_is(tmp_path):
    def trained(model, **keys):
        return {name: weight.requires_grad for name, weight in Engine(model, **keys).model.named_parameters()}

    folder = tiny_vision.save_model(tmp_path)
    for keys in ({"adapter": {}}, {"optimizer": {"connector_learning_rate": 0.1}}):
        assert trained(AutoModelForImageTextToText.from_pretrained(folder), **keys) == trained(folder, **keys)


def test_a_loop_that_only_scores_keeps_no_images(tmp_path):
    engine = Engine(tiny_vision.save_model(tmp_path), dtype="float32")
    engine.logprobs([engine.encode({"prompt": "What is it?", "image": tiny_vision.photo(0)}, "A cat")])
    assert engine._engine.policy.vision.tower._outputs == {}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")])
@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_the_callers_modes_change_nothing(tmp_path, mode, family):
    stock = AutoModelForCausalLM.from_pretrained(folder := tiny.save_model(tmp_path, family))
    with mode():
        engine = Engine(folder, dtype="float32", optimizer=PLAIN)
        episodes = flat(engine.sample(PROMPTS, n=2, max_tokens=3))
        start = engine.logprobs(episodes, reference=True)
        engine.forward_backward(episodes, lambda own, index: (own * start[index]).mean() / 20, per_episode=True)
    scores = stock_scores(stock, episodes)
    assert_stepped_as_stock(engine, stock, sum((own * own.detach()).mean() / 20 for own in scores))


@pytest.mark.parametrize("on_gpu", [False, True])
def test_ratios_on_replayed_episodes_of_several_calls_have_the_stock_gradient(model_folder, stock, on_gpu):
    def clipped(logprobs):
        ratios = [(own - own.new_tensor(item.logprobs)).exp() for own, item in zip(logprobs, replay, strict=True)]
        return sum((index - 3) * each.clamp(0.5, 2).mean() for index, each in enumerate(ratios)) / 9

    with PretendGpu() if on_gpu else nullcontext():
        engine, replay = Engine(model_folder, dtype="float32", optimizer=PLAIN, token_budget=30), []
        for temperature in (1.0, 0.6):
            replay += flat(engine.sample(PROMPTS[:2], n=2, max_tokens=3, temperature=temperature))
            replay += flat(engine.sample(PROMPTS[2:], max_tokens=3))
            stock.load_state_dict({name: values.cpu() for name, values in engine.model.state_dict().items()})
            engine.forward_backward(replay, clipped)
            norm = engine.step(learning_rate=0.01)["grad_norm"]
    clipped(stock_scores(stock, replay)).backward()
    expected = torch.nn.utils.get_total_norm([each.grad for each in stock.parameters()]).item()
    assert norm == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("through_data", [False, True])
def test_an_edit_of_the_model_after_sampling_is_what_is_trained(model_folder, stock, through_data):
    engine = Engine(model_folder, dtype="float32", optimizer=PLAIN)
    engine.step()  # the first step checks the sampler, and so reuses less of its work
    episodes = flat(engine.sample(PROMPTS, n=2, max_tokens=3))
    with torch.no_grad():
        for weight in (model.model.layers[0].mlp.up_proj.weight for model in (engine.model, stock)):
            (weight.data if through_data else weight[0, 1]).add_(0.5)
    engine.forward_backward(episodes, entangled)
    assert_stepped_as_stock(engine, stock, entangled(stock_scores(stock, episodes)))


def test_an_untouched_model_reuses_the_samplers_work_and_an_edit_in_bf16_outlives_a_step(model_folder, monkeypatch):
    engine, features, reuses = Engine(model_folder, dtype="bfloat16"), TreeScorer.features, []
    monkeypatch.setattr(TreeScorer, "features", lambda *a: reuses.append(features(*a)) or reuses[-1])
    engine.model.model.norm.weight.data.fill_(3)
    engine.step()
    episodes = flat(engine.sample(PROMPTS, n=2, max_tokens=3))
    engine.logprobs(episodes, reference=True)
    engine.forward_backward(episodes, entangled)
    assert ([each.are_samplers for each in reuses], engine.model.model.norm.weight.min()) == ([False, True], 3)


@pytest.mark.parametrize("budget", [1000, 20])
def test_in_fp16_a_loss_may_use_the_models_weights_and_parameters_of_its_own(model_folder, budget):
    engine = Engine(model_folder, dtype="float16", optimizer=PLAIN, token_budget=budget)
    own, weight = torch.ones((), requires_grad=True), engine.model.model.norm.weight
    episodes = [engine.encode(prompt, "red") for prompt in PROMPTS]
    engine.forward_backward(episodes, lambda logprobs: 0 * logprobs[0].sum() + 2 * own + weight.sum() / 8)
    assert (own.grad, engine.step()["grad_norm"]) == (2, pytest.approx(32**0.5 / 8))


def test_a_loss_may_score_but_not_sample(tmp_path):
    engine = Engine(tiny_vision.save_model(tmp_path), dtype="float32", images={"tower": "trained"}, optimizer=PLAIN)
    episodes = [engine.encode({"prompt": "What is it?", "image": tiny_vision.photo(0)}, "A cat")]
    [start] = engine.logprobs(episodes, reference=True)
    engine.forward_backward(episodes, lambda own: own[0] @ start)
    expected = engine.step(learning_rate=0)["grad_norm"]
    engine.forward_backward(episodes, lambda own: own[0] @ engine.logprobs(episodes, reference=True)[0])
    assert engine.step(learning_rate=0)["grad_norm"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(InputError, match="the loss may not"):
        engine.forward_backward(episodes, lambda _: engine.sample(["a"]))


def test_a_users_optimizer_steps_only_through_its_engine_while_that_lives(stock):
    engine = Engine(stock, optimizer=(own := torch.optim.SGD(stock.parameters(), lr=0.1)))
    with pytest.raises(InputError, match=r"engine\.step"):
        own.step()
    assert engine.step()["learning_rate"] == 0.1
    del engine
    own.step()


def test_resuming_on_the_trained_model_is_refused_before_anything_is_loaded(model_folder, tmp_path):
    first = Engine(model_folder, dtype="float32", optimizer=PLAIN)
    for name in ("first", "second"):
        first.forward_backward([first.encode("Once", " upon")], lambda logprobs: logprobs[0].mean())
        first.step()
        first.save(tmp_path / name, optimizer=True)
    engine = Engine(tmp_path / "first", dtype="float32", optimizer=PLAIN)
    before = engine.model.lm_head.weight.clone()
    with pytest.raises(InputError, match="same model as before"):
        engine.load(tmp_path / "second")
    assert engine.model.lm_head.weight.equal(before)


def test_ctrl_c_waits_for_the_end_of_a_step(stock, request):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts by ignoring it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    own = torch.optim.SGD(stock.parameters(), lr=0.1)
    own.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    engine, before = Engine(stock, optimizer=own), stock.lm_head.weight.clone()
    engine.forward_backward([engine.encode("Once", " upon")], lambda logprobs: -logprobs[0].mul_(2).sum())
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    assert (engine.steps_taken, stock.lm_head.weight.grad, stock.lm_head.weight.equal(before)) == (1, None, False)


def test_a_weight_that_is_frozen_later_is_not_moved_by_momentum(stock):
    engine = Engine(stock)
    stock.lm_head.requires_grad_(False)
    for call in (engine.step, lambda: engine.forward_backward([engine.encode("a", "b")], entangled)):
        with pytest.raises(InputError, match=r"lm_head\.weight was frozen"):
            call()


def test_steps_that_could_not_learn_are_refused(stock):
    stock.lm_head.requires_grad_(False)
    engine = Engine(stock, optimizer={"schedule": "linear"}, steps=np.int64(1), dtype=torch.float32)
    engine.step()
    with pytest.raises(InputError, match="schedule ended after step 1"):
        engine.step()
    stock.lm_head.requires_grad_()
    with pytest.raises(InputError, match=r"lm_head\.weight became trainable"):
        engine.step(learning_rate=0.1)


def test_a_model_that_an_adapter_was_put_into_is_taken_only_with_its_wrapper(stock):
    wrapped = get_peft_model(stock, LoraConfig(lora_dropout=0.5, init_lora_weights=False))
    with pytest.raises(InputError, match="load the model again"):
        Engine(stock, adapter={})
    episodes = [(engine := Engine(wrapped)).encode("Once", " upon")]
    assert_close(engine.logprobs(episodes), stock_scores(wrapped.eval(), episodes), atol=1e-4, rtol=0)


def test_the_cpus_head_kernel_stands_back_under_autocast(engine, stock):
    episodes = [engine.encode("Once", " upon a time")]
    with torch.autocast("cpu"), torch.no_grad():
        policy = engine._engine.policy
        scorer = PaddedScorer(policy.on(policy.backend.with_fast_paths([FastPath.HEAD])))
        assert_close([scorer.score(episodes).logprobs], stock_scores(stock, episodes), atol=0.1, rtol=0)


def test_the_head_can_be_kept_in_fp32(model_folder):
    assert Engine(model_folder, dtype="bfloat16", fp32_head=True)._engine.policy.head.in_fp32


def test_a_loss_that_raises_leaves_no_gradient_behind(model_folder):
    engine = Engine(model_folder, dtype="float32", token_budget=20)
    episodes = [engine.encode(prompt, "red") for prompt in PROMPTS]
    weights = iter([1.0, 1.0])
    with pytest.raises(StopIteration):
        engine.forward_backward(episodes, lambda logprobs, _: next(weights) * logprobs.sum(), per_episode=True)
    assert engine.step()["grad_norm"] == 0


def test_a_lack_of_memory_splits_the_batch_but_never_loses_gradients_in_silence(model_folder, stock, monkeypatch):
    engine, features = Engine(model_folder, dtype="float32", optimizer=PLAIN, token_budget=200), TreeScorer.features
    episodes, room = [engine.encode(prompt, "red and blue") for prompt in PROMPTS], [2]

    def limited(scorer, part):
        if len(part) > room[0]:
            raise torch.OutOfMemoryError
        return features(scorer, part)

    monkeypatch.setattr(TreeScorer, "features", limited)
    engine.forward_backward(episodes, entangled)
    assert_stepped_as_stock(engine, stock, entangled(stock_scores(stock, episodes)))
    engine.forward_backward(episodes[:1], lambda logprobs: logprobs[0].sum())
    room[0] = 0
    with pytest.raises(TrainingError, match="gradients since the last step are lost"):
        engine.forward_backward(episodes[:1], lambda logprobs: logprobs[0].sum())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.sample("Once"), "Put a single prompt"),
        (lambda e: e.sample(PROMPTS[1]), "Put the chat in a list"),
        (lambda e: e.sample(["a", ""]), "item 1"),
        (lambda e: e.sample(["a"], n=0), "n: must be"),
        (lambda e: e.sample(["a" * 5000]), "context"),
        (lambda e: e.logprobs(e.sample(["a"], max_tokens=1)), "Flatten"),
        (lambda e: e.forward_backward([], entangled), "no episodes"),
        (lambda e: e.forward_backward([e.encode("a", "b")], lambda logprobs: logprobs[0]), "one value"),
        (
            lambda e: e.forward_backward([e.encode("a", "b")], lambda logprobs: logprobs[0].sum().detach()),
            "no gradient",
        ),
        (
            lambda e: e.forward_backward([e.encode("a", "b")], lambda *_: torch.ones(()), per_episode=True),
            "no gradient",
        ),
        (lambda e: e.logprobs(e.encode("a", "b")), "Put a single episode"),
        (lambda e: e.logprobs([replace(e.encode("a", "b"), loss_positions=(0, 1))]), "after the first"),
        (lambda e: Engine("any", adapter={"dropout": 0.1}), "would do nothing"),
        (lambda e: Engine("any", adapter=LoraConfig()), "get_peft_model"),
        (lambda e: Engine("any", images={"augment": ["crop"]}), "in your loop"),
        (lambda e: Engine("any", optimizer={"tower_learning_rate": 0.1}), "trained"),
        (lambda e: Engine(e.model, images={}), "takes no images"),
        (lambda e: Engine("any", token_budgt=9), "Did you mean 'token_budget'"),
        (lambda e: Engine("any", dtpye="float32"), "Did you mean 'dtype'"),
        (lambda e: Engine("any", optimizer={"name": "adamm"}), "adam"),
        (lambda e: Engine("any", optimizer={"schedule": "cosine"}), "`steps`"),
        (lambda e: Engine(e.model, quantization="4bit"), "loaded already"),
    ],
)
def test_a_mistake_is_named(engine, call, message):
    with pytest.raises(InputError, match=message):
        call(engine)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grpo_loop.py", "dpo_loop.py"])
def test_the_examples_are_short_and_run(model_folder, name):
    assert len((ROOT / "examples" / name).read_text().splitlines()) < 50
    assert "accuracy after" in subprocess.check_output(
        [sys.executable, ROOT / "examples" / name, model_folder], text=True
    )


@pytest.mark.slow
def test_two_workers_take_the_stock_gradient_whole_and_sharded(model_folder, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-endpoint=127.0.0.1:0"]
    subprocess.run(
        [
            *launch,
            "--rdzv-backend=c10d",
            "--local-addr=127.0.0.1",
            ROOT / "tests/launched/own_loop.py",
            model_folder,
            tmp_path,
        ],
        check=True,
        timeout=300,
    )
    stock = AutoModelForCausalLM.from_pretrained(model_folder)
    episodes = flat(Engine(model_folder, dtype="float32").sample(PROMPTS, n=3, max_tokens=6))
    entangled(stock_scores(stock, episodes)).backward()
    torch.optim.AdamW(stock.parameters(), lr=1.0, eps=1.0, weight_decay=0.0).step()
    for name in ("whole", "sharded"):
        trained = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert_close(trained.state_dict(), stock.state_dict(), atol=1e-4, rtol=0)
