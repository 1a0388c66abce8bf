"""Models with recurrent layers on the tree, against the stock model on each episode alone."""

import random

import pytest
import tiny
import tiny_vision
import torch
from peft import LoraConfig, get_peft_model
from tiny_sampling import LONG, NEVER, Conversations, assert_same_episodes, limited
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText

import grouptune
from grouptune.backends.protocol import FastPath
from grouptune.core.episodes import Episode
from grouptune.engine.sampling.completions import Request, StopRules
from grouptune.engine.sampling.draws import Distribution
from grouptune.engine.sampling.generate import Batching
from grouptune.engine.sampling.protocol import sample
from grouptune.engine.sampling.runner import ModelRunner
from grouptune.engine.scoring.scorers import TreeScorer
from grouptune.models.mixers.delta_rule import DeltaRuleMixer
from grouptune.models.mixers.recurrent import SegmentPlan, StepPlan, torch_code
from grouptune.models.mixers.registry import RECURRENT_MIXERS
from grouptune.models.mixers.state_space import WHOLE_LAYER
from grouptune.models.patches.layers import source_modules
from grouptune.tree.packing import pack_tree
from grouptune.tree.segments import batch_segments, cut_segments
from tests.models import test_vision

OFTEN = StopRules(frozenset(range(2, 40)))
ONE_OF_EACH = ["lfm2", "qwen3_5_text", "nemotron_h"]


def forked_episodes():
    """Forks within a convolution's width of each other and of the root, a segment of over a chunk, and three turns."""
    rng = random.Random(0)
    trunk, tail = ([rng.randrange(4, 260) for _ in range(count)] for count in (70, 30))
    prompts = [trunk[:1], trunk[:2], trunk, [*trunk, 5], [*trunk, 5, 6], tail]
    episodes = [tiny.episode(prompt, tail[number : 4 * number + 2]) for number, prompt in enumerate(prompts)]
    turns = tuple(70 + place for place in (0, 1, 2, 9, 10, 20, 21, 22))
    for fork in (1, 10, 11):
        tokens = (*trunk, *tail[:fork], *tail[::-1])[:93]
        episodes.append(Episode(tokens, turns, logprobs=(0.0,) * len(turns), weights_versions=(0,) * len(turns)))
    return episodes


def calls_of(monkeypatch, owner, name):
    calls, own = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or own(*arguments))
    return calls


def assert_stock_numbers(engine, episodes):
    model = engine.policy.model
    logprobs = tiny.logprobs(engine, episodes), tiny.stock_logprobs(model, episodes)
    weights = torch.randn(len(logprobs[0]), generator=torch.Generator().manual_seed(0)).to(tiny.DEVICE)
    assert tiny.shares(engine)
    assert_close(*logprobs, atol=1e-4, rtol=0)
    assert_close(
        *((each * weights).mean().backward() or tiny.take_gradients(model) for each in logprobs), atol=1e-4, rtol=0
    )


def assert_stock_logprobs(model, episodes):
    with torch.no_grad():
        expected = tiny.stock_logprobs(model, episodes).tolist()
    assert [logprob for item in episodes for logprob in item.logprobs] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", tiny.HYBRID)
