"""Forwards that take the place of a model's own.

transformers copies the same norm, gated layer and rotation into most of its models. Only such a copy is replaced.
A layer is known by its bytecode, so a variant with a clamp or an offset keeps its own.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.models.llama import modeling_llama as llama

from grouptune.model.native.library import fits, kernels
from grouptune.model.native.linear import embedding, fits_weight, linear

NORM_ROWS = 64  # that one thread adds up
ROTATION = "apply_rotary_pos_emb"


def native_forwards(model: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    forwards = {layer: _forward_of(layer) for layer in model.modules() if "forward" not in vars(layer)}
    return {layer: forward for layer, forward in forwards.items() if forward}


def _forward_of(layer: Any) -> Callable[..., Any] | None:
    own = type(layer).forward
    if type(layer) is nn.Linear and fits_weight(layer.weight):
        return partial(linear, layer.weight, layer.bias)
    if type(layer) is nn.Embedding and layer.max_norm is None and not layer.scale_grad_by_freq:
        return partial(embedding, layer)
    if _is_copy(own, llama.LlamaRMSNorm.forward) and fits(layer.weight):
        return partial(_norm, layer, layer.weight)
    if _is_copy(own, llama.LlamaMLP.forward) and type(layer.act_fn) in (nn.SiLU, type(ACT2FN["silu"])):
        return partial(_gated, layer.gate_proj, layer.up_proj, layer.down_proj)
    return _with_native_rotation(layer, inspect.unwrap(own))


def _is_copy(function: Any, original: Any) -> bool:
    def essence(of: Any) -> object:
        code = of.__code__
        return code.co_code, code.co_names, [value for value in code.co_consts if value != of.__doc__]

    return isinstance(function, FunctionType) and essence(function) == essence(original)


def _with_native_rotation(layer: nn.Module, forward: Any) -> Callable[..., Any] | None:
    """The layer's own code, which finds another function under the rotation's name."""
    if not isinstance(forward, FunctionType) or ROTATION not in forward.__code__.co_names:
        return None
    names = forward.__globals__
    if not _is_plain_rotation(own := names.get(ROTATION)):
        return None
    rebound = FunctionType(
        forward.__code__, names | {ROTATION: partial(_rotated, own)}, None, forward.__defaults__, forward.__closure__
    )
    rebound.__kwdefaults__ = forward.__kwdefaults__
    return MethodType(rebound, layer)


@cache
def _is_plain_rotation(function: Any) -> bool:
    """It has no weights and is linear, so one trial tells."""
    query, key, cos, sin = torch.randn((4, 1, 2, 3, 8), generator=torch.Generator().manual_seed(0))
    trial = query, key, cos[:, 0], sin[:, 0]
    try:
        return all(map(torch.equal, function(*trial), llama.apply_rotary_pos_emb(*trial)))
    except Exception:  # it takes other arguments
        return False


def _run(function: Any, *arguments: Any) -> Tensor:
    """autograd's own way to the forward pass costs more than a decode step's kernel."""
    return function.apply(*arguments) if torch.is_grad_enabled() else function.forward(None, *arguments)


def _norm(layer: Any, weight: Tensor, inputs: Tensor) -> Tensor:
    if inputs.dtype != weight.dtype or inputs.shape[-1] != len(weight):
        return type(layer).forward(layer, inputs)
    return _run(_Norm, inputs.contiguous(), weight, layer.variance_epsilon)


def _gated(gate_layer: nn.Module, up_layer: nn.Module, down_layer: nn.Module, inputs: Tensor) -> Tensor:
    gate, up = gate_layer(inputs), up_layer(inputs)
    return down_layer(
        _run(_Gate, gate.contiguous(), up.contiguous()) if fits(gate, up) else torch.nn.functional.silu(gate) * up
    )


def _rotated(own: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *more: Any, **options: Any) -> Any:
    """[batch, heads, tokens, size], by the angles [batch, tokens, size]."""
    is_plain = not more and not options and not cos.requires_grad and fits(query, key, cos)
    if not is_plain or not cos.shape == _without_heads(query) == _without_heads(key):
        return own(query, key, cos, sin, *more, **options)
    cos, sin = cos.contiguous(), sin.contiguous()
    return _run(_Rotation, query, cos, sin), _run(_Rotation, key, cos, sin)


def _without_heads(values: Tensor) -> tuple[int, ...]:
    batch, _, *rest = values.shape
    return batch, *rest


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        result, width = torch.empty_like(inputs), inputs.shape[-1]
        kernels().norm(inputs.data_ptr(), weight.data_ptr(), result.data_ptr(), inputs.numel() // width, width, epsilon)
        if ctx:
            ctx.save_for_backward(inputs, weight)
            ctx.epsilon = epsilon
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        rows, upstream = inputs.numel() // len(weight), upstream.contiguous()
        gradient, sums = (
            torch.empty_like(inputs),
            torch.zeros((-(-rows // NORM_ROWS), len(weight)), dtype=torch.float32),
        )
        pointers = (tensor.data_ptr() for tensor in (upstream, inputs, weight, gradient, sums))
        kernels().norm_backward(*pointers, rows, len(weight), NORM_ROWS, ctx.epsilon)
        return gradient, sums.sum(0), None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        result = torch.empty_like(gate)
        kernels().gate(gate.data_ptr(), up.data_ptr(), result.data_ptr(), gate.numel())
        if ctx:
            ctx.save_for_backward(gate, up)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        gate, up = ctx.saved_tensors
        tensors = upstream.contiguous(), gate, up, torch.empty_like(gate), torch.empty_like(up)
        kernels().gate_backward(*(tensor.data_ptr() for tensor in tensors), gate.numel())
        return tensors[-2:]


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if ctx:
            ctx.angles = cos, sin
        return _rotate(values, cos, sin, backward=False)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _rotate(upstream, ctx.angles[0], ctx.angles[1], backward=True), None, None


def _rotate(values: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    batch, heads, tokens, size = values.shape
    if values.stride()[1:] != (size, heads * size, 1) or batch > 1:  # a projection leaves each token's heads together
        values = values.transpose(1, 2).contiguous().transpose(1, 2)
    result = torch.empty_like(values)
    pointers = values.data_ptr(), cos.data_ptr(), sin.data_ptr(), result.data_ptr()
    kernels().rotate(*pointers, batch * tokens, heads, size, backward)
    return result
