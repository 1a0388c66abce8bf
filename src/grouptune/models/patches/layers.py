"""Finds the layers of a model that a backend has kernels for.

transformers copies the same norm, gated layer and rotary embedding into most of its models, often with small changes.
So each layer is tried on a few numbers, and one that computes anything else keeps its own code.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from grouptune.backends.backend import Backend, reference_backend
from grouptune.backends.gradients import embedding
from grouptune.backends.protocol import FastPath
from grouptune.models.patches.install import Patch, Stage, wrapping
from grouptune.models.patches.low_rank import lora_patches

ROTATION = "apply_rotary_pos_emb"
GATED_PARTS = ("gate_proj", "up_proj", "down_proj")
ACTIVATION_MODULES = ("transformers.activations", "torch.nn.modules.activation")
ORACLE = reference_backend(torch.device("cpu"), torch.float32)

Forward = Callable[[Tensor], Tensor]


def plain_linear_layers(model: nn.Module) -> list[nn.Linear]:
    """Return a model's nn.Linear layers, without subclasses and without those that a library has patched."""
    return [layer for layer in model.modules() if type(layer) is nn.Linear and "forward" not in vars(layer)]


def source_modules(model: nn.Module, function: str) -> list[ModuleType]:
    """Return the Python modules that define any of the model's layers and also have a function of this name."""
    sources = (sys.modules.get(name) for name in sorted({type(layer).__module__ for layer in model.modules()}))
    return [source for source in sources if source and function in vars(source)]


def kernel_patches(model: nn.Module, backend: Backend) -> list[Patch]:
    """Return patches that make the backend compute each layer that it recognises in an unpatched model."""
    finders = [_embedding, *(finder for path, finder in FINDERS if path in backend.fast_paths)]
    patches = [
        Patch(Stage.KERNELS, layer, "forward", partial(_for_one_tensor, forward))
        for layer in model.modules()
        if "forward" not in vars(layer)
        for finder in finders
        if (forward := finder(layer, backend))
    ]
    patches += lora_patches(model, backend)
    return [*patches, *_rotation_patches(model, backend)] if FastPath.ROTATION in backend.fast_paths else patches


def _for_one_tensor(forward: Forward, own: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a layer's forward so that a call with one positional argument uses the kernel, and any other the layer."""
    return lambda *args, **kwargs: forward(args[0]) if len(args) == 1 and not kwargs else own(*args, **kwargs)


def _embedding(layer: Any, _: Backend) -> Forward | None:
    if type(layer) is not nn.Embedding or layer.max_norm is not None or layer.scale_grad_by_freq or layer.sparse:
        return None
    return lambda ids: embedding(ids, layer.weight, layer.padding_idx)


def _linear(layer: Any, backend: Backend) -> Forward | None:
    return (
        (lambda inputs: backend.kernels.linear(inputs, layer.weight, layer.bias)) if type(layer) is nn.Linear else None
    )


def _rms_norm(layer: Any, backend: Backend) -> Forward | None:
    epsilon = getattr(layer, "variance_epsilon", None) or getattr(layer, "eps", None)
    parameters = dict(layer.named_parameters(recurse=False))
    if not isinstance(epsilon, float) or layer._modules or list(parameters) != ["weight"] or layer.weight.ndim != 1:
        return None
    weight, *rows = _trial_values(3, len(layer.weight))
    inputs = torch.stack([rows[0] + 1, rows[1] * epsilon**0.5])[None]  # these expose mean subtraction and the epsilon
    twin = _twin(layer, _parameters=layer._parameters | {"weight": weight})
    for offset in (0.0, 1.0):
        if _computes(twin, [inputs], ORACLE.kernels.rms_norm(inputs, weight, epsilon, offset)):
            return partial(_normed, layer, backend, epsilon, offset)
    return None


def _normed(layer: Any, backend: Backend, epsilon: float, offset: float, inputs: Tensor) -> Tensor:
    if inputs.dtype != layer.weight.dtype:  # models differ in the dtype that they then return
        return type(layer).forward(layer, inputs)
    return backend.kernels.rms_norm(inputs, layer.weight, epsilon, offset)


def _gated_mlp(layer: Any, backend: Backend) -> Forward | None:
    if layer._modules.keys() != {*GATED_PARTS, "act_fn"} or layer._parameters or list(layer.act_fn.parameters()):
        return None
    inputs = _trial_values(1, 4, 16) * torch.tensor([1, 4, 30, 1000])[:, None]  # large values show a clamp
    gate, up, down = (lambda x: x * 1.5), (lambda x: x.flip(-1)), (lambda x: x.roll(1, -1) + 1)
    twin = _twin(layer, _modules=layer._modules | dict(zip(GATED_PARTS, (gate, up, down), strict=True)))
    if not _computes(twin, [inputs], down(ORACLE.kernels.swiglu(gate(inputs), up(inputs)))):
        return None
    return lambda inputs: layer.down_proj(backend.kernels.swiglu(layer.gate_proj(inputs), layer.up_proj(inputs)))


def _gelu(layer: Any, backend: Backend) -> Forward | None:
    if type(layer).__module__ not in ACTIVATION_MODULES or list(layer.parameters()):
        return None
    inputs = torch.cat([torch.linspace(-4, 4, 33), torch.tensor([-1000, 1000])])
    return backend.kernels.gelu if _computes(_twin(layer), [inputs.clone()], ORACLE.kernels.gelu(inputs)) else None


FINDERS: list[tuple[FastPath, Callable[[Any, Backend], Forward | None]]] = [
    (FastPath.LINEAR, _linear),
    (FastPath.NORM, _rms_norm),
    (FastPath.ACTIVATION, _gated_mlp),
    (FastPath.ACTIVATION, _gelu),
]


def _rotation_patches(model: nn.Module, backend: Backend) -> Iterator[Patch]:
    """Yield patches that make the backend apply the rotary embedding, where the model's is the usual one."""
    query, key, cos, sin = _trial_values(4, 1, 2, 3, 8)
    cos, sin = cos[:, 0], sin[:, 0]
    expected = torch.stack([ORACLE.kernels.rotate(values, cos, sin) for values in (query, key)])
    for source in source_modules(model, ROTATION):
        own = getattr(source, ROTATION)
        if _computes(lambda *args, own=own: torch.stack(own(*args)), [query, key, cos, sin], expected):
            yield wrapping(Stage.KERNELS, source, ROTATION, partial(_rotated, backend))


def _rotated(backend: Backend, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if len(args) == 4 and not kwargs:
        query, key, cos, sin = args  # [batch, heads, tokens, size], and the angles [batch, tokens, size]
        has_whole_angles = cos.ndim == 3 and cos.shape[1:] == query.shape[2:] == key.shape[2:]
        if has_whole_angles and query.dtype == key.dtype == cos.dtype:
            return backend.kernels.rotate(query, cos, sin), backend.kernels.rotate(key, cos, sin)
    return own(*args, **kwargs)


def _trial_values(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


def _twin(layer: nn.Module, **changes: object) -> Callable[..., Any]:
    """Return the forward of a shallow copy of a layer with changed attributes, in training mode to show dropout."""
    twin = copy.copy(layer)
    vars(twin).update(changes, training=True)
    return partial(type(layer).forward, twin)


def _computes(function: Callable[..., Any], inputs: list[Tensor], expected: Tensor) -> bool:
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            found = function(*inputs)
        return found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-5, atol=1e-5)
    except Exception:  # it takes other arguments
        return False
