"""Describes a GPU's limits, and chooses attention tiles that fit them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

LEAST_TILE = 16  # of `tl.dot`
# Reading a key takes three dependent loads (its block, its node, its values), and Triton gives each a stage.
PREFETCHING_STAGES = 4
ACCUMULATED_VALUES = 64 * 128  # in the registers of four warps
ROCM_SHARED_MEMORY = 64 * 1024  # AMD's GPUs have at least this much, and no larger amount to opt in to


@dataclass(frozen=True)
class Card:
    """Holds the properties of a GPU that decide the kernels' tile sizes."""

    capability: int  # 80 for sm80
    shared_memory: int  # bytes that one program may have
    multiprocessors: int

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        """Read the properties of the given GPU."""
        found: Any = torch.cuda.get_device_properties(device)
        shared_memory = ROCM_SHARED_MEMORY if torch.version.hip else found.shared_memory_per_block_optin
        return cls(10 * found.major + found.minor, shared_memory, found.multi_processor_count)


class Tiles(NamedTuple):
    """Holds the tile sizes and launch options of an attention kernel."""

    rows: int  # of queries, with the heads folded in
    block: int  # of keys
    warps: int
    stages: int  # of the loop's pipeline


def attention_tiles(card: Card, width: int, dtype: torch.dtype) -> Tiles:
    """Return the largest attention tiles that fit the card, for heads whose size is rounded up to `width`."""
    # Triton makes tensor-core code from sm80 on, and exact fp32 has none. Plain multiplications need small tiles.
    if card.capability < 80 or dtype == torch.float32:
        return Tiles(LEAST_TILE, LEAST_TILE, 4 if width <= 128 else 8, 1)
    rows = block = 64
    # The gradient of the queries holds two tiles of rows, and two stages of keys and of values.
    while (2 * rows + 4 * block) * width * dtype.itemsize > 0.9 * card.shared_memory and rows > LEAST_TILE:
        rows, block = (rows, block // 2) if block >= rows else (rows // 2, block)
    return Tiles(rows, block, 4 if rows * width <= ACCUMULATED_VALUES else 8, PREFETCHING_STAGES)


def fits_backward(card: Card, width: int, dtype: torch.dtype) -> bool:
    """Return whether the smallest tiles of attention's backward pass fit in shared memory, for heads of this width."""
    bytes_per_value = 17 if dtype == torch.float32 else 12  # what Triton was seen to need without tensor cores
    return LEAST_TILE * width * bytes_per_value <= card.shared_memory
