"""The start-up comparison must not mistake low precision for a fault of the model or of a kernel."""

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from grouptune.backends.precision import exact_fp32
from grouptune.core.errors import InputError
from grouptune.engine.parallel.workers import ALONE
from grouptune.engine.startup.assembly import tree_path
from grouptune.engine.startup.verification import verified_backend


def with_qwens_biases(dtype):
    """Released Qwen2.5 models have key biases of 170 and query biases of 66, in slowly rotating channels."""
    model = tiny.make_model("qwen2", head_dim=64, initializer_range=0.05)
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
