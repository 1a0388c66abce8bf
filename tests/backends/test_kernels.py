"""Every CPU kernel beside the reference backend in fp32 on the same values, on each instruction set and dtype.

Nothing here skips: a library that this processor could run and that is missing is a failure.
"""

import numpy as np
import pytest
import tiny
import torch
from kernel_builds import EMULATED, emulated_library
from torch.testing import assert_close

from grouptune.backends.backend import reference_backend
from grouptune.backends.cpu import head
from grouptune.backends.cpu.backend import cpu_backend
from grouptune.backends.cpu.library import open_library, usable_instruction_sets
from grouptune.backends.protocol import AttentionOptions, Projection
from grouptune.backends.reference.int8 import Int8Weight
from grouptune.backends.reference.linear import Lora
from grouptune.tree.packing import pack_tree
from grouptune.tree.prefix_tree import Run

CPU = torch.device("cpu")
REFERENCE = reference_backend(CPU, torch.float32)
NATIVE = {instructions.name: instructions for instructions in usable_instruction_sets()}


def is_slow(name):
    """A build with VNNI differs from its plain twin in one instruction."""
    return name in EMULATED or (name.endswith("VNNI") and name != next(iter(NATIVE)))


BUILDS = [
    pytest.param((name, dtype), id=f"{name}-{str(dtype)[6:]}", marks=[pytest.mark.slow] * is_slow(name))
    for name in (*NATIVE, *EMULATED)
    for dtype in (torch.float32, torch.bfloat16)
]


@pytest.fixture(scope="module", params=BUILDS)
def library(request, tmp_path_factory):
    name, dtype = request.param
    if name in NATIVE:
        return open_library(NATIVE[name], dtype)
    return emulated_library(name, dtype, tmp_path_factory.getbasetemp())


class Bench:
    """A backend on one library, with a list of the kernels that it has called."""

    def __init__(self, library, monkeypatch):
        self.backend, self.dtype, self.called, call = (
            cpu_backend(library.dtype, library),
            library.dtype,
            [],
            library.call,
        )
        monkeypatch.setattr(
            library, "call", lambda name, *arguments: (self.called.append(name), call(name, *arguments))
        )

    def numbers(self, *shape, scale=1.0):
        return (scale * torch.randn(shape)).to(self.dtype).requires_grad_()

    def assert_near(self, found, expected, share=None):
        """The errors of a sum follow the size of its terms. bf16 keeps 8 bits."""
        share = share or (1e-5 if self.dtype == torch.float32 else 0.012)
        assert_close(found.float(), expected.float(), rtol=share, atol=share * expected.abs().max().item())

    def compare(self, function, inputs, kernels, share=None):
        """`function(backend, *inputs)` and its gradients, which must have used exactly these kernels."""
        exact = [tensor.detach().float().requires_grad_() for tensor in inputs]
        found, expected = function(self.backend, *inputs), function(REFERENCE, *exact)
        self.assert_near(found, expected, share)
        upstream = torch.randn(found.shape).to(self.dtype)
        found.backward(upstream.to(found.dtype))
        expected.backward(upstream.float())
        for ours, theirs in zip(inputs, exact, strict=True):
            self.assert_near(ours.grad, theirs.grad, share)
        assert set(self.called) == set(kernels)


@pytest.fixture
def bench(library, monkeypatch):
    """With three threads: `make test` allows one, which would hide a fault in how a kernel divides its work."""
    allowed = torch.get_num_threads()
    torch.set_num_threads(3)
    torch.manual_seed(0)
    yield Bench(library, monkeypatch)
    torch.set_num_threads(allowed)


LINEAR = ("linear", "linear_input_gradient", "linear_weight_gradient")


@pytest.mark.parametrize("extra", [None, "bias", "bias and LoRA"])
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"),
    [
        *((tokens, 130, 205) for tokens in (1, 4, 8, 9, 16, 17, 33, 48, 65, 96, 97)),  # each tile of a decode step
        (1, 1, 1),
        (5, 3, 7),
        (24, 67, 96),
        (128, 64, 64),
        (301, 777, 13),  # several blocks along the inputs, and along the tokens for the weight's gradient
        (101, 9, 1801),  # and along the outputs
    ],
)
def test_a_linear_layer(bench, tokens, inputs, outputs, extra):
    shapes = [(1, tokens, inputs), (outputs, inputs), (outputs,), (6, inputs), (outputs, 6)]
    tensors = [bench.numbers(*shape) for shape in shapes[: {None: 2, "bias": 3}.get(extra)]]

    def layer(backend, x, weight, bias=None, *lora):
        return backend.kernels.linear(x, weight, bias, Lora(*lora, 0.5) if lora else None)

    bench.compare(layer, tensors, LINEAR)


