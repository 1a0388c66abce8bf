"""The GPU's backend. On the CPU it runs the same planning and bookkeeping, without a compiler or a graph."""

import pytest
import tiny
import torch
from torch.testing import assert_close

from grouptune.backends.cuda.attention import FlexPlan, PagedPlan
from grouptune.backends.cuda.backend import CudaBackend
from grouptune.backends.protocol import FastPath
from grouptune.distributed.workers import ALONE
from grouptune.sampling.completions import Request, StopRules
from grouptune.sampling.draws import Distribution
from grouptune.sampling.protocol import sample
from grouptune.training.assembly import tree_path
from grouptune.training.verification import verified_backend
from grouptune.tree.packing import pack_tree

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
ON_CUDA = tiny.DEVICE.type == "cuda"
FAMILIES = ["llama", "mistral", "gemma2"]  # plain, with a window, and with a cap on the scores
BACKEND = CudaBackend(tiny.DEVICE, torch.float32)


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    """Uncompiled, FlexAttention reads all of the cache. This size also makes it grow."""
    monkeypatch.setattr("grouptune.sampling.kv_cache.FIRST_CAPACITY", 1)
    if not ON_CUDA:
        monkeypatch.setattr(CudaBackend, "total_memory", lambda _: 2**34)


def make_engine(family="llama", backend=BACKEND):
    return tiny.engine(tiny.make_model(family, head_dim=16), backend)  # the kernel's least size


def count_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or method(*arguments))
    return calls


@pytest.mark.parametrize(("family", "seed"), [(family, seed) for seed, family in enumerate(FAMILIES * 2)])
def test_fused_attention_gives_the_stock_models_numbers(monkeypatch, family, seed):
    engine, episodes = make_engine(family), tiny.random_episodes(seed, longest=90)
    model, masks = engine.policy.model, count_calls(monkeypatch, FlexPlan, "_mask")
    with torch.set_grad_enabled(ON_CUDA):  # FlexAttention has no backward pass elsewhere
        found, expected = tiny.logprobs(engine, episodes), tiny.stock_logprobs(model, episodes)
    assert masks
    assert_close(found, expected, atol=1e-4, rtol=0)
    if ON_CUDA:
        gradients = [logprobs.mean().backward() or tiny.take_gradients(model) for logprobs in (found, expected)]
        assert_close(*gradients, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(8))
def test_the_blocks_that_are_left_out_hold_nothing_that_is_seen(seed):
    """Only the compiled kernel skips blocks, so the test above would not notice on the CPU."""
    tree = pack_tree(tiny.random_episodes(seed, longest=200), lambda *_: None)
    mask = FlexPlan(list(tree.runs.values()), tiny.DEVICE)._mask(None)
    nodes = torch.arange(len(tree.tokens), device=tiny.DEVICE)
    queries, keys = mask.mask_mod(0, 0, nodes[:, None], nodes).nonzero().T // 128
    needed = torch.zeros_like(mask.to_dense()[0, 0])
    needed[queries, keys] = 1
    assert torch.equal(mask.to_dense()[0, 0], needed)


@pytest.mark.parametrize("family", FAMILIES)
def test_paged_decoding_draws_what_the_reference_does(monkeypatch, family):
    def update_and_check(plan, runs):
        update(plan, runs)
        for row, run in enumerate(runs):  # the compiled kernel reads only the pages in a row's block table
            table = plan._table[row, : plan._page_counts[row].item()]
            assert table.tolist() == list(dict.fromkeys(run.path // 128))
        steps.append(plan)

    long, update, steps = tuple(range(5, 145)), PagedPlan.update, []
    monkeypatch.setattr(PagedPlan, "update", update_and_check)
    prompts = [(long, 133), (long, 20), (long[:128], 1), ((7,), 40), ((7,), 17), ((*long[:9], 4), 30), (long, 3)]
    requests = [Request(prompt, most, key) for key, (prompt, most) in enumerate(prompts)]
    options = Distribution(0.8, top_k=250), StopRules(frozenset([11])), 3  # rows and pages are used again
    found, expected = (
        sample(make_engine(family, backend).sampler, requests, *options) for backend in (BACKEND, BACKEND.keeping(()))
    )
    assert len(steps) > 10 * len(set(steps)) > 0
    assert [(item.tokens, item.stop) for item in found] == [(item.tokens, item.stop) for item in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.logprobs + ours.entropies == pytest.approx(theirs.logprobs + theirs.entropies, abs=1e-4)


def test_each_path_is_checked_at_start_up_and_gives_way_with_a_notice(monkeypatch, caplog):
    @torch.set_grad_enabled(ON_CUDA)
    def chosen():
        return verified_backend(BACKEND, lambda each: tree_path(policy.on(each), None), ALONE, samples=True).fast_paths

    def fail(*_):
        raise RuntimeError("no compiler")

    policy, mask = make_engine().policy, FlexPlan._mask
    assert (chosen(), caplog.text) == ([FastPath.ATTENTION, FastPath.CAPTURE], "")
    monkeypatch.setattr(FlexPlan, "_mask", lambda plan, _: mask(plan, 50))
    monkeypatch.setattr(PagedPlan, "update", fail)
    assert chosen() == []
    assert "The tree attention kernel is not used, because the log-probs are off by" in caplog.text
    assert "The captured decode step is not used, because it failed: no compiler" in caplog.text
