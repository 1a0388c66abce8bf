"""Each Triton kernel against `reference`. The interpreter's bf16 products are wrong, so only a GPU tries that dtype."""

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from torch.testing import assert_close

pytest.importorskip("triton")

import tiny_cuda

from grouptune.backends.backend import reference_backend
from grouptune.backends.cuda import launchers
from grouptune.backends.cuda.attention import KernelPlan
from grouptune.backends.cuda.tables import TileLayout, cuts_between_groups, even_cuts, make_tables, most_tiles
from grouptune.backends.protocol import AttentionOptions
from grouptune.engine.sampling.draws import Distribution, draw, draw_noise
from grouptune.tree.listing import list_keys
from grouptune.tree.packing import pack_tree
from grouptune.tree.prefix_tree import ROOT, PrefixTree, Run

BACKEND, REFERENCE = tiny_cuda.backend(), reference_backend(tiny.DEVICE, torch.float32)
# fp32 takes the small tiles, and fp16 those for tensor cores.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 1e-2} | ({torch.bfloat16: 8e-2} if tiny_cuda.ON_GPU else {})
ATTENTION = {  # heads, key heads, size, value size, options
    "ratio of 7": (7, 1, 16, 16, {}),
    "no power of two": (2, 2, 20, 12, {}),
    "window and cap": (4, 2, 8, 8, {"window": 7, "softcap": 1.5}),
    "sinks": (3, 1, 16, 16, {"window": 30, "sinks": True}),
}


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(tiny.DEVICE)


def attention_inputs(case, queries, nodes):
    heads, key_heads, size, value_size, options = ATTENTION[case]
    shapes = (queries, heads, size), (nodes, key_heads, size), (nodes, key_heads, value_size), (heads,)
    return [noise(*shape, seed=seed).bfloat16().float() for seed, shape in enumerate(shapes)], options


def attend(plan, tensors, options):
    sinks = tensors[3] if options.get("sinks") else None
    return plan.attend(*tensors[:3], AttentionOptions(0.3, options.get("window"), options.get("softcap"), sinks))