@pytest.mark.parametrize("has_dropout", [False, True])
@pytest.mark.parametrize(("tokens", "rank"), [(8, 1), (8, 16), (130, 16), (30, 301)])
def test_lora_is_what_its_formula_says(bench, tokens, rank, has_dropout):
    def layer(backend, x, down, up):
        dropped = x * kept if has_dropout else None
        if backend is REFERENCE:
            return x @ weight.float().T + 0.3 * (dropped if has_dropout else x) @ down.T @ up.T
        return backend.kernels.linear(x, weight, None, Lora(down, up, 0.3, dropped))

    weight, kept = bench.numbers(90, 70).detach(), torch.rand(tokens, 70) < 0.5
    bench.compare(layer, [bench.numbers(*shape) for shape in ((tokens, 70), (rank, 70), (90, rank))], LINEAR)


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"),
    [*((tokens, 130, 205) for tokens in (1, 8, 17, 33, 64, 150)), (1, 1, 1), (5, 3, 70), (70, 320, 64)],
)
def test_a_linear_layer_in_8_bits(bench, tokens, inputs, outputs):
    def layer(backend, x, bias, down, up):
        own = Int8Weight.of(weight, bench.dtype) if backend is bench.backend else weight
        return backend.kernels.linear(x, own, bias, Lora(down, up, 0.1))

    weight = torch.randn(outputs, inputs)
    tensors = [bench.numbers(*shape) for shape in ((1, tokens, inputs), (outputs,), (5, inputs), (outputs, 5))]
    bench.compare(layer, tensors, [*LINEAR, "int8_linear", "int8_linear_input_gradient"], share=0.015)


def test_8_bits_keep_each_tokens_precision_beside_outliers_and_whatever_the_batch(bench):
    """One channel is huge where the weights are small, and the tokens' sizes span 24 orders of magnitude."""
    weight, sizes = torch.randn(192, 256), torch.logspace(-12, 12, 70)[:, None]
    inputs, upstream = torch.randn(70, 256) * sizes, (torch.randn(70, 192) * sizes).to(bench.dtype)
    inputs[:, 7] *= 1000
    weight[:, 7] /= 1000
    weight[:, 9] = weight[5] = 0
    inputs, held = inputs.to(bench.dtype).requires_grad_(), Int8Weight.of(weight, bench.dtype)
    outputs = bench.backend.kernels.linear(inputs, held, None)
    outputs.backward(upstream)
    for found, left, right in ((outputs, inputs, weight.T), (inputs.grad, upstream, weight)):
        expected = left.double() @ right.double()
        assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.016
    torch.set_num_threads(1)
    assert torch.equal(bench.backend.kernels.linear(inputs[40:43], held, None), outputs[40:43])


def test_a_layers_output_may_be_changed_in_place_and_its_input_need_not_be_contiguous(bench):
    tensors = bench.numbers(1, 64, 5), bench.numbers(64, 64)
    bench.compare(lambda backend, x, weight: backend.kernels.linear(x.mT, weight, None).mul_(2), tensors, LINEAR)


@pytest.mark.parametrize("tokens", [1, 7, 128, 129, 531])
def test_weight_gradients_add_up_in_fp32(bench, tokens):
    weight, inputs, upstream = bench.numbers(75, 33), bench.numbers(2, tokens, 33), bench.numbers(2, tokens, 75)
    weight.grad_dtype = torch.float32
    for part in range(2):
        bench.backend.kernels.linear(inputs[part], weight, None).backward(upstream[part])
    bench.assert_near(weight.grad, upstream.flatten(0, 1).float().T @ inputs.flatten(0, 1).float(), share=1e-5)


def test_a_result_does_not_depend_on_the_number_of_threads(bench):
    runs = list(pack_tree(tiny.random_episodes(1, longest=60), lambda *_: None).runs.values())
    inputs = bench.numbers(sum(run.new_count for run in runs), 450)
    weight, scale, results = bench.numbers(96, 450, scale=0.05), bench.numbers(450), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        projected = bench.backend.kernels.linear(bench.backend.kernels.rms_norm(inputs, scale, 1e-6, 0.0), weight, None)
        query, key, value = projected.view(-1, 6, 16).split([4, 1, 1], dim=1)
        output = bench.backend.kernels.plan_attention(runs, False).attend(query, key, value, AttentionOptions(0.2))
        output.backward(output.detach())
        results.append([output, inputs.grad, weight.grad])
        inputs.grad = weight.grad = None
    assert_close(results[1:], results[:1] * 2, atol=0, rtol=0)


