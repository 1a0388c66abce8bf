"""Gives a tree's positions to models that ignore `position_ids` and count their tokens, as BART's decoder does."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from grouptune.models.patches.install import Patch, Stage

KEYWORD = "position_ids"


def position_tables(model: nn.Module) -> list[nn.Module]:
    """The embedding tables that are told their positions by keyword."""
    tables = (layer for layer in model.modules() if isinstance(layer, nn.Embedding))
    return [table for table in tables if KEYWORD in inspect.signature(table.forward).parameters]


def at_positions(table: nn.Module, positions: Tensor) -> Patch:
    """Makes the table look up `positions`, which are [1, tokens], in place of those that the model gives it."""

    def look_up(own: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if (counted := kwargs.get(KEYWORD)) is not None:
            kwargs[KEYWORD] = positions.view_as(counted)
        return own(*args, **kwargs)

    return Patch(Stage.MIXERS, table, "forward", partial(partial, look_up))
