"""The GPU's paths. On the CPU they run the same planning and bookkeeping, without a compiler or a graph."""

from dataclasses import replace

import pytest
import tiny
import torch
from torch.testing import assert_close

from grouptune.models.flex import FlexPlan
from grouptune.models.probe import choose_policy
from grouptune.models.weights import MasterWeights
from grouptune.sampling.completions import Request, StopRules
from grouptune.sampling.draws import Distribution
from grouptune.sampling.pages import Pages
from grouptune.sampling.protocol import sample
from grouptune.training.fast_paths import with_fast_paths
from grouptune.distributed.workers import ALONE

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
ON_CUDA = tiny.DEVICE.type == "cuda"
FAMILIES = ["llama", "mistral", "gemma2"]  # plain, with a window, and with a cap on the scores


def make_policy(family="llama"):
    return choose_policy(tiny.make_model(family, head_dim=16))  # the kernel's least size


@pytest.mark.parametrize(("family", "seed"), [(family, seed) for seed, family in enumerate(FAMILIES * 2)])
def test_fused_attention_gives_the_stock_models_numbers(family, seed):
    policy, episodes = replace(make_policy(family), fused=True), tiny.random_episodes(seed, longest=90)
    with torch.set_grad_enabled(ON_CUDA):
        found, expected = policy.logprobs(policy.lay_out(episodes)), tiny.stock_logprobs(policy.model, episodes)
    assert_close(found, expected, atol=1e-4, rtol=0)
    if ON_CUDA:
        gradients = [logprobs.mean().backward() or tiny.take_gradients(policy.model) for logprobs in (found, expected)]
        assert_close(*gradients, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(8))
def test_the_blocks_that_are_left_out_hold_nothing_that_is_seen(seed):
    """Only the compiled kernel skips blocks, so the test above would not notice on the CPU."""
    layout = replace(make_policy(), fused=True).lay_out(tiny.random_episodes(seed, longest=200))
    mask, nodes = layout.plan._mask(None), torch.arange(layout.input_ids.numel(), device=tiny.DEVICE)
    queries, keys = mask.mask_mod(0, 0, nodes[:, None], nodes).nonzero().T // 128
    needed = torch.zeros_like(mask.to_dense()[0, 0])
    needed[queries, keys] = 1
    assert torch.equal(mask.to_dense()[0, 0], needed)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_paged_decoder_draws_what_the_portable_one_does(family):
    policy, long = make_policy(family), tuple(range(5, 145))
    prompts = [(long, 133), (long, 20), (long[:128], 1), ((7,), 40), ((7,), 17), ((*long[:9], 4), 30), (long, 3)]
    requests = [Request(prompt, most, key) for key, (prompt, most) in enumerate(prompts)]
    options = Distribution(0.8, top_k=250), StopRules(frozenset([11])), 3  # rows and pages are used again
    found, expected = (sample(each, requests, *options) for each in (replace(policy, paged=True), policy))
    assert [(item.tokens, item.stop) for item in found] == [(item.tokens, item.stop) for item in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.logprobs + ours.entropies == pytest.approx(theirs.logprobs + theirs.entropies, abs=1e-4)


def test_each_path_is_checked_at_start_up_and_gives_way_with_a_notice(monkeypatch, caplog):
    def chosen():
        fast = with_fast_paths(policy, MasterWeights(policy.model, torch.float32), ALONE, samples=True)
        return fast.fused, fast.paged

    def fail(*_):
        raise RuntimeError("no compiler")

    policy, mask = make_policy(), FlexPlan._mask
    assert (chosen(), caplog.text) == ((True, True), "")
    monkeypatch.setattr(FlexPlan, "_mask", lambda plan, _: mask(plan, 50))
    monkeypatch.setattr(Pages, "begin_pass", fail)
    assert chosen() == (False, False)
    assert "Fused attention is not used, because it is off by" in caplog.text
    assert "The decode graph is not used, because it failed: no compiler" in caplog.text
