"""Lets a tensor be freed, resized or replaced while a captured step still reads it.

A CUDA graph holds the addresses that its kernels were given. So these tensors are given as one int64 on the device,
from which a kernel reads their present address.
"""

import torch
from torch import Tensor


def movable(tensor: Tensor) -> Tensor:
    """Give a tensor a cell on the device that holds its address, and return the tensor."""
    vars(tensor)["address"] = torch.full((1,), tensor.data_ptr(), dtype=torch.int64, device=tensor.device)
    return tensor


def is_movable(tensor: Tensor) -> bool:
    return "address" in vars(tensor)


def move(tensor: Tensor, to: Tensor) -> None:
    """Point a movable tensor at the memory and shape of `to`. Kernels that are already queued see the old memory."""
    tensor.data = to
    handle(tensor).fill_(to.data_ptr())


def handle(tensor: Tensor) -> Tensor:
    """Return what to pass to a kernel for a tensor: the cell with its address if it is movable, or else the tensor."""
    return vars(tensor).get("address", tensor)
