"""Run a model's linear layers another way for a while, without changing the model."""

import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from grouptune.model.hardware import choose_dtype

PACKED_FOR_ROWS = 16


def linear_layers(model: nn.Module) -> list[nn.Linear]:
    """Plain ones only: a subclass, or a layer that a library has patched, computes something else."""
    return [layer for layer in model.modules() if type(layer) is nn.Linear and "forward" not in vars(layer)]


@contextmanager
def replaced_forwards(forwards: Mapping[nn.Linear, Callable[[Tensor], Tensor]]) -> Iterator[None]:
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer in forwards:
            del vars(layer)["forward"]


def packed_weights(model: nn.Module) -> AbstractContextManager[None]:
    """On x86, use weights laid out for oneDNN, which is up to twice as fast on the few rows of a decode step.

    They are a copy without gradients, so they last for one round of sampling.
    """
    usable = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
    dtypes = (torch.float32, choose_dtype("auto", torch.device("cpu")))
    layers = [
        layer for layer in linear_layers(model) if usable and layer.weight.is_cpu and layer.weight.dtype in dtypes
    ]
    return replaced_forwards({layer: partial(_packed_linear, _pack(layer), layer.bias) for layer in layers})


def _pack(layer: nn.Linear) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), PACKED_FOR_ROWS)
    return packed


def _packed_linear(packed: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, packed, bias, "none", [], "")
    return outputs