@pytest.mark.parametrize("offset", [0.0, 1.0])
@pytest.mark.parametrize("shape", [(2, 3), (3, 100, 128), (777, 67)])
def test_a_norm(bench, shape, offset):
    tensors = bench.numbers(*shape), bench.numbers(shape[-1])
    bench.compare(
        lambda backend, x, w: backend.kernels.rms_norm(x, w, 0.1, offset), tensors, ["rms_norm", "rms_norm_backward"]
    )


@pytest.mark.parametrize("scale", [1, 200])
@pytest.mark.parametrize("shape", [(1, 5), (300, 64), (211, 67)])
@pytest.mark.parametrize(("name", "inputs"), [("swiglu", 2), ("gelu", 1)])
def test_an_activation(bench, name, inputs, shape, scale):
    tensors = [bench.numbers(*shape, scale=scale) for _ in range(inputs)]
    bench.compare(
        lambda backend, *tensors: getattr(backend.kernels, name)(*tensors), tensors, [name, f"{name}_backward"]
    )


@pytest.mark.parametrize(("batch", "tokens", "size"), [(1, 1, 2), (2, 5, 128), (2, 150, 86)])
def test_a_rotation(bench, batch, tokens, size):
    cos, sin = bench.numbers(2, 1, tokens, size).detach()  # one set of angles serves the whole batch
    tensors = [bench.numbers(batch, 3, tokens, size)]
    bench.compare(lambda backend, x: backend.kernels.rotate(x, cos.to(x.dtype), sin.to(x.dtype)), tensors, ["rotate"])


@pytest.mark.parametrize(
    ("seed", "longest", "window", "heads", "key_heads", "size"),
    [
        (0, 230, None, 6, 2, 64),
        (1, 230, 7, 2, 2, 8),
        (2, 150, 100, 3, 1, 80),
        (3, 40, None, 7, 1, 33),
        (4, 3, 2, 4, 2, 1),
        (5, 40, None, 2, 1, 256),
    ],
)
def test_attention_on_a_tree(bench, seed, longest, window, heads, key_heads, size):
    tree = pack_tree(tiny.random_episodes(seed, longest), lambda *_: None)
    runs, options = list(tree.runs.values()), AttentionOptions(size**-0.5, window)
    tensors = [bench.numbers(len(tree.tokens), count, size) for count in (heads, key_heads, key_heads)]
    bench.compare(
        lambda backend, *tensors: backend.kernels.plan_attention(runs, False).attend(*tensors, options),
        tensors,
        ["attend", "attend_backward"],
    )


@pytest.mark.parametrize(("window", "size"), [(None, 64), (9, 5), (None, 200)])
def test_attention_while_decoding(bench, window, size):
    order, options = np.random.default_rng(0).permutation(300), AttentionOptions(0.3, window)
    runs = [Run(order[300 - length :], length - 1) for length in (1, 2, 15, 16, 17, 33, 300)]
    query, key, value = (bench.numbers(*shape, size).detach() for shape in ((7, 6), (300, 2), (300, 2)))
    plan = bench.backend.capture.plan_decoding(len(runs), 300)
    plan.update(runs)
    expected = REFERENCE.kernels.plan_attention(runs, True).attend(query.float(), key.float(), value.float(), options)
    bench.assert_near(plan.attend(query, key, value, options), expected)
    assert bench.called == ["attend"]


@pytest.mark.parametrize(("patches", "size"), [(301, 64), (9, 71)])
def test_attention_in_a_tower(bench, patches, size):
    tensors = [bench.numbers(2, patches, 3, size) for _ in range(3)]
    bench.compare(
        lambda backend, *tensors: backend.kernels.attend_tiles(*tensors, 0.12), tensors, ["attend", "attend_backward"]
    )


