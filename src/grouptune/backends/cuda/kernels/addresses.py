"""Lets a kernel read a tensor that may have moved since its CUDA graph was captured. See `movable.py`."""

import triton
import triton.language as tl


@triton.jit
def resolve(pointer: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return a pointer to a tensor of `dtype`, given either that pointer or a pointer to an int64 that holds it."""
    if pointer.dtype.element_ty == tl.int64:
        resolved = tl.multiple_of(tl.load(pointer).to(tl.pointer_type(dtype)), 16)  # aligned, so loads are vectors
    else:
        resolved = pointer
    return resolved
