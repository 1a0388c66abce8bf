"""The engine in a user's own loop, against the stock model."""

import copy
import random
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import tiny_vision
import torch
from peft import PeftModel
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from grouptune import Engine, InputError, TrainingError
from grouptune.engine.scoring.scorers import TreeScorer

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
