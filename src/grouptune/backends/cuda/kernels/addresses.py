"""The kernels' side of `movable.py`."""

import triton
import triton.language as tl


@triton.jit
def resolve(pointer: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A pointer to `dtype`. A pointer to int64 is taken to hold the address of the tensor that is meant."""
    if pointer.dtype.element_ty == tl.int64:
        resolved = tl.multiple_of(tl.load(pointer).to(tl.pointer_type(dtype)), 16)  # aligned, so loads are vectors
    else:
        resolved = pointer
    return resolved
