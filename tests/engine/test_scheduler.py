"""However the scheduler batches, overlaps, pauses or restarts its answers, they are those of one answer at a time."""

import itertools
from functools import cache
from unittest import mock

import pytest
import tiny
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tiny_sampling import LONG, NEVER, Conversations, assert_same_episodes, bursting_backend, limited

from grouptune.core.episodes import Stop
from grouptune.core.errors import InputError
from grouptune.engine.sampling import scheduler
from grouptune.engine.sampling.bursts import Burst
from grouptune.engine.sampling.completions import Completion, Request, StopRules
from grouptune.engine.sampling.draws import Distribution
from grouptune.engine.sampling.generate import Batching
from grouptune.engine.sampling.protocol import sample
from grouptune.engine.sampling.runner import ModelRunner

pytestmark = pytest.mark.skipif(tiny.DEVICE.type != "cpu", reason="the backend that stands in for CUDA is the CPU's")

SOMETIMES = StopRules(frozenset(range(11, 40)))
WITH_STRING = StopRules(frozenset(range(11, 20)), ["7", "12"], lambda ids: "".join(str(token % 10) for token in ids))
FAMILIES = ["llama", "lfm2"]  # attention alone, and with a recurrent state


@cache
def model_of(family):
    return tiny.make_model(family)


@cache
def engine_of(family, most_burst_rows):
    """With no rows for bursts, it decodes token by token."""
    return tiny.engine(model_of(family), bursting_backend(most_burst_rows))


def spy(monkeypatch, owner, name):
    calls, own = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or own(*arguments))
    return calls


prompts = st.lists(st.sampled_from([5, 6]), min_size=1, max_size=7).map(tuple)
requests = st.lists(st.builds(Request, prompts, st.integers(1, 14), st.integers(0, 3)), min_size=2, max_size=8)
distributions = st.sampled_from([Distribution(top_k=2), Distribution(), Distribution(top_k=3, repetition_penalty=0.3)])
layouts = st.fixed_dictionaries(
    {
        "rules": st.sampled_from([NEVER, SOMETIMES, WITH_STRING]),
        "how": distributions,
        "most_burst_rows": st.sampled_from([8, 3, 0]),
        "batch_size": st.sampled_from([8, 4, 2]),
        "most_nodes": st.sampled_from([1000, 60, 36, 8]),
        "most_states": st.sampled_from([100, 10, 7]),
    }
)


def check_layout(family, generate, rules, how, most_burst_rows, batch_size, **limits):
    engine = engine_of(family, most_burst_rows)
    expected = generate(engine_of(family, 0), rules, how, 1)
    with limited(**limits), mock.patch.multiple(scheduler, HEADROOM=4, SHORTEST_BURST=3, LONGEST_BURST=3):
        found = generate(engine, rules, how, batch_size)
    assert_same_episodes(found, expected)
    with torch.no_grad():
        stock = tiny.stock_logprobs(model_of(family), found).tolist()
    assert [logprob for episode in found for logprob in episode.logprobs] == pytest.approx(stock, abs=1e-4)
    # One answer may exceed the limit. Each of its tokens may then lie on a page that another path began.
    alone = 4 * (1 + max(len(episode.tokens) for episode in found))
    assert engine.sampler._runner._tree.capacity <= max(limits["most_nodes"], alone)


@pytest.mark.parametrize("family", FAMILIES)
@settings(derandomize=True, deadline=None, max_examples=25)
@given(requests, layouts)
def test_any_layout_gives_the_same_answers_within_the_caches_limit(family, requests, layout):
    check_layout(family, lambda engine, rules, how, size: sample(engine.sampler, requests, how, rules, size), **layout)


@pytest.mark.parametrize("family", FAMILIES)
@settings(derandomize=True, deadline=None, max_examples=12)
@given(st.integers(2, 4), st.integers(1, 8), layouts)
def test_any_layout_gives_the_same_conversations(family, count, max_tokens, layout):
    check_layout(family, lambda *options: Conversations(count, 3, max_tokens).play(*options), **layout)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@settings(derandomize=True, deadline=None, max_examples=8)
@given(st.integers(1, 12), layouts)
def test_running_out_of_memory_in_the_middle_of_a_burst_in_any_layout_changes_no_conversation(family, failing, layout):
    def play(engine, rules, how, batch_size):
        def run_out(*arguments):
            if next(calls) in (failing, failing + 12):
                raise torch.OutOfMemoryError
            return draw(*arguments)

        calls, draw = itertools.count(1), Burst.draw
        with mock.patch.object(Burst, "draw", run_out if batch_size > 1 else draw):
            episodes = Conversations(4, 2, 7).play(engine, rules, how, batch_size)
        assume(batch_size == 1 or next(calls) > failing)
        return episodes

    check_layout(family, play, **layout)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_burst_is_queued_before_the_one_before_it_is_read(monkeypatch, family):
    events, decode, read = [], ModelRunner.decode, Burst.read
    monkeypatch.setattr(ModelRunner, "decode", lambda *arguments: events.append("queue") or decode(*arguments))
    monkeypatch.setattr(Burst, "read", lambda burst: events.append("read") or read(burst))
    rules = StopRules(frozenset(), ["never"], str)
    sample(engine_of(family, 8).sampler, [Request(LONG, 16, key) for key in range(3)], Distribution(), rules, 8)
    assert events == ["queue", *["queue", "read"] * 3, "read"]


