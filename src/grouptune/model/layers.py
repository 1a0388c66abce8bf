"""Run a model's layers another way for a while, without changing the model."""

import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer, PreTrainedModel

from grouptune.model.attention import using_attention
from grouptune.model.hardware import choose_dtype

PACKED_FOR_ROWS = 16


def linear_layers(model: nn.Module) -> list[nn.Linear]:
    """Plain ones only: a subclass, or a layer that a library has patched, computes something else."""
    return [layer for layer in model.modules() if type(layer) is nn.Linear and "forward" not in vars(layer)]


@contextmanager
def replaced_forwards(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    patches = {layer: vars(layer)["forward"] for layer in forwards if "forward" in vars(layer)}  # other libraries'
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer in forwards:
            del vars(layer)["forward"]
        for layer, forward in patches.items():
            vars(layer)["forward"] = forward


def forwards_for_now(forwards: Mapping[Any, Callable[..., Any]]) -> AbstractContextManager[None]:
    """A layer keeps a forward that it has been given already, such as the tape's."""
    return replaced_forwards({layer: forward for layer, forward in forwards.items() if "forward" not in vars(layer)})


def recomputing(
    model: PreTrainedModel, context: Callable[[], AbstractContextManager[None]]
) -> AbstractContextManager[None]:
    """Activation checkpointing: keep each block's input only, and run the block again for its backward pass.

    transformers' own switch needs training mode, in which GRPO's scorer would apply dropout.
    """
    config = model.config.get_text_config()
    implementation = config._attn_implementation

    def again(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with using_attention(config, implementation), context():  # the backward pass comes after the caller's ended
            return forward(*args, **kwargs)

    blocks = [block for block in model.modules() if isinstance(block, GradientCheckpointingLayer)]
    return replaced_forwards(
        {block: partial(checkpoint, again, block.forward, use_reentrant=False) for block in blocks}
    )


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
