"""Holds the kernels that advance a recurrent layer by one token, reading each state from a slot and writing to one."""

import triton
import triton.language as tl

from grouptune.backends.cuda.kernels.addresses import resolve


@triton.jit
def convolve_step(
    inputs: tl.tensor,  # [rows, CHANNELS], with any stride between rows
    stride: tl.tensor,
    weight: tl.tensor,  # [CHANNELS, TAPS]
    bias: tl.tensor,  # or None
    states: tl.tensor,  # [slots, TAPS - 1, CHANNELS]
    slots: tl.tensor,  # [2, rows]
    output: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Convolve some channels of one row's new token with its earlier inputs, and shift its state."""
    row, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    inside, kept = channels < CHANNELS, resolve(states, inputs.dtype.element_ty) + channels
    source = kept + tl.load(slots + row) * ((TAPS - 1) * CHANNELS)
    target = kept + tl.load(slots + tl.num_programs(0) + row) * ((TAPS - 1) * CHANNELS)
    total = tl.zeros([WIDTH], tl.float32)
    if bias is not None:
        total += tl.load(bias + channels, inside, 0.0).to(tl.float32)
    for tap in tl.static_range(TAPS):
        if tap < TAPS - 1:
            x = tl.load(source + tap * CHANNELS, inside, 0.0)
        else:
            x = tl.load(inputs + row * stride + channels, inside, 0.0)
        total += x.to(tl.float32) * tl.load(weight + channels * TAPS + tap, inside, 0.0).to(tl.float32)
        if tap > 0:
            tl.debug_barrier()  # the target may be the source, and another thread may have been the one to read it
            tl.store(target + (tap - 1) * CHANNELS, x, inside)
    tl.store(output + row * CHANNELS + channels, total, inside)


@triton.jit
def recur_step(
    query: tl.tensor,  # [rows, KEY_HEADS, KEY_SIZE], each of these three with any stride between rows
    query_stride: tl.tensor,
    key: tl.tensor,
    key_stride: tl.tensor,
    value: tl.tensor,  # [rows, HEADS, SIZE]
    value_stride: tl.tensor,
    log_decay: tl.tensor,  # [rows, HEADS]
    rate: tl.tensor,
    states: tl.tensor,  # [slots, HEADS, KEY_SIZE, SIZE]
    slots: tl.tensor,  # [2, rows]
    output: tl.tensor,
    epsilon: tl.tensor,  # of the delta rule's norms. None for a state space
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Advance WIDTH columns of one head's state by one token, and write their part of the output."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    lines, columns = tl.arange(0, KEY_WIDTH), tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    is_line, is_column, shared = lines < KEY_SIZE, columns < SIZE, head // (HEADS // KEY_HEADS) * KEY_SIZE + lines
    q = tl.load(query + row * query_stride + shared, is_line, 0.0).to(tl.float32)
    k = tl.load(key + row * key_stride + shared, is_line, 0.0).to(tl.float32)
    written = tl.load(value + row * value_stride + head * SIZE + columns, is_column, 0.0).to(tl.float32)
    own = resolve(states, tl.float32) + (head * KEY_SIZE + lines[:, None]) * SIZE + columns[None, :]
    inside = is_line[:, None] & is_column[None, :]
    state = tl.load(own + tl.load(slots + row) * (HEADS * KEY_SIZE * SIZE), inside, 0.0)
    state *= tl.exp(tl.load(log_decay + row * HEADS + head))
    if epsilon is not None:
        q *= tl.rsqrt((tl.sum(q * q) + epsilon) * KEY_SIZE)
        k *= tl.rsqrt(tl.sum(k * k) + epsilon)
        written -= tl.sum(state * k[:, None], 0)
    state += k[:, None] * (written * tl.load(rate + row * HEADS + head))[None, :]
    tl.debug_barrier()  # the target may be the source
    tl.store(own + tl.load(slots + tl.num_programs(0) + row) * (HEADS * KEY_SIZE * SIZE), state, inside)
    tl.store(output + (row * HEADS + head) * SIZE + columns, tl.sum(state * q[:, None], 0), is_column)