@pytest.mark.parametrize("family", FAMILIES)
def test_bursts_compute_no_history_of_a_conversation_again(monkeypatch, family):
    passes = spy(monkeypatch, ModelRunner, "compute")
    episodes = Conversations(4, 3, 10).play(engine_of(family, 8), SOMETIMES)
    assert {len(episode.loss_positions) for episode in episodes} >= {1, 10}
    assert sum(len(tokens) for _, _, tokens, _ in passes) <= 9 + 4 * 2 * 4  # the prompt, and each turn's new tokens


def test_a_recurrent_state_that_went_past_a_stop_string_is_not_used_and_later_turns_keep_theirs(monkeypatch):
    expected = Conversations(4, 4, 10).play(engine_of("lfm2", 0), WITH_STRING)
    passes = spy(monkeypatch, ModelRunner, "compute")
    assert_same_episodes(Conversations(4, 4, 10).play(engine_of("lfm2", 8), WITH_STRING), expected)
    assert sum(episode.stop is Stop.STRING for episode in expected[1::4]) >= 2
    assert 1 <= sum(run.new_count > 4 for _, runs, *_ in passes[1:] for run in runs) <= 4  # once for a conversation


@pytest.mark.parametrize("most_burst_rows", [8, 0])
def test_a_full_cache_pauses_answers_and_draws_no_token_twice(monkeypatch, most_burst_rows):
    engine, requests = engine_of("llama", most_burst_rows), [Request((5, 6), 32, key) for key in range(6)]
    expected = sample(engine.sampler, requests, Distribution(), NEVER, 8)
    passes, drawn = spy(monkeypatch, ModelRunner, "compute"), spy(monkeypatch, Completion, "extend")
    with limited(most_nodes=110), mock.patch.multiple(scheduler, HEADROOM=8, LONGEST_BURST=4):
        assert_same_episodes(sample(engine.sampler, requests, Distribution(), NEVER, 8), expected)
    assert any(run.new_count > 8 for _, runs, *_ in passes for run in runs)  # a paused answer was prefilled
    assert engine.sampler._runner._tree.capacity <= 110
    assert sum(len(tokens) for _, tokens, *_ in drawn) <= 6 * 32 + 6 * 3  # a last burst may overshoot


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("name", "call"), [("start", 1), ("compute", 2), ("decode", 2), ("decode", 5), ("logits", 3)])
def test_running_out_of_memory_in_any_stage_changes_no_conversation(monkeypatch, caplog, family, name, call):
    def run_out(*arguments):
        calls.append(None)
        if len(calls) == call:
            raise torch.OutOfMemoryError
        return own(*arguments)

    engine, calls, own = tiny.engine(model_of(family), bursting_backend()), [], getattr(ModelRunner, name)
    expected = Conversations(3, 2, 12).play(engine, SOMETIMES)
    monkeypatch.setattr(ModelRunner, name, run_out)
    assert_same_episodes(Conversations(3, 2, 12).play(engine, SOMETIMES), expected)
    assert caplog.text.count("ran out of memory") == 1


@pytest.mark.parametrize(("prompt", "max_tokens"), [(LONG, 0), (LONG, -3), ((), 4)])
def test_a_request_that_no_burst_could_end_is_refused(prompt, max_tokens):
    with pytest.raises(InputError, match="at least one token, and room for one more"):
        Request(prompt, max_tokens, 0)


def test_a_lack_of_memory_for_one_answer_is_raised(monkeypatch):
    monkeypatch.setattr(ModelRunner, "compute", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        sample(tiny.engine(model_of("llama")).sampler, [Request(LONG, 3, 0)] * 4, Distribution(), NEVER, 4)


def test_the_stock_sampler_goes_on_from_its_tokens_after_running_out_of_memory(monkeypatch):
    def run_out(_, inputs):
        rows.append(len(inputs[0]))
        if len(rows) == 4:
            raise torch.OutOfMemoryError

    engine, rows = tiny.engine(tiny.make_model(), batching=Batching.ROWS), []
    requests = [Request(LONG, 6, key) for key in range(4)]
    expected = sample(engine.sampler, requests, Distribution(), NEVER, 128)
    engine.policy.model.get_input_embeddings().register_forward_pre_hook(run_out)
    assert_same_episodes(sample(engine.sampler, requests, Distribution(), NEVER, 128), expected)
    assert rows == [4] * 4 + [2] * 6  # three tokens each were kept, and two batches draw the other three
