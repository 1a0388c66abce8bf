"""The start-up comparison finds a wrong kernel in low precision, and does not mistake rounding for one."""

import numpy as np
import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from grouptune.backends.cpu.library import Library
from grouptune.backends.precision import exact_fp32
from grouptune.backends.protocol import FastPath
from grouptune.core.errors import InputError
from grouptune.engine.parallel.workers import ALONE
from grouptune.engine.startup.assembly import tree_path
from grouptune.engine.startup.verification import verified_backend
from grouptune.tree.prefix_tree import Run

on_the_cpu = pytest.mark.skipif(tiny.DEVICE.type != "cpu", reason="it plants its fault in the CPU's kernels")


def with_qwens_biases(dtype, seed=0):
    """Released Qwen2.5 models have key biases of 170 and query biases of 66, in slowly rotating channels."""
    model = tiny.make_model("qwen2", seed, head_dim=64, initializer_range=0.05)
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.data.view(-1, 2, 32)[..., -4:] = 170
        layer.self_attn.q_proj.bias.data.view(-1, 2, 32)[..., -4:] = 66
    return model.to(dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_model_whose_eager_attention_overflows_shares_tokens(caplog, dtype):
    model = with_qwens_biases(getattr(torch, dtype))
    if dtype == "float16":
        assert model(torch.arange(9, device=tiny.DEVICE)[None]).logits.isnan().any()
    assert tiny.shares(tiny.engine(model, tiny.backend(False, dtype)))
    assert not caplog.text


def test_logits_that_are_nan_are_called_so():
    model = tiny.make_model().half()
    model.model.layers[0].mlp.down_proj.weight.data *= 1e6
    with pytest.raises(InputError, match=r'logits are NaN or infinite in torch.float16. Set model.dtype to "bfloat16"'):
        tiny.engine(model, tiny.backend(False, "float16"))


def dropped_paths(model, samples=True):
    backend = tiny.backend(dtype="bfloat16")
    policy = tiny.engine(model, backend).policy
    verified = verified_backend(backend, lambda each: tree_path(policy.on(each), None), ALONE, samples)
    return set(backend.fast_paths) - set(verified.fast_paths)


@on_the_cpu
@pytest.mark.parametrize(
    ("kernel", "result", "factor", "path"),
    [
        ("attend_backward", 1, 1.1, FastPath.ATTENTION),  # the queries' gradient
        ("attend_backward", 2, 0.9, FastPath.ATTENTION),  # the keys'
        ("attend_backward", 3, float("nan"), FastPath.ATTENTION),  # the values'
        ("attend", 3, 1.1, FastPath.ATTENTION),
        ("linear_input_gradient", 2, 1.1, FastPath.LINEAR),
        ("linear_weight_gradient", 2, 1.1, FastPath.LINEAR),
        ("rms_norm_backward", 3, 1.1, FastPath.NORM),
        ("rms_norm_backward", 4, 1.1, FastPath.NORM),  # the weight's gradient
        ("swiglu_backward", 4, 0.9, FastPath.ACTIVATION),
        ("scaled_probabilities", 0, 1.5, FastPath.HEAD),
    ],
)
def test_a_kernel_that_is_slightly_wrong_in_bf16_is_dropped(monkeypatch, kernel, result, factor, path):
    def faulty(library, name, *arguments):
        call(library, name, *arguments)
        if name == kernel:
            arguments[result].data.mul_(factor)

    call = Library.call
    monkeypatch.setattr(Library, "call", faulty)
    assert dropped_paths(tiny.make_model("qwen3", initializer_range=0.3), samples=False) == {path}


def test_a_kernel_that_is_wrong_only_in_the_one_block_without_a_window_is_dropped(monkeypatch):
    def faulty(plan, query, key, value, options):
        return attend(plan, query, key, value, options) * (1.1 if options.window is None else 1)

    kind = type(tiny.backend(dtype="bfloat16").kernels.plan_attention([Run(np.arange(2), 0)], False))
    attend, model = kind.attend, tiny.make_model("gemma3_text", num_hidden_layers=6)
    monkeypatch.setattr(kind, "attend", faulty)
    assert dropped_paths(model, samples=False) == {FastPath.ATTENTION}


# Large weights and biases make a model amplify its rounding errors.
SENSITIVE_MODELS = {
    "deep": lambda seed: tiny.make_model("llama", seed, num_hidden_layers=8, initializer_range=0.6),
    "biased": lambda seed: with_qwens_biases(torch.float32, seed),
    "experts": lambda seed: tiny.make_model("qwen2_moe", seed, initializer_range=0.5),
    "hybrid": lambda seed: tiny.make_model("qwen3_5_text", seed, initializer_range=0.5),
}


@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 25), marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("kind", SENSITIVE_MODELS)
def test_no_right_kernel_is_dropped_in_bf16(caplog, kind, seeds):
    assert [seed for seed in seeds if dropped_paths(SENSITIVE_MODELS[kind](seed))] == [], caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("family", [*tiny.SHARING, *tiny.HYBRID])
def test_each_family_keeps_its_kernels_in_bf16_with_a_tied_head(caplog, family):
    assert not dropped_paths(tiny.make_model(family, tie_word_embeddings=True)), caplog.text


class Tf32(TorchDispatchMode):
    """While TF32 is on, a product's inputs keep 10 bits, rounded one way or another by the kernel for its shape."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if (
            function.__name__ in ("mm.default", "linear.default")
            and torch.backends.cuda.matmul.fp32_precision == "tf32"
        ):
            args = [
                ((args[0].contiguous().view(torch.int32) + len(args[0]) % 2 * 8191) & -8192).view(torch.float32),
                *args[1:],
            ]
        return function(*args, **kwargs or {})


@pytest.fixture(params=["allow_tf32", "fp32_precision"])
def tf32(request):
    with exact_fp32():  # which puts all back afterwards
        setattr(
            torch.backends.cuda.matmul, request.param, {"allow_tf32": True, "fp32_precision": "tf32"}[request.param]
        )
        yield lambda: getattr(torch.backends.cuda.matmul, request.param)


def test_tf32_is_off_for_the_comparisons_and_on_again_after(caplog, tf32):
    backend = tiny.backend()
    with Tf32():
        engine = tiny.engine(tiny.make_model(initializer_range=0.5), backend)
    verified = verified_backend(backend, lambda each: tree_path(engine.policy.on(each), None), ALONE, samples=True)
    assert tiny.shares(engine)
    assert (list(verified.fast_paths), caplog.text) == (list(backend.fast_paths), "")
    assert tf32() in (True, "tf32")