@pytest.mark.parametrize("chunk_bytes", [2**28, 9000])
@pytest.mark.parametrize("is_known", [False, True])
def test_the_head(bench, monkeypatch, chunk_bytes, is_known):
    def logprobs(backend, features, weight, known=None):
        if is_known and backend is not REFERENCE:
            known = logprobs(REFERENCE, features.detach().float(), weight.detach().float())
        return backend.kernels.logprobs(Projection(weight, None, 1103, scale=0.5), features, rows, tokens, 0.7, known)

    monkeypatch.setattr(head, "CHUNK_BYTES", chunk_bytes)
    rows, tokens = torch.tensor([0, 0, 0, 1, 2, 3, 4, 5, 6]), torch.tensor([5, 5, 1102, *range(6)])
    tensors = bench.numbers(7, 35), bench.numbers(1111, 35, scale=0.25)
    bench.compare(logprobs, tensors, [*LINEAR, "log_normalisers", "scaled_probabilities"])


@pytest.mark.parametrize("width", [5, 320, 49157])
def test_the_samplers_softmax(bench, width):
    logits = torch.randn(5, width) * 3
    logits[0, 4], logits[1, 3], logits[2, 3] = -torch.inf, 25, 300
    weights, *statistics = bench.backend.kernels.weigh_tokens(logits, 0.7)
    probabilities, *expected = REFERENCE.kernels.weigh_tokens(logits.double(), 0.7)
    assert_close(weights.double() / weights.double().sum(-1, keepdim=True), probabilities, rtol=2e-5, atol=1e-25)
    assert_close(statistics, expected, rtol=1e-6, atol=2e-6, check_dtype=False)
    assert bench.called == ["weigh_tokens"]


SLOTS = torch.tensor([[0, 2, 3, 3, 4], [5, 2, 6, 7, 4]])  # from zeros, in place, and a fork


@pytest.mark.parametrize(("channels", "width", "has_bias"), [(5, 2, False), (70, 3, True), (3000, 4, True)])
def test_a_convolutions_step(bench, channels, width, has_bias):
    shapes = (5, channels), (channels, width), (channels,), (8, width - 1, channels)
    inputs, weight, bias, states = (bench.numbers(*shape).detach() for shape in shapes)
    bias, exact_states = bias if has_bias else None, states.float().clone()
    found = bench.backend.kernels.convolve_step(inputs, weight, bias, states, SLOTS)
    bench.assert_near(found, REFERENCE.kernels.convolve_step(inputs.float(), weight.float(), bias, exact_states, SLOTS))
    assert torch.equal(states.float(), exact_states)
    assert bench.called == ["convolve_step"]


@pytest.mark.parametrize("is_delta_rule", [False, True])
@pytest.mark.parametrize(("key_size", "size"), [(3, 5), (20, 83), (128, 128)])
def test_a_recurrences_step(bench, key_size, size, is_delta_rule):
    vectors = [bench.numbers(5, *shape).detach() for shape in ((2, key_size), (2, key_size), (6, size))]
    gates, states = (-torch.rand(5, 6), torch.rand(5, 6)), torch.randn(8, 6, key_size, size)
    exact_states = states.clone()
    found = bench.backend.kernels.recur_step(*vectors, *gates, states, SLOTS, is_delta_rule)
    bench.assert_near(found, REFERENCE.kernels.recur_step(*vectors, *gates, exact_states, SLOTS, is_delta_rule))
    bench.assert_near(states, exact_states, 1e-5)
    assert bench.called == ["recur_step"]


def test_rows_are_scattered(bench):
    target, rows, places = (
        torch.zeros((900, 3, 7), dtype=bench.dtype),
        bench.numbers(400, 3, 7).detach(),
        torch.randperm(900)[:400],
    )
    bench.backend.kernels.scatter_rows(target, places, rows)
    assert torch.equal(target, torch.zeros_like(target).index_copy(0, places, rows))
    assert bench.called == ["scatter_rows"]


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_never_hidden(bench, poison):
    """The optimizer skips such a step, and the sampler stops, only if they get to see it."""
    x, backend = bench.numbers(4, 40).detach(), bench.backend
    x[1, 37] = poison
    heads, ones = x.view(4, 1, 40), torch.ones_like(x)
    results = [
        backend.kernels.linear(x, ones, None),
        backend.kernels.linear(x, Int8Weight.of(ones, bench.dtype), None),
        backend.kernels.rms_norm(x, ones[0], 0.1, 0.0),
        backend.kernels.swiglu(x, ones),
        backend.kernels.gelu(x),
        backend.kernels.plan_attention([Run(np.arange(4), 0)], False).attend(
            heads, heads, ones.view_as(heads), AttentionOptions(1.0)
        ),
        backend.kernels.weigh_tokens(x.float(), 1.0)[1],
    ]
    assert [bool(result[1].isfinite().all()) for result in results] == [False] * 7
