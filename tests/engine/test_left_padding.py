"""The stock sampler on prompts of different lengths."""

import pytest
import tiny

from grouptune.engine.sampling import generate
from grouptune.engine.sampling.completions import Request, StopRules
from grouptune.engine.sampling.draws import Distribution
from grouptune.engine.sampling.generate import Batching
from grouptune.engine.sampling.protocol import sample
from grouptune.engine.startup.verification import safe_batching

FASTEST = Batching.SHARED_PREFILL | Batching.LEFT_PADDING


def sampled(model, batching, lengths_and_caps):
    """Two answers to each prompt, checked against the stock model on each alone. Returns the first passes' shapes."""
    engine, read = tiny.engine(model, batching=batching), []
    prompts = [(tuple(range(9 + length, 9 + 2 * length)), cap) for length, cap in lengths_and_caps]
    requests = [Request(prompt, cap, key) for key, (prompt, cap) in enumerate(prompts * 2)]
    with model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(tuple(ids[0].shape))):
        episodes = sample(engine.sampler, requests, Distribution(), StopRules(frozenset()), 100)
    assert [item.tokens[: -request.max_tokens] for item, request in zip(episodes, requests, strict=True)] == [
        request.prompt for request in requests
    ]
    found = [logprob for item in episodes for logprob in item.logprobs]
    assert found == pytest.approx(tiny.stock_logprobs(model, episodes).tolist(), abs=1e-4)
    return [shape for shape in read if shape[1] > 1]


@pytest.mark.parametrize("family", ["gpt2", "bloom", "lfm2", "mamba", "llama4_text", "qwen3_5_text"])
def test_prompts_of_any_lengths_are_one_batch(family):
    model = tiny.make_model(family)
    assert safe_batching(tiny.engine(model, batching=Batching.ROWS).policy) == FASTEST
    assert sampled(model, FASTEST, [(3, 4), (40, 2), (1, 3), (19, 4)]) == [(4, 40)]


def test_a_model_that_reads_its_padding_keeps_lengths_apart():
    model = tiny.make_model("mamba")
    model.base_model.register_forward_pre_hook(lambda _, a, k: (a, k | {"attention_mask": None}), with_kwargs=True)
    batching = safe_batching(tiny.engine(model, batching=Batching.ROWS).policy)
    assert batching == Batching.SHARED_PREFILL
    assert sampled(model, batching, [(3, 4), (40, 2)]) == [(1, 3), (1, 40)]


def test_a_long_prompt_is_not_fed_past_the_context_for_another_rows_long_answer():
    model = tiny.make_model("gpt2", n_positions=32)
    assert sampled(model, FASTEST, [(3, 12), (4, 12), (30, 2)]) == [(2, 4), (1, 30)]


def test_one_long_prompt_does_not_pad_many_short_ones(monkeypatch):
    monkeypatch.setattr(generate, "FREE_PADDING", 10)
    assert sampled(tiny.make_model("bloom"), FASTEST, [(2, 1), (3, 1), (4, 1), (60, 1)]) == [(3, 4), (1, 60)]


def test_a_config_that_asks_for_router_logits_can_be_sampled_from():
    model = tiny.make_model("qwen2_moe", output_router_logits=True)
    assert sampled(model, FASTEST, [(3, 3), (9, 3)]) == [(2, 9)]
    assert model.config.output_router_logits
