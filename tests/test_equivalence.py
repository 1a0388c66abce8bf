"""The shared path against the stock model on each episode alone."""

import copy
import itertools
import logging

import pytest
import tiny
import torch
from torch.testing import assert_close

from grouptune.episodes import Episode
from grouptune.models import attention, head
from grouptune.models.probe import choose_policy
from grouptune.models.tape import Tape
from grouptune.models.weights import MasterWeights
from grouptune.sampling.completions import Request, StopRules
from grouptune.sampling.draws import Distribution, random_key
from grouptune.sampling.protocol import sample

FAMILIES = [*tiny.SHARING, *tiny.NOT_SHARING]
RULES = StopRules(frozenset(range(2, 30)))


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
def test_logprobs_and_gradients_equal_the_stock_models(family, caplog):
    model = tiny.make_model(family)
    with caplog.at_level(logging.WARNING, "grouptune"):
        policy = choose_policy(model)
    notices = [record for record in caplog.records if "cannot share" in record.message]
    assert (policy.shares, len(notices)) == ((True, 0) if family in tiny.SHARING else (False, 1))
    episodes = tiny.random_episodes(0) + tiny.random_episodes(1)
    assert_same_as_stock(model, episodes, policy.logprobs(policy.lay_out(episodes), 0.8), 0.8)


