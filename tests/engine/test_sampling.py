import math

import pytest
import tiny
import torch
from scipy.stats import chisquare
from tokenizers import decoders
from torch.testing import assert_close

from grouptune.backends.choice import choose_backend
from grouptune.core.episodes import Stop
from grouptune.core.errors import TrainingError
from grouptune.engine.sampling.completions import Request, StopRules
from grouptune.engine.sampling.draws import Distribution, draw, draw_noise, random_key
from grouptune.engine.sampling.generate import Batching
from grouptune.engine.sampling.protocol import sample
from grouptune.engine.startup.verification import safe_batching
from grouptune.models.head import Head

BACKEND = choose_backend(torch.device("cpu"), "float32")
NEVER = StopRules(frozenset())
OFTEN = StopRules(frozenset(range(2, 60)))


def group(prompt, size, max_tokens=10):
    return [Request(tuple(prompt), max_tokens, random_key(*prompt, number)) for number in range(size)]


def draw_many(logits, how, count=20000, one_answer=False):
    zeros = torch.zeros(count, dtype=torch.long)
    if one_answer:
        return draw(
            BACKEND, logits[None], zeros, draw_noise(zeros + random_key(0), torch.arange(count), len(logits)), how
        )
    keys = torch.tensor([random_key(n) for n in range(count)])
    return draw(BACKEND, logits[None], zeros, draw_noise(keys, zeros, len(logits)), how)


def counting_engine():
    """With the sizes of its passes. A captured step would be padded, and would call no hook."""
    engine, sizes = tiny.engine(tiny.make_model(), tiny.backend(tuned=False)), []
    sample(engine.sampler, group([5], 1, 1), Distribution(), NEVER, 1)  # the first call also measures the cache
    engine.policy.model.get_input_embeddings().register_forward_hook(
        lambda module, inputs, output: sizes.append(inputs[0].numel())
    )
    return engine, sizes


@pytest.mark.parametrize("one_answer", [False, True])
def test_draws_follow_the_distribution_over_keys_and_over_positions(one_answer):
    logits = torch.randn(600, generator=torch.Generator().manual_seed(0)) * 0.4  # three buckets, the last short
    counts = draw_many(logits, Distribution(0.8), one_answer=one_answer).tokens.bincount(minlength=600)
    assert chisquare(counts, (logits.double() / 0.8).softmax(0) * counts.sum()).pvalue > 0.001


@pytest.mark.parametrize(
    ("how", "kept"),
    [(Distribution(top_k=2), 2), (Distribution(top_p=0.8), 3), (Distribution(min_p=0.15), 4), (Distribution(0), 1)],
)
def test_filters_cut_the_tail_but_not_the_recorded_logprobs(how, kept):
    probs = torch.tensor([0.4, 0.3, 0.15, 0.1, 0.05])
    draws = draw_many(probs.log(), how)
    assert_close(draws.tokens.bincount() / 20000, probs[:kept] / probs[:kept].sum(), atol=0.015, rtol=0)
    assert_close(draws.logprobs, probs.log()[draws.tokens])


def test_temperature_is_applied_alike_by_sampler_and_scorer():
    draws = draw_many(torch.tensor([2.0, 0.0]), Distribution(0.5), count=10)
    projection = torch.nn.Linear(1, 2, bias=False)
    projection.weight.data = torch.tensor([[2.0], [0.0]])
    scored = Head(projection).logprobs(BACKEND, torch.ones(1, 1), torch.tensor([0]), torch.tensor([0]), 0.5)
    assert draws.logprobs.max().item() == pytest.approx(-0.01815, abs=1e-5)
    assert scored.item() == pytest.approx(-0.01815, abs=1e-5)


