"""Holds the kernels between a decode step's matrix products. All compute in fp32, and none has a backward pass."""

import triton
import triton.language as tl

from grouptune.backends.cuda.kernels.addresses import resolve


@triton.jit
def rms_norm(
    inputs: tl.tensor,  # [rows, SIZE], with any stride between rows
    stride: tl.tensor,
    addend: tl.tensor,  # or None
    addend_stride: tl.tensor,
    total: tl.tensor,  # gets inputs + addend, which is what is normalised
    output: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Compute the RMS norm of one row, after adding a residual to it if there is one."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    places, inside = row * SIZE + columns, columns < SIZE
    values = tl.load(inputs + row * stride + columns, inside, 0.0).to(tl.float32)
    if addend is not None:
        added = tl.load(addend + row * addend_stride + columns, inside, 0.0).to(tl.float32)
        rounded = (values + added).to(total.dtype.element_ty)
        tl.store(total + places, rounded, inside)
        values = rounded.to(tl.float32)
    unit = values * tl.rsqrt(tl.sum(values * values) / SIZE + epsilon)
    tl.store(output + places, unit * (tl.load(weight + columns, inside, 0.0).to(tl.float32) + offset), inside)


@triton.jit
def rotate(
    query: tl.tensor,  # [tokens, HEADS, 2 x HALF], with any stride between tokens
    query_stride: tl.tensor,
    query_weight: tl.tensor,  # of a norm that comes first, or None
    query_output: tl.tensor,
    key: tl.tensor,  # or None
    key_stride: tl.tensor,
    key_weight: tl.tensor,
    key_output: tl.tensor,
    cos: tl.tensor,  # [tokens, 2 x HALF]
    sin: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Apply the rotary embedding to ROWS heads of one token's query and key, after their norm if they have one."""
    _rotate(query, query_stride, query_weight, query_output, cos, sin, epsilon, offset, HEADS, HALF, WIDTH, ROWS)
    if key is not None:
        _rotate(key, key_stride, key_weight, key_output, cos, sin, epsilon, offset, KEY_HEADS, HALF, WIDTH, ROWS)


@triton.jit
def _rotate(
    values: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    places, is_column = heads * (2 * HALF) + columns, columns < HALF
    inside = is_column & (heads < HEADS)
    low, high = _halves(values + token * stride + places, inside, HALF)
    if weight is not None:
        inverse = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / (2 * HALF) + epsilon)
        low_weight, high_weight = _halves(weight + columns, is_column, HALF)
        low, high = low * inverse * (low_weight + offset), high * inverse * (high_weight + offset)
    low_cos, high_cos = _halves(cos + token * (2 * HALF) + columns, is_column, HALF)
    low_sin, high_sin = _halves(sin + token * (2 * HALF) + columns, is_column, HALF)
    target = output + token * (HEADS * 2 * HALF) + places
    tl.store(target, low * low_cos - high * low_sin, inside)
    tl.store(target + HALF, high * high_cos + low * high_sin, inside)


@triton.jit
def _halves(source: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + HALF, inside, 0.0).to(tl.float32)


@triton.jit
def gate(
    gates: tl.tensor,  # [rows, SIZE], with any stride between rows
    gate_stride: tl.tensor,
    values: tl.tensor,
    value_stride: tl.tensor,
    output: tl.tensor,
    IS_GELU: tl.constexpr,  # in its tanh form. Otherwise SiLU
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Multiply WIDTH values of one row by the SiLU or the GELU of their gates."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    inside = columns < SIZE
    x = tl.load(gates + row * gate_stride + columns, inside, 0.0).to(tl.float32)
    inner = 1.5957691216057308 * (x + 0.044715 * x * x * x) if IS_GELU else x  # (1 + tanh(u)) / 2 = sigmoid(2u)
    factor = tl.load(values + row * value_stride + columns, inside, 0.0).to(tl.float32)
    tl.store(output + row * SIZE + columns, x * tl.sigmoid(tl.maximum(inner, -80.0)) * factor, inside)


@triton.jit(do_not_specialize_on_alignment=["places"])
def scatter_rows(
    places: tl.tensor,  # [rows]
    source: tl.tensor,  # [rows, SIZE], with any stride between rows
    stride: tl.tensor,
    target: tl.tensor,
    other_source: tl.tensor,  # a second tensor of the same shape, or None
    other_stride: tl.tensor,
    other_target: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Copy part of one row of each source to its place in the target."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    dtype = source.dtype.element_ty
    inside, offsets = columns < SIZE, tl.load(places + row) * SIZE + columns
    tl.store(resolve(target, dtype) + offsets, tl.load(source + row * stride + columns, inside), inside)
    if other_source is not None:
        other = tl.load(other_source + row * other_stride + columns, inside)
        tl.store(resolve(other_target, dtype) + offsets, other, inside)
