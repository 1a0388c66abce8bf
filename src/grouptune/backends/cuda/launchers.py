"""Launches a decode step's Triton kernels other than attention. A trace records each launch as one operation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from grouptune.backends.cuda.kernels import draws, elementwise, recurrence
from grouptune.backends.cuda.movable import handle
from grouptune.backends.cuda.tracing import one_operation, writes_in_place
from grouptune.backends.protocol import Draws
from grouptune.backends.reference.draws import BUCKET
from grouptune.backends.reference.kernels import NORM_EPSILON

COLUMNS = 1024  # how many columns of a long row one program handles
ROTATED_HEADS = 8
STATE_COLUMNS = 32  # how many columns of a recurrent state one program holds in registers
BUCKETS_AT_ONCE = 8


@one_operation
def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    """Compute `Kernels.rms_norm` in one kernel, without a backward pass."""
    return _rms_norm(inputs, None, None, weight, epsilon, offset)


def add_and_norm(inputs: Tensor, addend: Tensor, weight: Tensor, epsilon: float, offset: float) -> list[Tensor]:
    """Return the sum of two tensors and its RMS norm, from one kernel."""
    total = inputs.new_empty(inputs.shape)
    return [total, _rms_norm(inputs, addend, total, weight, epsilon, offset)]


def _rms_norm(
    inputs: Tensor, addend: Tensor | None, total: Tensor | None, weight: Tensor, epsilon: float, offset: float
) -> Tensor:
    output, width = inputs.new_empty(inputs.shape), next_power_of_2(size := len(weight))
    addends = (None, None) if addend is None else strided_rows(addend.reshape(-1, size))
    elementwise.rms_norm[(inputs.numel() // size,)](
        *(*strided_rows(inputs.reshape(-1, size)), *addends, total, output, weight, epsilon, offset, size, width),
        num_warps=_warps(width),
    )
    return output


@one_operation
def rotate(
    values: Sequence[Tensor],
    cos: Tensor,
    sin: Tensor,
    weights: Sequence[Tensor | None] = (None, None),
    epsilon: float = 0.0,
    offset: float = 0.0,
) -> list[Tensor]:
    """Rotate one or two tensors of [1, heads, tokens, size]. With `weights`, each head is normalised first.

    The results lie token by token in memory, as attention and the KV cache want them.
    """
    tokens, size = values[0].shape[2:]
    outputs = [each.new_empty((1, tokens, each.shape[1], size)) for each in values]
    operands: list[Any] = []
    for each, weight, output in zip(values, weights, outputs, strict=False):
        operands += [*strided_rows(each[0].transpose(0, 1).flatten(1)), weight, output]
    heads, half = [each.shape[1] for each in values], size // 2
    elementwise.rotate[tokens, cdiv(max(heads), ROTATED_HEADS)](
        *(operands + [None] * 4)[:8],
        *(cos.contiguous(), sin.contiguous(), epsilon, offset),
        *(heads[0], heads[-1], half, next_power_of_2(half), ROTATED_HEADS),
    )
    return [output.transpose(1, 2) for output in outputs]


def gate(gates: Tensor, values: Tensor, is_gelu: bool) -> Tensor:
    """Multiply `values` by the SiLU or the GELU of `gates`, in one kernel."""
    output, size = gates.new_empty(gates.shape), gates.shape[-1]
    elementwise.gate[gates.numel() // size, cdiv(size, COLUMNS)](
        *strided_rows(gates.reshape(-1, size)), *strided_rows(values.reshape(-1, size)), output, is_gelu, size, COLUMNS
    )
    return output


@writes_in_place
@one_operation
def scatter_rows(targets: Sequence[Tensor], places: Tensor, sources: Sequence[Tensor]) -> None:
    """Write each source's rows into its target at the row numbers `places`, for one or two pairs of tensors."""
    operands: list[Any] = []
    for source, target in zip(sources, targets, strict=True):
        operands += [*strided_rows(source.reshape(len(places), -1)), handle(target)]
    size = sources[0].numel() // len(places)
    width = min(COLUMNS, next_power_of_2(size))
    elementwise.scatter_rows[len(places), cdiv(size, width)](places, *(operands + [None] * 3)[:6], size, width)


@writes_in_place
@one_operation
def convolve_step(inputs: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, slots: Tensor) -> Tensor:
    """Compute a causal convolution for one new token of each row, as `Kernels.convolve_step` does."""
    output, (channels, taps) = inputs.new_empty(inputs.shape), weight.shape
    recurrence.convolve_step[len(inputs), cdiv(channels, COLUMNS)](
        *strided_rows(inputs), weight.contiguous(), bias, handle(states), slots, output, channels, taps, COLUMNS
    )
    return output


@writes_in_place
@one_operation
def recur_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    rate: Tensor,
    states: Tensor,
    slots: Tensor,
    is_delta_rule: bool,
) -> Tensor:
    """Update and read each row's linear-attention state, as `Kernels.recur_step` does."""
    output, (rows, heads, size), (_, key_heads, key_size) = value.new_empty(value.shape), value.shape, key.shape
    recurrence.recur_step[rows, heads, cdiv(size, STATE_COLUMNS)](
        *(part for each in (query, key, value) for part in strided_rows(each.flatten(1))),
        *(log_decay.contiguous(), rate.contiguous(), handle(states), slots, output),
        NORM_EPSILON if is_delta_rule else None,
        *(heads, key_heads, key_size, size, next_power_of_2(key_size), STATE_COLUMNS),
    )
    return output


def draw_tokens(
    logits: Tensor, temperature: float, candidates: Tensor | None, rows: Tensor, noise: Tensor, windows: Tensor | None
) -> Draws:
    """Draw a token for each answer from its row of logits, with two kernels that read the logits once."""
    scored = _summed(logits, float(temperature))
    drawn = scored if candidates is None else _summed(candidates, 1.0)
    results = torch.empty_like(rows), logits.new_empty(len(rows)), logits.new_empty(len(rows))
    vocabulary, buckets = logits.shape[1], cdiv(logits.shape[1], BUCKET)
    windows = None if windows is None else windows.clone(memory_format=torch.contiguous_format)
    sizes = vocabulary, buckets, BUCKET, next_power_of_2(buckets)
    draws.race[(len(rows),)](*scored, *drawn, rows, noise.contiguous(), windows, *results, *sizes)
    return Draws(*results, windows)


def _summed(logits: Tensor, temperature: float) -> tuple[Tensor, int, Tensor, float]:
    """Sum the logits' weights by bucket, and return the logits, their stride, those sums and the temperature."""
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    buckets = cdiv(logits.shape[1], BUCKET)
    operands = logits, logits.stride(0), logits.new_empty(len(logits), 3, buckets), temperature
    draws.sum_buckets[len(logits), cdiv(buckets, BUCKETS_AT_ONCE)](
        *operands, logits.shape[1], buckets, BUCKET, BUCKETS_AT_ONCE
    )
    return operands


def strided_rows(matrix: Tensor) -> tuple[Tensor, int]:
    """Return the matrix with contiguous rows, and the stride between them. A slice of its columns is not copied."""
    dense = matrix if matrix.stride(1) == 1 else matrix.clone(memory_format=torch.contiguous_format)
    return dense, dense.stride(0)


def _warps(width: int) -> int:
    return max(1, min(16, width // 256))
