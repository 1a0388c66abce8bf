"""Keys and values in pages, for a decode step whose shapes and addresses never change."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from grouptune.model.flex import BLOCK, flex

UNUSED = 2**30  # the depth of a slot that holds no token


def pages_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


class Pages:
    """Each row of the batch lists the pages of its prompt, which its group shares, and then those of its answer.

    It is also the plan of the decode step, in which every row has one token. Idle rows use page 0.
    """

    def __init__(self, rows: int, count: int, device: torch.device) -> None:
        self._free, self._users = list(range(count - 1, 0, -1)), Counter[int]()
        self._lists: dict[int, list[int]] = {}
        self._layers: list[Tensor] = []  # keys and values in turn: [1, heads, slots, size]
        self._reached = 0  # how many of them this pass has written
        self._table = torch.zeros((rows, count), dtype=torch.int32, device=device)
        self._is_listed = torch.zeros((rows, count), dtype=torch.bool, device=device)
        self._depths = torch.full((count * BLOCK,), UNUSED, device=device)
        self._depths[0], self._is_listed[:, 0] = 0, True
        self._prompt_pages, self._depth, self._slot = torch.zeros((3, rows), dtype=torch.int64, device=device)
        self._pages_read = torch.ones((rows, 1, 1), dtype=torch.int32, device=device)
        self._masks: dict[int | None, BlockMask] = {}
        self.positions = torch.empty(0)

    def hold(self, depth: int, tokens: int) -> tuple[list[int], Tensor]:
        """New pages for tokens from this depth on, and their slots."""
        pages = [self._free.pop() for _ in range(pages_for(tokens))]
        device = self._depths.device
        slots = (torch.tensor(pages, device=device)[:, None] * BLOCK + torch.arange(BLOCK, device=device)).flatten()
        self._depths[slots] = UNUSED
        self._depths[slots[:tokens]] = torch.arange(depth, depth + tokens, device=device)
        return pages, slots[:tokens]

    def write(self, slots: Tensor, layers: Sequence[Tensor]) -> None:
        """A prompt's keys and values: [tokens, heads, size] each."""
        if not self._layers:  # zeros, because what is masked must still be finite
            self._layers = [new.new_zeros((1, new.shape[1], len(self._depths), new.shape[2])) for new in layers]
        for own, new in zip(self._layers, layers, strict=True):
            own[0].index_copy_(1, slots, new.transpose(0, 1))

    def assign(self, row: int, prompt: Sequence[int] = (), answer: Sequence[int] = ()) -> None:
        """With no pages, the row becomes idle."""
        old, self._lists[row] = self._lists.get(row, []), [*prompt, *answer]
        self._users.update(self._lists[row])
        self._users.subtract(old)
        self._free += [page for page in old if not self._users[page]]
        listed = torch.tensor(self._lists[row] or [0], device=self._table.device)
        self._table[row], self._is_listed[row], self._prompt_pages[row] = 0, False, len(prompt)
        self._table[row, : len(listed)], self._is_listed[row, listed] = listed.int(), True

    def begin_pass(self, depths: Tensor, written: Tensor, positions: Tensor) -> None:
        """Each row's token has this depth, and follows `written` others of its answer. Nothing here waits."""
        place = self._prompt_pages + written // BLOCK
        self._slot.copy_(self._table.gather(1, place[:, None])[:, 0].long() * BLOCK + written % BLOCK)
        self._pages_read[:, 0, 0] = place + 1
        self._depth.copy_(depths)
        self._reached, self.positions = 0, positions

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, **scores: Any) -> Tensor:
        keys, values = self._layers[self._reached : self._reached + 2]
        self._reached += 2
        keys.index_copy_(2, self._slot, key)
        values.index_copy_(2, self._slot, value)
        if window not in self._masks:
            self._masks[window] = self._mask(window or UNUSED)
        by_row = query.transpose(0, 2).contiguous()  # [rows, heads, 1, size]
        return flex(by_row, keys, values, self._masks[window], dynamic=False, **scores).permute(2, 0, 1, 3)

    def _mask(self, window: int) -> BlockMask:
        is_listed, depth, depths = self._is_listed, self._depth, self._depths

        def sees(row: Tensor, head: Tensor, query: Tensor, slot: Tensor) -> Tensor:
            distance = depth[row] - depths[slot]
            return is_listed[row, slot // BLOCK] & (distance >= 0) & (distance < window)

        return BlockMask.from_kv_blocks(
            self._pages_read,
            self._table[:, None, None],
            BLOCK_SIZE=BLOCK,
            mask_mod=sees,
            seq_lengths=(1, len(depths)),
            compute_q_blocks=False,
        )
