"""Launches the kernels for one token of the recurrent layers."""

from torch import Tensor
from triton import cdiv, next_power_of_2

from grouptune.backends.cuda.elementwise import COLUMNS, strided_rows
from grouptune.backends.cuda.kernels import recurrence as kernels
from grouptune.backends.cuda.movable import handle
from grouptune.backends.cuda.tracing import one_operation, writes_in_place
from grouptune.backends.reference.kernels import NORM_EPSILON

STATE_COLUMNS = 32  # that one program holds in registers, of all the state's rows


@writes_in_place
@one_operation
def convolve_step(inputs: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, slots: Tensor) -> Tensor:
    output, (channels, taps) = inputs.new_empty(inputs.shape), weight.shape
    kernels.convolve_step[len(inputs), cdiv(channels, COLUMNS)](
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
    output, (rows, heads, size), (_, key_heads, key_size) = value.new_empty(value.shape), value.shape, key.shape
    kernels.recur_step[rows, heads, cdiv(size, STATE_COLUMNS)](
        *(part for each in (query, key, value) for part in strided_rows(each.flatten(1))),
        *(log_decay.contiguous(), rate.contiguous(), handle(states), slots, output),
        NORM_EPSILON if is_delta_rule else None,
        *(heads, key_heads, key_size, size, next_power_of_2(key_size), STATE_COLUMNS),
    )
    return output
