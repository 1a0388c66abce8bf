"""The shared path against the stock model on each episode alone."""

import copy
import itertools
import logging

import pytest
import tiny
import torch
from torch.testing import assert_close

from grouptune.backends.reference import head
from grouptune.backends.reference.attention import BlockPlan
from grouptune.core.episodes import Episode
from grouptune.engine.sampling.completions import Request, StopRules
from grouptune.engine.sampling.draws import Distribution, random_key
from grouptune.engine.sampling.protocol import sample

FAMILIES = [*tiny.SHARING, *tiny.NOT_SHARING]
RULES = StopRules(frozenset(range(2, 30)))


@pytest.fixture(params=["reference", "tuned"])
def backend(request):
    chosen = tiny.backend(tuned=request.param == "tuned")
    assert bool(chosen.fast_paths) == (request.param == "tuned" and tiny.DEVICE.type == "cpu")
    return chosen


def assert_same_as_stock(model, episodes, logprobs, temperature=1.0):
    expected = tiny.stock_logprobs(model, episodes, temperature)
    assert_close(logprobs, expected, atol=1e-4, rtol=0)
    weights = torch.randn(len(expected), generator=torch.Generator().manual_seed(0)).to(tiny.DEVICE)
    weights /= len(weights) ** 0.5  # keeps the gradients near 1, where 1e-4 is a strict bound
    (logprobs @ weights).backward()
    gradients = tiny.take_gradients(model)
    (expected @ weights).backward()
    assert_close(gradients, tiny.take_gradients(model), atol=1e-4, rtol=0)
    assert max(gradient.abs().max() for gradient in gradients.values()) > 0.05


def requests(max_tokens=12):
    prompts = [(40, 41, 42, 43, 44, 45, 46, 47, 48), (40, 41, 42, 50), (60,)]
    return [Request(p, max_tokens, random_key(row, n)) for row, p in enumerate(prompts) for n in range(3)]


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_and_gradients_equal_the_stock_models(family, backend, caplog):
    model = tiny.make_model(family)
    with caplog.at_level(logging.WARNING, "grouptune"):
        engine = tiny.engine(model, backend)
    notices = [record for record in caplog.records if "cannot share" in record.message]
    assert (tiny.shares(engine), len(notices)) == ((True, 0) if family in tiny.SHARING else (False, 1))
    episodes = tiny.random_episodes(0) + tiny.random_episodes(1)
    assert_same_as_stock(model, episodes, tiny.logprobs(engine, episodes, 0.8), 0.8)