def runs_in_cache(sequences, new):
    """In the given order, with the last `new` tokens of each yet to be computed."""
    tree = PrefixTree(4)
    return [Run(np.array(tree.extend(ROOT, tokens)[0]), len(tokens) - new) for tokens in sequences], tree.capacity


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("seed", "case"), list(enumerate(ATTENTION)))
def test_attention_on_a_tree_and_its_gradients(seed, case, dtype):
    tree = pack_tree(tiny.random_episodes(seed + 4, longest=14), lambda *_: None)
    runs, nodes = list(tree.runs.values()), len(tree.tokens)
    results = []
    for backend, kind in ((BACKEND, dtype), (REFERENCE, torch.float32)):
        tensors, options = attention_inputs(case, nodes, nodes)
        tensors = [tensor.to(kind).requires_grad_() for tensor in tensors]
        plan = backend.kernels.plan_attention(runs, from_cache=False)
        output = attend(plan, tensors, options)
        gradients = torch.autograd.grad(output, tensors, noise(*output.shape).to(kind), materialize_grads=True)
        results.append([each.float() for each in (output, *gradients)])
        assert isinstance(plan, KernelPlan) == (backend is BACKEND)
    assert_close(*results, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


@torch.no_grad()
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("new", [1, 5])
@pytest.mark.parametrize("case", ATTENTION)
def test_attention_over_the_cache_in_any_order_of_runs(case, new, dtype):
    prompts = [range(70), range(70), [3], range(40), range(70)]
    runs, nodes = runs_in_cache([[*prompt, *[100 + row] * 6] for row, prompt in enumerate(prompts)], new)
    tensors, options = attention_inputs(case, new * len(runs), nodes)
    found = attend(BACKEND.kernels.plan_attention(runs, True), [tensor.to(dtype) for tensor in tensors], options)
    expected = attend(REFERENCE.kernels.plan_attention(runs, True), tensors, options)
    assert_close(found.float(), expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


@pytest.mark.parametrize("ratio", [1, 2, 3, 4, 6, 7, 8])
def test_decoding_reads_a_groups_prompt_once_for_all_rows_and_heads(ratio):
    sizes = [8, 3, 8, 6, 8, 8, 5, 8]  # some answers have ended
    sequences = [[group] * 2000 + [50 + row] * 100 for group, size in enumerate(sizes) for row in range(size)]
    listing, layout = list_keys(runs_in_cache(sequences, 1)[0], is_decoding=True), TileLayout(ratio, 64, 64, None)
    tables = make_tables(listing, layout, cuts_between_groups(listing, layout))
    distinct, unshared = 8 * 2000 + 100 * sum(sizes), 2100 * sum(sizes) * ratio
    assert len(tables.tiles) <= most_tiles(len(sequences), layout)
    assert distinct <= 64 * len(tables.blocks) < 1.03 * distinct < unshared / 5


def test_the_update_reads_only_blocks_on_its_paths_and_within_its_window():
    chains = [tiny.episode([first], [5] * 1024) for first in range(8)]
    listing = list_keys(list(pack_tree(chains, lambda *_: None).runs.values()))
    full, windowed = (TileLayout(1, 64, 64, window) for window in (None, 64))
    assert len(make_tables(listing, full, even_cuts(listing, full)).blocks) == 8 * sum(range(1, 17))
    assert len(make_tables(listing, windowed, even_cuts(listing, windowed)).blocks) == 8 * (1 + 2 * 15)


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_norm_alone_and_after_a_sum(offset):
    inputs, addend, weight = noise(1, 3, 37), noise(1, 3, 37, seed=1), noise(37)
    assert_close(
        launchers.rms_norm(inputs, weight, 0.1, offset), REFERENCE.kernels.rms_norm(inputs, weight, 0.1, offset)
    )
    expected = [inputs + addend, REFERENCE.kernels.rms_norm(inputs + addend, weight, 0.1, offset)]
    assert_close(launchers.add_and_norm(inputs, addend, weight, 0.1, offset), expected)


@pytest.mark.parametrize("is_normed", [False, True])
def test_rotation_of_slices_of_one_projection(is_normed):
    values = [part.unflatten(2, (-1, 12)).transpose(1, 2) for part in noise(1, 3, 13 * 12).split([11 * 12, 24], 2)]
    cos, sin, weights = noise(1, 3, 12, seed=1), noise(1, 3, 12, seed=2), noise(2, 12)
    normed = [REFERENCE.kernels.rms_norm(*pair, 0.1, 1.0) for pair in zip(values, weights, strict=True)]
    expected = [REFERENCE.kernels.rotate(each, cos, sin) for each in (normed if is_normed else values)]
    assert_close(launchers.rotate(values, cos, sin, *([list(weights), 0.1, 1.0] * is_normed)), expected)


def test_gates():
    gates, values = (noise(1, 3, 2200) * torch.tensor([[1], [5], [300]], device=tiny.DEVICE)).chunk(2, -1)
    assert_close(launchers.gate(gates, values, False), F.silu(gates) * values, atol=1e-4, rtol=1e-5)
    assert_close(launchers.gate(gates, values, True), REFERENCE.kernels.gelu(gates) * values, atol=1e-4, rtol=1e-5)


def test_rows_are_written_where_a_cache_has_moved_to():
    caches, places = [BACKEND.runtime.allocate_cache((2, 3, 400), torch.float32) for _ in "kv"], torch.tensor([4, 0])
    assert all(BACKEND.runtime.resize_cache(cache, 5) is cache for cache in caches)
    sources = noise(2, 6, 400).chunk(2, 1)
    launchers.scatter_rows(caches, places.to(tiny.DEVICE), sources)
    for cache, source in zip(caches, sources, strict=True):
        assert torch.equal(cache[places], source)
        assert not cache[1:4].any()


@pytest.mark.parametrize(
    "how", [Distribution(), Distribution(0), Distribution(0.7, top_k=20, top_p=0.9), Distribution(1.3, banned=(7,))]
)
@pytest.mark.parametrize("is_even", [False, True])
def test_draws(how, is_even):
    logits, answers = (3 * noise(3, 2400))[:, :2350], torch.arange(12, device=tiny.DEVICE)
    logits[0, 7], logits[1, 256:1000] = 12, -torch.inf
    windows = torch.stack([answers, answers + 1], dim=1) / 12 if is_even else None
    arguments = logits, answers % 3, draw_noise(answers, answers, 2350), how, None, windows
    drawn, expected = draw(BACKEND, *arguments), draw(REFERENCE, *arguments)
    assert_close(drawn[:3], expected[:3], atol=1e-5, rtol=1e-5)
    assert_close(drawn.windows, expected.windows, atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_gives_a_valid_token_and_nan(bad):
    logits, zero = noise(1, 300), torch.zeros(1, dtype=torch.long, device=tiny.DEVICE)
    logits[0, 280] = bad
    drawn = draw(BACKEND, logits, zero, draw_noise(zero, zero, 300), Distribution())
    assert 0 <= drawn.tokens < 300
    assert drawn.logprobs.isnan()


SLOTS = torch.tensor([[0, 2, 3, 3], [5, 2, 6, 7]], device=tiny.DEVICE)  # from zeros, in place, and a fork


def steps_of_both(step, state_shape):
    results = []
    for backend in (BACKEND, REFERENCE):
        states = backend.runtime.allocate_cache((8, *state_shape), torch.float32).copy_(noise(8, *state_shape, seed=9))
        results.append((step(backend, states), states))
    return results


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_convolutions_step(has_bias):
    inputs = noise(4, 1200)[:, 50:1150], noise(1100, 4, seed=1), noise(1100) if has_bias else None
    assert_close(
        *steps_of_both(lambda backend, states: backend.kernels.convolve_step(*inputs, states, SLOTS), (3, 1100))
    )


@pytest.mark.parametrize("is_delta_rule", [False, True])
def test_a_recurrences_step(is_delta_rule):
    inputs = *noise(4, 4, 10).chunk(2, 1), noise(4, 4, 40, seed=1), -noise(4, 4).abs(), noise(4, 4).sigmoid()
    results = steps_of_both(
        lambda each, states: each.kernels.recur_step(*inputs, states, SLOTS, is_delta_rule), (4, 10, 40)
    )
    assert_close(*results, atol=1e-5, rtol=1e-5)
