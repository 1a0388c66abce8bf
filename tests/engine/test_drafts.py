"""Drafted tokens save passes on the CPU, and change neither an answer nor its gradient."""

from functools import cache
from unittest import mock

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_sampling import NEVER, Conversations, assert_same_episodes, limited

from grouptune.engine.sampling import drafts
from grouptune.engine.sampling.completions import Completion, Request, StopRules
from grouptune.engine.sampling.drafts import Drafter
from grouptune.engine.sampling.draws import Distribution
from grouptune.engine.sampling.even_draws import even_windows
from grouptune.engine.sampling.protocol import sample
from grouptune.engine.sampling.runner import ModelRunner

pytestmark = pytest.mark.skipif(tiny.DEVICE.type != "cpu", reason="only the CPU drafts")

REPEATING = Distribution(temperature=0.05, repetition_penalty=0.02)  # it draws the tokens that it has seen
WITH_STRING = StopRules(frozenset({9}), ["565"], lambda ids: "".join(map(str, ids)))
GROUP = [Request((5, 6, 7, 5, 6, 8), 40, key) for key in range(4)]


@cache
def engine():
    return tiny.engine(tiny.make_model())


def counted(generate, drafting):
    """Return what `generate` does, with the sizes of the passes that it took."""
    passes, compute = [], ModelRunner.compute
    with (
        mock.patch.object(drafts, "LEAST_CHANCE", drafts.LEAST_CHANCE if drafting else 2),
        mock.patch.object(ModelRunner, "compute", lambda *given: passes.append(len(given[2])) or compute(*given)),
    ):
        return generate(), passes


def test_answers_that_repeat_themselves_take_fewer_passes():
    def generate():
        return sample(engine().sampler, GROUP, REPEATING, NEVER, 8)

    (found, passes), (expected, plain_passes) = counted(generate, True), counted(generate, False)
    assert found == expected
    assert len(plain_passes) == 40
    assert len(passes) <= 30


prompts = st.lists(st.sampled_from([5, 6, 7]), min_size=1, max_size=7).map(tuple)
extras = {"window": st.sampled_from(even_windows(0, 4)), "top_logprobs": st.sampled_from([0, 2])}
requests = st.lists(
    st.builds(Request, prompts, st.integers(1, 24), st.integers(0, 3), **extras), min_size=1, max_size=8
)
distributions = st.sampled_from([REPEATING, Distribution(0.0), Distribution(repetition_penalty=0.02, top_k=3)])


@settings(derandomize=True, deadline=None, max_examples=30)
@given(requests, distributions, st.sampled_from([NEVER, WITH_STRING]), st.sampled_from([2, 8]), st.booleans())
def test_drafts_change_no_answer_and_leave_no_node_behind(requests, how, rules, batch_size, is_tight):
    expected, _ = counted(lambda: sample(engine().sampler, requests, how, rules, 1), False)
    with limited(most_nodes=200 if is_tight else 10_000):
        assert_same_episodes(sample(engine().sampler, requests, how, rules, batch_size), expected)
    assert len(engine().sampler._runner._tree) <= sum(len(episode.tokens) for episode in expected)


def test_drafts_change_no_conversation():
    def generate():
        return Conversations(4, 3, 12).play(engine(), how=REPEATING)

    (found, passes), (expected, plain_passes) = counted(generate, True), counted(generate, False)
    assert_same_episodes(found, expected)
    assert len(passes) < len(plain_passes)


def test_the_update_reuses_drafted_activations_and_wrong_guesses_give_their_rows_back():
    model, how = tiny.make_model(), Distribution(repetition_penalty=0.02, top_k=3)
    own = tiny.engine(model)
    with own.one_step(1):
        episodes, passes = counted(lambda: sample(own.sampler, GROUP, how, NEVER, 8), True)
        scores, rows_taken = own.scorer.score(episodes), own.scorer._model.activations._used
        scores.logprobs.sum().backward()
    assert scores.are_samplers
    assert scores.computed <= rows_taken < sum(passes)
    found = tiny.take_gradients(model)
    tiny.stock_logprobs(model, episodes).sum().backward()
    torch.testing.assert_close(found, tiny.take_gradients(model), atol=1e-4, rtol=1e-3)


def answering(prompt, answer, max_tokens=50):
    completion = Completion(Request(prompt, max_tokens, 0))
    completion.answer += answer
    return completion


def draft_of(completion, *peers):
    return Drafter().propose([completion, *peers], [completion], 1, lambda _: 8)[0]


def test_a_draft_continues_the_longest_match_in_the_prompt():
    assert draft_of(answering((1, 2, 3, 4, 5, 9, 3, 7), [1, 2, 3]))[:2] == [4, 5]


def test_a_draft_may_come_from_another_answer_but_only_to_the_same_prompt():
    assert draft_of(answering((1,), [7, 8]), answering((1,), [6, 7, 8, 9])) == [9]
    assert draft_of(answering((1,), [7, 8]), answering((2,), [6, 7, 8, 9])) == []


def test_a_draft_stops_at_an_image_and_before_the_last_token():
    assert draft_of(answering((1, 2, 3, 4, -77, -77, 5), [1, 2, 3])) == [4]
    assert draft_of(answering((1, 2, 3, 4, 5, 6), [1, 2, 3], max_tokens=5)) == [4]


@pytest.mark.parametrize(("rows", "drafted"), [(9, True), (16, False)])
def test_a_few_guesses_fill_the_padding_but_never_make_a_pass_larger(rows, drafted):
    completion = answering(tuple(range(20)), list(range(12)))
    [draft] = Drafter().propose([completion], [completion], rows, lambda size: size + -size % 8)
    assert bool(draft) == drafted