@pytest.mark.parametrize("seed", range(36))
def test_random_trees(seed):
    model = tiny.make_model(["llama", "qwen2", "qwen3", "gpt2", "mistral", "gemma2"][seed % 6], seed)
    policy = choose_policy(model)
    episodes = tiny.random_episodes(seed, longest=[4, 20, 160][seed // 12])  # the longest span several blocks
    layout = policy.lay_out(episodes)
    prefixes = {item.tokens[:end] for item in episodes for end in range(1, len(item.tokens))}
    assert layout.input_ids.numel() == len(prefixes)
    assert_same_as_stock(model, episodes, policy.logprobs(layout))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_sampler_records_the_stock_models_logprobs(family):
    model = tiny.make_model(family)
    model.generation_config.repetition_penalty = 5.0  # only stop ids may be taken from here
    episodes = sample(choose_policy(model), requests(), Distribution(0.7), RULES, batch_size=4)
    recorded = torch.tensor([logprob for item in episodes for logprob in item.logprobs], device=tiny.DEVICE)
    assert_close(recorded, tiny.stock_logprobs(model, episodes, 0.7), atol=1e-4, rtol=0)
    logits = torch.cat([tiny.stock_logits(model, item) for item in episodes])
    entropies = torch.tensor([entropy for item in episodes for entropy in item.entropies], device=tiny.DEVICE)
    assert_close(entropies, torch.distributions.Categorical(logits=logits / 0.7).entropy(), atol=1e-4, rtol=0)


@pytest.mark.skipif(tiny.DEVICE.type != "cpu", reason="only the CPU keeps a tape")
@pytest.mark.parametrize("capacity", [1000, 30])
@pytest.mark.parametrize("family", tiny.SHARING)
def test_an_update_from_the_tape_equals_the_stock_models(family, capacity):
    model = tiny.make_model(family)
    policy, tape = choose_policy(model), Tape(model.base_model, capacity)
    episodes = sample(policy, requests(), Distribution(0.8), RULES, 2, tape)
    logprobs = []
    for part in (episodes[:2], episodes[2:3], episodes[3:]):
        layout = policy.lay_out(part)
        sampled = torch.tensor([logprob for item in part for logprob in item.logprobs])
        with tape.replaying(layout) as replayed:
            features = policy.predicting_features(layout)
        logprobs.append(policy.head.logprobs(features, layout.rows, layout.targets, 0.8, sampled if replayed else None))
    assert_same_as_stock(model, episodes, torch.cat(logprobs), 0.8)


@pytest.mark.skipif(tiny.DEVICE.type != "cpu", reason="only the CPU keeps a tape")
def test_the_tape_spares_the_update_its_forward_products(monkeypatch):
    model = tiny.make_model()
    policy, tape = choose_policy(model), Tape(model.base_model, 1000)
    layout = policy.lay_out(sample(policy, requests(), Distribution(), RULES, 4, tape))
    monkeypatch.setattr(torch.nn.Linear, "forward", None)
    with tape.replaying(layout):
        assert policy.logprobs(layout).isfinite().all()
    with pytest.raises(TypeError):
        policy.logprobs(layout)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
def test_a_short_and_a_long_prompt_together_score_as_each_alone(family):
    policy = choose_policy(tiny.make_model(family))
    episodes = [tiny.episode(range(10, 13), [7, 8]), tiny.episode(range(50, 90), [7, 8])]
    alone = torch.cat([policy.logprobs(policy.lay_out([item])) for item in episodes])
    assert_close(policy.logprobs(policy.lay_out(episodes)), alone, atol=1e-5, rtol=0)


def test_tokens_between_chosen_ones_are_read_but_not_scored():
    model = tiny.make_model()
    policy = choose_policy(model)
    episodes = [Episode(tuple(range(10, 30)), (4, 5, 11, 12, 16)), Episode(tuple(range(10, 25)), (4, 14))]
    assert_same_as_stock(model, episodes, policy.logprobs(policy.lay_out(episodes)))


@pytest.mark.parametrize("family", ["gemma2", "granite", "cohere", "phi"])
def test_capped_scaled_and_biased_heads_in_chunks(family, monkeypatch):
    for name in ("CPU_CHUNK_ELEMENTS", "GPU_CHUNK_ELEMENTS"):
        monkeypatch.setattr(head, name, 1)
    monkeypatch.setattr(head, "MIN_CHUNK_COLUMNS", 7)
    model = tiny.make_model(family)
    policy, episodes = choose_policy(model), tiny.random_episodes(0)
    assert policy.head.projection is not None
    logprobs = policy.logprobs(policy.lay_out(episodes), 1.3)
    assert_close(logprobs, tiny.stock_logprobs(model, episodes, 1.3), atol=1e-5, rtol=0)
    assert_same_as_stock(model, episodes, logprobs, 1.3)


def test_spare_ids_get_no_gradient():
    model, episodes = tiny.make_model(), tiny.random_episodes(0)
    policy = choose_policy(model, vocabulary=270)
    policy.logprobs(policy.lay_out(episodes)).mean().backward()
    found = tiny.take_gradients(model)
    tiny.stock_logprobs(model, episodes, vocabulary=270).mean().backward()
    assert_close(found, tiny.take_gradients(model), atol=1e-5, rtol=0)


def test_a_head_that_the_config_does_not_describe_is_caught():
    model = tiny.make_model()
    model.register_forward_hook(lambda module, inputs, output: type(output)(logits=output.logits * 1.1))
    policy, episodes = choose_policy(model), tiny.random_episodes(0)
    assert policy.head.projection is None
    assert_same_as_stock(model, episodes, policy.logprobs(policy.lay_out(episodes)))


def test_a_window_that_the_model_ignores_is_caught():
    model = tiny.make_model("llama", sliding_window=100)
    policy, episodes = choose_policy(model), [tiny.episode(range(4, 200), [7, 8])]
    assert_same_as_stock(model, episodes, policy.logprobs(policy.lay_out(episodes)))


@pytest.mark.parametrize("family", tiny.NOT_SHARING)
def test_the_probe_catches_models_with_ordinary_small_weights(family):
    assert not choose_policy(tiny.make_model(family, initializer_range=0.02)).shares


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_stays_near_fp32_and_accumulates_in_fp32(dtype):
    model = tiny.make_model(tie_word_embeddings=True)
    exact, episodes = copy.deepcopy(model), tiny.random_episodes(0)
    policy = choose_policy(model)
    weights = MasterWeights(model, dtype)
    for part in (episodes[:2], episodes[2:]):
        policy.logprobs(policy.lay_out(part)).sum().backward()
    tiny.stock_logprobs(exact, episodes).sum().backward()
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    for name, parameter in exact.named_parameters():
        gradient = weights.tensors[name].grad
        assert gradient.dtype == torch.float32
        assert (gradient - parameter.grad).norm() < 0.1 * parameter.grad.norm()


def test_attention_cost_follows_the_paths(monkeypatch):
    policy, pairs, fused = choose_policy(tiny.make_model()), [], attention._fused

    def counting(block, *arguments):
        pairs[-1] += block.batch * block.queries * block.keys
        return fused(block, *arguments)

    monkeypatch.setattr(attention, "_fused", counting)
    for prompts in (10, 100):
        pairs.append(0)
        groups = itertools.product(range(4, 4 + prompts), range(4, 8))
        policy.logprobs(policy.lay_out([tiny.episode([row] * 30, [answer] * 10) for row, answer in groups]))
    assert pairs[1] < 11 * pairs[0]