@pytest.mark.parametrize("how", [Distribution(top_k=3), Distribution(0.6, top_p=0.5), Distribution(3.0)])
def test_spare_ids_are_never_sampled_and_the_ratio_is_one(how):
    engine = tiny.engine(tiny.make_model(), vocabulary=100)
    episodes = sample(engine.sampler, group([5, 6, 7], 16), how, NEVER, 8)
    assert max(token for item in episodes for token in item.tokens) < 100
    recorded = torch.tensor([logprob for item in episodes for logprob in item.logprobs], device=tiny.DEVICE)
    assert_close(tiny.logprobs(engine, episodes, how.temperature), recorded, atol=1e-5, rtol=1e-5)


def test_samples_do_not_depend_on_the_batch_or_the_path():
    engine = tiny.engine(tiny.make_model())
    requests = group(range(70, 110), 5) + group([70, 71, 9], 5) + group([70, 71], 3)

    def tokens(engine, requests, batch_size):
        return [item.tokens for item in sample(engine.sampler, requests, Distribution(), OFTEN, batch_size)]

    expected = tokens(engine, requests, 100)
    assert len(set(expected)) > 10
    assert tokens(engine, requests, 1) == expected
    assert tokens(engine, requests[::-1], 3) == expected[::-1]
    assert tokens(tiny.engine(tiny.make_model(), batching=Batching.SHARED_PREFILL), requests, 4) == expected


def test_answers_to_long_shared_prompts_are_decoded_correctly():
    engine = tiny.engine(tiny.make_model("gemma2"))
    episodes = sample(
        engine.sampler, group(range(4, 260), 9, 4) + group(range(5, 250), 9, 4), Distribution(), NEVER, 18
    )
    recorded = [logprob for item in episodes for logprob in item.logprobs]
    assert recorded == pytest.approx(tiny.stock_logprobs(engine.policy.model, episodes).tolist(), abs=1e-4)


def test_greedy_answers_equal_those_of_generate():
    model, prompt = tiny.make_model("mistral"), list(range(10, 30))
    [item] = sample(tiny.engine(model).sampler, group(prompt, 1, 20), Distribution(0), StopRules(frozenset([2])), 1)
    expected = model.generate(torch.tensor([prompt], device=tiny.DEVICE), do_sample=False, max_new_tokens=20)
    assert list(item.tokens) == expected[0].tolist()


@pytest.mark.parametrize("batch_size", [1, 3, 100])
def test_each_distinct_prefix_is_prefilled_once(batch_size):
    engine, sizes = counting_engine()
    requests = [request for row in (9, 7, 8, 7) for request in group([*range(10, 30), row, row], 4, max_tokens=1)]
    sample(engine.sampler, requests, Distribution(), NEVER, batch_size)
    assert sum(sizes) == 20 + 3 * 2


def test_answers_that_begin_alike_are_decoded_once():
    engine, sizes = counting_engine()
    episodes = sample(engine.sampler, group([5, 6, 7], 16), Distribution(top_k=2), NEVER, 16)
    assert sum(sizes) == len({item.tokens[:end] for item in episodes for end in range(1, len(item.tokens))})


def test_a_waiting_answer_takes_a_finished_ones_place():
    engine, sizes = counting_engine()
    requests = group([5], 1, max_tokens=12) + [group([row], 1, max_tokens=3)[0] for row in range(6, 10)]
    sample(engine.sampler, requests, Distribution(), NEVER, 2)
    assert sizes == [2] * 12


def test_every_stop_id_ends_an_answer_and_is_trained():
    episodes = sample(tiny.engine(tiny.make_model()).sampler, group([70], 40, 4), Distribution(), OFTEN, 16)
    assert len({item.tokens[-1] for item in episodes if item.stop is Stop.TOKEN}) > 3
    assert any(item.stop is Stop.TOKEN and len(item.loss_positions) == 4 for item in episodes)
    for item in episodes:
        assert not OFTEN.ids & set(item.tokens[:-1])
        assert item.loss_positions[-1] == len(item.tokens) - 1
        assert item.stop is (Stop.TOKEN if item.tokens[-1] in OFTEN.ids else Stop.LENGTH)