def test_logprobs_and_gradients_equal_the_stock_models(monkeypatch, family):
    engine, plans = tiny.engine(tiny.make_model(family)), calls_of(monkeypatch, SegmentPlan, "patches")
    assert_stock_numbers(engine, forked_episodes())
    assert max(segment.depth for segment in plans[0][0].segments) >= 4


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_with_lora_and_checkpointing(family):
    model = tiny.make_model(family)
    targets = ["in_proj", "in_proj_qkv", "q_proj"]
    get_peft_model(model, LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    assert_stock_numbers(tiny.engine(model, checkpointed=True), forked_episodes())


def test_calls_follow_the_depth_of_the_tree_and_not_its_leaves():
    def calls(prompts, answers):
        episodes = [tiny.episode([1, p] * 20, [a] * (20 + a % 5)) for p in range(prompts) for a in range(answers)]
        return len(batch_segments(cut_segments(list(pack_tree(episodes, lambda *_: None).runs.values()))))

    assert calls(2, 2) == calls(8, 32) == 3


def test_the_functions_that_are_replaced_are_where_they_were():
    """They are private to transformers. If one moves, its models fall back on the padded path."""
    models = [tiny.make_model(family) for family in ONE_OF_EACH]
    found = [[kind.function for kind in RECURRENT_MIXERS if source_modules(model, kind.function)] for model in models]
    convolution, delta_rule, scan = (kind.function for kind in RECURRENT_MIXERS)
    assert found == [[convolution], [convolution, delta_rule], [convolution, scan]]
    assert source_modules(models[2], WHOLE_LAYER)
    for model, names in zip(models, found, strict=True):
        for name in names:
            source = source_modules(model, name)[0]
            assert torch_code(getattr(source, name)).__code__.co_filename == source.__file__


@pytest.mark.parametrize("uses_library", [False, True])
def test_an_installed_library_is_a_fast_path_and_gets_calls_that_it_takes(monkeypatch, uses_library):
    def chunk_gated_delta_rule(
        q, k, v, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel, chunk_size
    ):
        """With the names and limits of flash-linear-attention 0.6."""
        assert chunk_size in (16, 32, 64)
        assert initial_state is None or initial_state.shape == (len(q), v.shape[2], k.shape[3], v.shape[3])
        calls.append(q.shape)
        return own(q, k, v, g, beta, chunk_size, initial_state, output_final_state, use_qk_l2norm_in_kernel)

    model, name, calls, backend = tiny.make_model("qwen3_5_text"), DeltaRuleMixer.function, [], tiny.backend(False)
    expected, own = (
        tiny.stock_logprobs(model, forked_episodes()),
        torch_code(getattr(*source_modules(model, name), name)),
    )
    chunk_gated_delta_rule.__wrapped__, backend.kernels.fast_paths = own, [FastPath.INSTALLED_KERNELS] * uses_library
    monkeypatch.setattr(*source_modules(model, name), name, chunk_gated_delta_rule)
    assert_close(tiny.logprobs(tiny.engine(model, backend), forked_episodes()), expected, atol=1e-4, rtol=0)
    assert bool(calls) == uses_library


def test_a_kernel_for_the_whole_layer_is_kept_off_the_tree(monkeypatch):
    engine = tiny.engine(model := tiny.make_model("nemotron_h"))
    with torch.no_grad():
        expected = tiny.stock_logprobs(model, forked_episodes())
        monkeypatch.setattr(source_modules(model, WHOLE_LAYER)[0], WHOLE_LAYER, lambda *_, **__: 1 / 0)
        model.train()
        assert_close(tiny.logprobs(engine, forked_episodes()), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", tiny.HYBRID)
def test_samples_equal_those_of_the_padded_path(monkeypatch, family):
    model, steps = tiny.make_model(family), calls_of(monkeypatch, StepPlan, "update")
    prompts = [LONG] * 4 + [(*LONG[:9], 4)] * 2 + [(7,)] * 2
    requests = [Request(prompt, 7, key) for key, prompt in enumerate(prompts)]
    found, expected = (
        sample(tiny.engine(model, batching=batching).sampler, requests, Distribution(top_k=3), OFTEN, 8)
        for batching in (None, Batching.ROWS)
    )
    assert steps
    assert [item.tokens for item in found] == [item.tokens for item in expected]
    assert_stock_logprobs(model, found)


@pytest.mark.parametrize("seed", range(12))
def test_any_order_of_admissions_finds_the_right_state(monkeypatch, seed):
    """Few places and few tokens, so that paths keep meeting nodes whose state is gone."""
    rng, model = random.Random(seed), tiny.make_model(ONE_OF_EACH[seed % 3])
    monkeypatch.setattr("grouptune.engine.sampling.scheduler.PREFILL_TOKENS", rng.choice([1, 6, 1000]))
    prompts = [tuple(rng.choices([5, 6], k=rng.randint(1, 6))) for _ in range(8)]
    requests = [Request(rng.choice(prompts), rng.randint(1, 5), key) for key in range(16)]
    engine = tiny.engine(model, tiny.backend(tuned=seed % 2 == 0))
    assert_stock_logprobs(model, sample(engine.sampler, requests, Distribution(top_k=2), NEVER, rng.randint(1, 6)))
    states = engine.sampler._runner._states
    assert states.capacity <= 2 + 2 * 6 + 6


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_a_conversation_keeps_its_state_between_turns(monkeypatch, family):
    engine, passes = tiny.engine(tiny.make_model(family)), calls_of(monkeypatch, ModelRunner, "compute")
    episodes = Conversations(4, 3, 4).play(engine, OFTEN)
    assert_stock_logprobs(engine.policy.model, episodes)
    distinct = {item.tokens[:end] for item in episodes for end in range(1, len(item.tokens))}
    assert sum(len(tokens) for _, _, tokens, _ in passes) == len(distinct)


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_the_decode_step_is_captured(family):
    engine, passes = tiny.engine(tiny.make_model(family)), []
    engine.policy.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    sample(engine.sampler, [Request(LONG, 30, key) for key in range(3)], Distribution(), NEVER, 3)
    assert len(passes) < 8


def test_fewer_answers_run_at_once_if_their_states_would_not_fit(monkeypatch):
    engine, passes = tiny.engine(tiny.make_model("qwen3_5_text")), calls_of(monkeypatch, ModelRunner, "compute")
    requests = [Request((key + 5,), 3, key) for key in range(9)]
    expected = sample(engine.sampler, requests, Distribution(), NEVER, 9)
    assert max(len(runs) for _, runs, *_ in passes) == 9
    passes.clear()
    with limited(most_states=8):
        assert_same_episodes(sample(engine.sampler, requests, Distribution(), NEVER, 9), expected)
    assert 1 < max(len(runs) for _, runs, *_ in passes) < 8
    assert engine.sampler._runner._states.capacity <= 8


def test_a_hybrid_learns_a_simple_reward(project):
    model = tiny.save_model(project.parent / "hybrid", "qwen3_5_text", initializer_range=0.02)
    settings = ["run.steps=35", "optimizer.learning_rate=1e-2", "sampling.group_size=8"]
    history = grouptune.train(project, f"model.name={model}", *settings).log_history
    scores = [row["rewards/letters/mean"] for row in history if "rewards/letters/mean" in row]
    assert scores[0] < 0.35
    assert min(scores[-3:]) > 0.9


@pytest.mark.parametrize("adapter", [[], ["adapter.rank=2"]])
def test_text_training_of_a_multimodal_checkpoint_exports_a_whole_model(monkeypatch, project, adapter):
    start, passes = (
        tiny_vision.save_model(project.parent / "start", "qwen3_5"),
        calls_of(monkeypatch, TreeScorer, "features"),
    )
    grouptune.train(project, f"model.name={start}", *adapter)
    grouptune.export(project.parent / "run", project.parent / "plain")
    before, after = (
        AutoModelForImageTextToText.from_pretrained(each).state_dict() for each in (start, project.parent / "plain")
    )
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert passes[-1][1][0].logprobs  # the last pass on the tree was a step's, and not the probe's
    assert any("linear_attn" in name for name in changed)
    assert not any("visual" in name for name in changed)
    assert list((project.parent / "plain").glob("*processor_config.json"))


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_the_update_reuses_the_samplers_products_also_of_nodes_computed_twice(family):
    engine, prompts = tiny.engine(tiny.make_model(family)), [LONG, LONG[:20], (*LONG[:30], 4), (*LONG[:9], 4)] * 2
    with engine.one_step(1):
        episodes = sample(
            engine.sampler, [Request(each, 4, key) for key, each in enumerate(prompts)], Distribution(), NEVER, 2
        )
        assert engine.scorer.score(episodes).are_samplers == bool(engine.backend.runtime.cached_micro_batches)
        assert_stock_numbers(engine, episodes)


def test_an_image_is_read_again_when_a_prompt_forks_from_a_node_without_a_state(monkeypatch):
    engine, _, prompts = test_vision.setting("qwen3_5")
    passes, prompt = calls_of(monkeypatch, ModelRunner, "compute"), next(each for each in prompts if each.images)
    requests = [Request((*prompt.tokens, last), 3, last, prompt.images) for last in (5, 6, 7)]
    with engine.one_step(1), torch.no_grad():
        episodes = sample(engine.sampler, requests, Distribution(), NEVER, 1)
        scored = tiny.logprobs(engine, episodes).tolist()
    assert [logprob for item in episodes for logprob in item.logprobs] == pytest.approx(scored, abs=1e-4)
    assert [len(tokens) > len(prompt.tokens) for _, _, tokens, _ in passes].count(
        True
    ) == 2  # the third finds the fork's
