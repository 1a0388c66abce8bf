"""Gives the right positions on a prefix tree to models that count their tokens instead, as BART's decoder does."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from grouptune.models.patches.install import Patch, Stage, wrapping

KEYWORD = "position_ids"


def position_tables(model: nn.Module) -> list[nn.Module]:
    """Return the model's embedding tables whose `forward` takes `position_ids`."""
    tables = (layer for layer in model.modules() if isinstance(layer, nn.Embedding))
    return [table for table in tables if KEYWORD in inspect.signature(table.forward).parameters]


def at_positions(table: nn.Module, positions: Tensor) -> Patch:
    """Return a patch that makes a position table look up `positions`, instead of those that the model counted."""

    def look_up(own: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if (counted := kwargs.get(KEYWORD)) is not None:
            kwargs[KEYWORD] = positions.view_as(counted)
        return own(*args, **kwargs)

    return wrapping(Stage.MIXERS, table, "forward", look_up)
