"""One token of the recurrent layers. `Backend` says what these compute."""

import torch
from torch import Tensor

NORM_EPSILON = 1e-6  # of the delta rule's queries and keys, as flash-linear-attention has it


def convolve_step(inputs: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, slots: Tensor) -> Tensor:
    window = torch.cat([states.index_select(0, slots[0]), inputs[:, None]], dim=1)  # [rows, width, channels]
    states[slots[1]] = window[:, 1:]
    return ((window.float() * weight.T).sum(1) + (0 if bias is None else bias)).to(inputs.dtype)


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
    query, key = (each.float().repeat_interleave(value.shape[1] // key.shape[1], dim=1) for each in (query, key))
    state, written = states.index_select(0, slots[0]).mul_(log_decay.exp()[..., None, None]), value.float()
    if is_delta_rule:
        query, key = (each * (each.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt() for each in (query, key))
        query, written = query * query.shape[-1] ** -0.5, written - (key[:, :, None] @ state)[:, :, 0]
    state.addcmul_(key[..., None], (written * rate[..., None])[:, :, None])
    states[slots[1]] = state
    return (query[:, :, None] @ state)[:, :, 0].to(value.dtype)