@pytest.mark.parametrize("stop", ["</answer>", "é€", "a"])
def test_a_stop_string_ends_an_answer_at_the_token_that_completes_it(stop):
    tokenizer = tiny.make_tokenizer()
    rules = StopRules(frozenset(), [stop], tokenizer.decode)
    ids = tokenizer.encode(f"xyz {stop}b")
    first, reason = rules.first_stop(ids, 0)
    assert reason is Stop.STRING
    assert stop in tokenizer.decode(ids[:first])
    assert stop not in tokenizer.decode(ids[: first - 1])
    assert {rules.first_stop(ids, start) for start in range(first)} == {(first, Stop.STRING)}
    assert rules.first_stop(ids[: first - 1], 0) == (first - 1, None)


def test_a_stop_string_is_found_where_a_broken_character_after_it_spoils_the_decoding():
    """SentencePiece's byte fallback turns a whole run of byte tokens into replacement characters if it is not UTF-8."""
    fallback = decoders.ByteFallback()
    rules = StopRules(frozenset(), ["\n"], lambda ids: fallback.decode([f"<0x{byte:02X}>" for byte in ids]))
    assert "\n" not in rules.decode([0x41, 0x0A, 0xE2])
    assert rules.first_stop([0x41, 0x0A, 0xE2], 0) == (2, Stop.STRING)


def test_the_next_samples_come_from_the_changed_weights():
    engine = tiny.engine(tiny.make_model())
    sample(engine.sampler, group([5, 6], 2), Distribution(), NEVER, 2)
    engine.policy.model.load_state_dict(tiny.make_model(seed=1).state_dict())
    [item] = sample(engine.sampler, group([5, 6], 1), Distribution(), NEVER, 2)
    assert list(item.logprobs) == pytest.approx(tiny.stock_logprobs(engine.policy.model, [item]).tolist(), abs=1e-4)


def test_logits_that_are_not_finite_stop_the_run():
    engine = tiny.engine(tiny.make_model())
    engine.policy.model.model.norm.weight.data.fill_(math.nan)
    with pytest.raises(TrainingError, match="not finite"):
        sample(engine.sampler, group([5], 2), Distribution(), NEVER, 2)


@pytest.mark.parametrize("family", tiny.NOT_SHARING)
def test_on_the_padded_path_a_prompt_is_read_once(family):
    engine, read = tiny.engine(tiny.make_model(family)), []
    engine.policy.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: read.append(tuple(ids[0].shape))
    )
    requests = [Request((9 - key % 2, 6, 7, 8), 3, key) for key in range(5)]
    episodes = sample(engine.sampler, requests, Distribution(), StopRules(frozenset()), 8)
    assert read == [(2, 4), (5, 1), (5, 1)]
    found = [logprob for episode in episodes for logprob in episode.logprobs]
    assert found == pytest.approx(tiny.stock_logprobs(engine.policy.model, episodes).tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "shape", "batching"),
    [
        ("lfm2", tiny.HYBRID["lfm2"], Batching.SHARED_PREFILL | Batching.LEFT_PADDING),
        (
            "minimax",
            {**tiny.GATED, "head_dim": 8, "num_local_experts": 2},
            Batching.ROWS | Batching.LEFT_PADDING,
        ),  # its cache is copied in part
        ("rwkv", {"hidden_size": 32, "num_hidden_layers": 2}, Batching.SINGLE),
    ],
)
def test_the_stock_sampler_batches_only_as_far_as_the_model_stays_right(monkeypatch, family, shape, batching):
    monkeypatch.setitem(tiny.NOT_SHARING, family, tiny.NOT_SHARING.get(family, shape))
    model = tiny.make_model(family)
    assert safe_batching(tiny.engine(model).policy) is batching
    engine = tiny.engine(model, batching=batching)
    requests = [Request((9 - key % 2, 6, 7, 8), 5, key) for key in range(4)]
    episodes = sample(engine.sampler, requests, Distribution(), StopRules(frozenset()), 8)
    found = [logprob for episode in episodes for logprob in episode.logprobs]
    assert found == pytest.approx(tiny.stock_logprobs(engine.policy.model, episodes).tolist(), abs=1e-4)