@pytest.mark.parametrize("seed", range(36))
def test_random_trees(seed, backend):
    model = tiny.make_model(["llama", "qwen2", "qwen3", "gpt2", "mistral", "gemma2"][seed % 6], seed)
    engine = tiny.engine(model, backend)
    episodes = tiny.random_episodes(seed, longest=[4, 20, 160][seed // 12])  # the longest span several blocks
    scores = engine.scorer.score(episodes)
    prefixes = {item.tokens[:end] for item in episodes for end in range(1, len(item.tokens))}
    assert scores.computed == len(prefixes)
    assert_same_as_stock(model, episodes, scores.logprobs)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_sampler_records_the_stock_models_logprobs(family, backend):
    model = tiny.make_model(family)
    model.generation_config.repetition_penalty = 5.0  # only stop ids may be taken from here
    episodes = sample(tiny.engine(model, backend).sampler, requests(), Distribution(0.7), RULES, batch_size=4)
    recorded = torch.tensor([logprob for item in episodes for logprob in item.logprobs], device=tiny.DEVICE)
    assert_close(recorded, tiny.stock_logprobs(model, episodes, 0.7), atol=1e-4, rtol=0)
    logits = torch.cat([tiny.stock_logits(model, item) for item in episodes])
    entropies = torch.tensor([entropy for item in episodes for entropy in item.entropies], device=tiny.DEVICE)
    assert_close(entropies, torch.distributions.Categorical(logits=logits / 0.7).entropy(), atol=1e-4, rtol=0)


cpu_only = pytest.mark.skipif(tiny.DEVICE.type != "cpu", reason="only the CPU keeps activations")


@cpu_only
@pytest.mark.parametrize("budget", [1000, 6])  # the second fills the cache, and the rest is computed again
@pytest.mark.parametrize("family", tiny.SHARING)
def test_an_update_from_cached_activations_equals_the_stock_models(family, backend, budget):
    model = tiny.make_model(family)
    engine = tiny.engine(model, backend, budget=budget)
    with engine.one_step(1):
        episodes = sample(engine.sampler, requests(), Distribution(0.8), RULES, 2)
        scored = [engine.scorer.score([item], 0.8) for item in episodes]
    assert {scores.are_samplers for scores in scored} == {family != "gpt2"}  # which has no nn.Linear
    assert_same_as_stock(model, episodes, torch.cat([scores.logprobs for scores in scored]), 0.8)


@cpu_only
def test_cached_activations_spare_the_update_its_forward_products(monkeypatch):
    engine = tiny.engine(tiny.make_model(), tiny.backend(tuned=False))
    with engine.one_step(1):
        episodes = sample(engine.sampler, requests(), Distribution(), RULES, 4)
        monkeypatch.setattr(torch.nn.Linear, "forward", None)
        assert tiny.logprobs(engine, episodes).isfinite().all()
    with pytest.raises(TypeError):  # they last for one step
        tiny.logprobs(engine, episodes)


@cpu_only
def test_sampling_between_steps_takes_no_room_in_the_cache(monkeypatch):
    engine = tiny.engine(tiny.make_model(), tiny.backend(tuned=False), budget=50)
    for _ in range(3):  # as in an evaluation
        sample(engine.sampler, requests(), Distribution(), RULES, 4)
    with engine.one_step(1):
        episodes = sample(engine.sampler, requests(), Distribution(), RULES, 4)
        monkeypatch.setattr(torch.nn.functional, "linear", None)
        assert engine.scorer.features(episodes).are_samplers


@cpu_only
def test_the_scorer_checks_the_sampler_on_one_micro_batch_of_every_25th_step():
    engine, replayed = tiny.engine(tiny.make_model()), []
    for version in (0, 1, 25):
        with engine.one_step(version):
            episodes = sample(engine.sampler, requests(), Distribution(), RULES, 4)
            with torch.no_grad():  # as for the reference
                assert not engine.scorer.score(episodes).are_samplers
            replayed.append([engine.scorer.score(episodes).are_samplers for _ in range(2)])
        assert {item.weights_version for item in episodes} == {version}
    assert replayed == [[False, True], [True, True], [False, True]]


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
def test_a_short_and_a_long_prompt_together_score_as_each_alone(family):
    engine = tiny.engine(tiny.make_model(family))
    episodes = [tiny.episode(range(10, 13), [7, 8]), tiny.episode(range(50, 90), [7, 8])]
    alone = torch.cat([tiny.logprobs(engine, [item]) for item in episodes])
    assert_close(tiny.logprobs(engine, episodes), alone, atol=1e-5, rtol=0)


def test_tokens_between_chosen_ones_are_read_but_not_scored():
    model = tiny.make_model()
    engine = tiny.engine(model)
    episodes = [Episode(tuple(range(10, 30)), (4, 5, 11, 12, 16)), Episode(tuple(range(10, 25)), (4, 14))]
    assert_same_as_stock(model, episodes, tiny.logprobs(engine, episodes))


@pytest.mark.parametrize("family", ["gemma2", "granite", "cohere", "phi"])
def test_capped_scaled_and_biased_heads_in_chunks(family, monkeypatch):
    for name in ("CPU_CHUNK_ELEMENTS", "GPU_CHUNK_ELEMENTS"):
        monkeypatch.setattr(head, name, 1)
    monkeypatch.setattr(head, "MIN_CHUNK_COLUMNS", 7)
    model = tiny.make_model(family)
    engine, episodes = tiny.engine(model, tiny.backend(tuned=False)), tiny.random_episodes(0)
    assert engine.policy.head.layer is not None
    logprobs = tiny.logprobs(engine, episodes, 1.3)
    assert_close(logprobs, tiny.stock_logprobs(model, episodes, 1.3), atol=1e-5, rtol=0)
    assert_same_as_stock(model, episodes, logprobs, 1.3)


def test_spare_ids_get_no_gradient(backend):
    model, episodes = tiny.make_model(), tiny.random_episodes(0)
    engine = tiny.engine(model, backend, vocabulary=270)
    tiny.logprobs(engine, episodes).mean().backward()
    found = tiny.take_gradients(model)
    tiny.stock_logprobs(model, episodes, vocabulary=270).mean().backward()
    assert_close(found, tiny.take_gradients(model), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("change", "is_projection"), [(lambda logits: logits * 1.1, True), (torch.asinh, False)])
def test_a_head_that_the_config_does_not_describe_is_caught(change, is_projection):
    model = tiny.make_model()
    model.register_forward_hook(lambda module, inputs, output: type(output)(logits=change(output.logits)))
    engine, episodes = tiny.engine(model), tiny.random_episodes(0)
    assert (engine.policy.head.layer is not None, tiny.shares(engine)) == (is_projection, is_projection)
    assert_same_as_stock(model, episodes, tiny.logprobs(engine, episodes))


def test_a_window_that_the_model_ignores_is_caught():
    model = tiny.make_model("llama", sliding_window=100)
    engine, episodes = tiny.engine(model), [tiny.episode(range(4, 200), [7, 8])]
    assert_same_as_stock(model, episodes, tiny.logprobs(engine, episodes))


@pytest.mark.parametrize("family", tiny.NOT_SHARING)
def test_the_probe_catches_models_with_ordinary_small_weights(family):
    assert not tiny.shares(tiny.engine(tiny.make_model(family, initializer_range=0.02)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_low_precision_stays_near_fp32_and_accumulates_in_fp32(dtype):
    model = tiny.make_model(tie_word_embeddings=True)
    exact, episodes = copy.deepcopy(model), tiny.random_episodes(0)
    engine = tiny.engine(model, tiny.backend(dtype=dtype))
    for part in (episodes[:2], episodes[2:]):
        tiny.logprobs(engine, part).sum().backward()
    tiny.stock_logprobs(exact, episodes).sum().backward()
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    for name, parameter in exact.named_parameters():
        gradient = engine.weights.gradients()[name]
        assert gradient.dtype == torch.float32
        assert (gradient - parameter.grad).norm() < 0.1 * parameter.grad.norm()


def test_attention_cost_follows_the_paths(monkeypatch):
    engine, pairs, fused = tiny.engine(tiny.make_model(), tiny.backend(tuned=False)), [], BlockPlan._fused

    def counting(plan, block, *arguments):
        pairs[-1] += block.batch * block.queries * block.keys
        return fused(plan, block, *arguments)

    monkeypatch.setattr(BlockPlan, "_fused", counting)
    for prompts in (10, 100):
        pairs.append(0)
        groups = itertools.product(range(4, 4 + prompts), range(4, 8))
        tiny.logprobs(engine, [tiny.episode([row] * 30, [answer] * 10) for row, answer in groups])
    assert 0 < pairs[1] < 11 * pairs[0]
