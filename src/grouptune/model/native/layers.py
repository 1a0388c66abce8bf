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
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.models.llama import modeling_llama as llama

from grouptune.model.native.elementwise import Gate, Gelu, Norm, Rotation, run
from grouptune.model.native.library import fits
from grouptune.model.native.linear import embedding, fits_weight, is_plain_embedding, linear

ROTATION = "apply_rotary_pos_emb"


def native_forwards(model: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    forwards = {layer: _forward_of(layer) for layer in model.modules() if "forward" not in vars(layer)}
    return {layer: forward for layer, forward in forwards.items() if forward}


def _forward_of(layer: Any) -> Callable[..., Any] | None:
    own = type(layer).forward
    if type(layer) is nn.Linear and fits_weight(layer.weight):
        return partial(linear, layer.weight, layer.bias)
    if is_plain_embedding(layer):
        return partial(embedding, layer)
    if _is_copy(own, llama.LlamaRMSNorm.forward) and fits(layer.weight):
        return partial(_norm, layer, layer.weight)
    if _is_copy(own, llama.LlamaMLP.forward) and type(layer.act_fn) in (nn.SiLU, type(ACT2FN["silu"])):
        return partial(_gated, layer.gate_proj, layer.up_proj, layer.down_proj)
    if type(layer) is type(ACT2FN["gelu_pytorch_tanh"]):
        return lambda inputs: run(Gelu, inputs.contiguous()) if fits(inputs) else own(layer, inputs)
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


def _norm(layer: Any, weight: Tensor, inputs: Tensor) -> Tensor:
    if inputs.dtype != weight.dtype or inputs.shape[-1] != len(weight):
        return type(layer).forward(layer, inputs)
    return run(Norm, inputs.contiguous(), weight, layer.variance_epsilon)


def _gated(gate_layer: nn.Module, up_layer: nn.Module, down_layer: nn.Module, inputs: Tensor) -> Tensor:
    gate, up = gate_layer(inputs), up_layer(inputs)
    return down_layer(run(Gate, gate.contiguous(), up.contiguous()) if fits(gate, up) else F.silu(gate) * up)


def _rotated(own: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *more: Any, **options: Any) -> Any:
    """[batch, heads, tokens, size], by the angles [batch, tokens, size]."""
    is_plain = not more and not options and not cos.requires_grad and fits(query, key, cos)
    if not is_plain or not cos.shape == _without_heads(query) == _without_heads(key):
        return own(query, key, cos, sin, *more, **options)
    cos, sin = cos.contiguous(), sin.contiguous()
    return run(Rotation, query, cos, sin), run(Rotation, key, cos, sin)


def _without_heads(values: Tensor) -> tuple[int, ...]:
    batch, _, *rest = values.shape
    return batch, *rest
