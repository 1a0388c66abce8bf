"""A group's answers are spread evenly, and each of them alone is an exact sample."""

import itertools
from unittest import mock

import pytest
import tiny
import torch
from scipy.stats import chisquare
from tiny_sampling import NEVER, bursting_backend, limited

from grouptune.backends.choice import choose_backend
from grouptune.engine.sampling import scheduler
from grouptune.engine.sampling.completions import Request
from grouptune.engine.sampling.draws import Distribution, draw, draw_noise, random_key
from grouptune.engine.sampling.even_draws import WHOLE, even_windows
from grouptune.engine.sampling.generate import Batching
from grouptune.engine.sampling.protocol import sample
from grouptune.methods.grpo.advantages import group_advantages

BACKEND = choose_backend(torch.device("cpu"), "float32")
IDS, LENGTH = [3, 200, 290], 3  # in two buckets
CHAIN = torch.tensor([[0.8, 0.15, 0.05], [0.1, 0.6, 0.3], [0.3, 0.3, 0.4]], dtype=torch.float64)
ANSWERS = list(itertools.product(range(3), repeat=LENGTH))


def probability(answer, chain=CHAIN):
    return chain[[0, *answer[:-1]], list(answer)].prod()


def chain_groups(count, size, is_even=True):
    """Sample from a Markov chain, and return each answer's index in ANSWERS, as [groups, size]."""
    logits = torch.full((3, 300), -torch.inf)
    logits[:, IDS] = CHAIN.log().float()
    places = list(itertools.product(range(count), range(size)))
    keys = torch.tensor([random_key(*place) for place in places])
    windows = torch.tensor([even_windows(random_key(group), size)[n] for group, n in places]) if is_even else None
    states = indices = torch.zeros_like(keys)
    for position in range(LENGTH):
        noise = draw_noise(keys, torch.full_like(keys, position), 300)
        drawn = draw(BACKEND, logits, states, noise, Distribution(), None, windows)
        assert set(drawn.tokens.tolist()) <= set(IDS)
        states, windows = torch.searchsorted(torch.tensor(IDS), drawn.tokens), drawn.windows
        indices = 3 * indices + states
    return indices.view(count, size)


def test_each_answer_of_a_group_alone_has_the_distribution_of_the_model():
    groups, expected = chain_groups(4000, 4), torch.stack([probability(answer) for answer in ANSWERS])
    for answers in groups.T:
        assert chisquare(answers.bincount(minlength=len(ANSWERS)), expected * len(groups)).pvalue > 0.001


def test_a_whole_answer_comes_as_often_as_its_probability_says_to_within_one():
    counts = (chain_groups(300, 8) == 0).sum(1)  # 8 x 0.8^3 = 4.1
    assert set(counts.tolist()) <= {3, 4, 5}
    assert counts.float().var() < 0.15 * (chain_groups(300, 8, is_even=False) == 0).sum(1).float().var()


def test_even_draws_bring_the_mean_baseline_nearer_to_the_true_gradient():
    """With independent draws it gives (k - 1) / k of the gradient. Leaving one out overshoots with even ones."""
    rewards = torch.tensor([float(answer[0] != 0) for answer in ANSWERS], dtype=torch.float64)
    scores = rewards - 0.2  # of a logit that raises the first token's other two values
    true = 0.2 * 0.8

    def share(is_even, baseline):
        groups = chain_groups(2500, 4, is_even)
        return float((group_advantages(rewards[groups], "none", baseline) * scores[groups]).mean() / true)

    # An even group has one reward with a chance of 0.8, and none otherwise: 0.8 x (3 / 16) / 0.16 = 15 / 16.
    assert share(False, "mean") == pytest.approx(3 / 4, abs=0.03)
    assert share(True, "mean") == pytest.approx(15 / 16, abs=0.03)
    assert share(True, "leave_one_out") == pytest.approx(5 / 4, abs=0.04)


def test_a_whole_window_draws_what_no_window_does():
    logits, answers = torch.randn(1, 700, generator=torch.Generator().manual_seed(0)), torch.arange(500)
    arguments = BACKEND, logits, 0 * answers, draw_noise(answers, answers, 700), Distribution()
    drawn = draw(*arguments, None, torch.tensor([WHOLE] * 500))
    assert torch.equal(drawn.tokens, draw(*arguments).tokens)
    assert drawn.windows.tolist() == [list(WHOLE)] * 500


@pytest.mark.skipif(tiny.DEVICE.type != "cpu", reason="the backend that stands in for CUDA is the CPU's")
def test_even_answers_are_the_same_in_bursts_and_with_pauses_and_from_generate():
    model, how = tiny.make_model(), Distribution(top_k=2)
    requests = [Request((5, 6 + row), 12, n, window=even_windows(row, 8)[n]) for row in range(2) for n in range(8)]

    def tokens(engine, batch_size):
        return [each.tokens for each in sample(engine.sampler, requests, how, NEVER, batch_size)]

    expected = tokens(tiny.engine(model), 16)
    assert len({answer[:4] for answer in expected}) == 8  # every way to begin, which is nearly uniform
    assert tokens(tiny.engine(model, batching=Batching.SHARED_PREFILL), 5) == expected
    bursting = tiny.engine(model, bursting_backend(8))
    assert tokens(bursting, 7) == expected
    with limited(most_nodes=36), mock.patch.multiple(scheduler, HEADROOM=4, SHORTEST_BURST=1, LONGEST_BURST=1):
        assert tokens(bursting, 8) == expected
