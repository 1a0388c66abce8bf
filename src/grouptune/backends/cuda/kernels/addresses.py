"""Lets a kernel read a tensor that was reallocated after its CUDA graph was captured. See `movable.py`."""

import triton
import triton.language as tl


@triton.jit
def resolve(pointer: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return a pointer to a tensor of `dtype`. If given an int64 cell that holds the tensor's address, read that."""
    if pointer.dtype.element_ty == tl.int64:
        resolved = tl.multiple_of(tl.load(pointer).to(tl.pointer_type(dtype)), 16)  # aligned, so loads are vectors
    else:
        resolved = pointer
    return resolved
