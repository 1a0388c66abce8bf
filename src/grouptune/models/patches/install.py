"""Installs temporary replacements on an unmodified model, and removes them again. No other code does that."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

from transformers import PreTrainedConfig

_INHERITED = object()


class Stage(IntEnum):
    """Gives the order in which patches are installed. A later stage wraps what the earlier ones have left."""

    KERNELS = auto()  # a backend's linear layers, norms and activations take the place of the model's own
    MERGING = auto()  # for sampling, linear layers that read the same input make one product
    MIXERS = auto()  # attention follows the tree
    ACTIVATION_CACHE = auto()  # a linear layer's output is kept, or is given back without being computed
    CHECKPOINTING = auto()  # a whole block, with all of the above in it, runs again for its backward pass
    ROUTERS = auto()  # the language model also returns the logits of its experts' routers
    GENERATE = auto()  # the whole model's first pass in the stock `generate` reads each prompt once


@dataclass(frozen=True)
class Patch:
    """Describes the temporary replacement of one attribute, such as a layer's `forward` or a module's function."""

    stage: Stage
    owner: object
    name: str
    wrap: Callable[[Any], Any]  # from the attribute's present value to its replacement


def replacing(stage: Stage, owner: object, name: str, value: object) -> Patch:
    return Patch(stage, owner, name, lambda _: value)


def wrapping(stage: Stage, owner: object, name: str, function: Callable[..., Any]) -> Patch:
    """Return a patch that calls `function` in place of a method, with that method as its first argument."""
    return Patch(stage, owner, name, lambda own: partial(function, own))


def attention_implementation(config: PreTrainedConfig, name: str) -> Patch:
    """Return a patch that makes a model's layers call the attention function registered under `name`."""
    return replacing(Stage.MIXERS, config, "_attn_implementation", name)


@contextmanager
def patched(*patches: Iterable[Patch]) -> Iterator[None]:
    """Install patches in the order of their stages, and remove them in reverse order when the block ends."""
    installed: list[tuple[Patch, object]] = []
    try:
        for patch in sorted(chain(*patches), key=attrgetter("stage")):
            owner, name = patch.owner, patch.name
            present = getattr(owner, name, None)
            is_own = name in vars(owner) or isinstance(getattr(type(owner), name, None), property)
            object.__setattr__(owner, name, patch.wrap(present))  # a module's own `__setattr__` is slow
            installed.append((patch, present if is_own else _INHERITED))
        yield
    finally:
        for patch, previous in reversed(installed):
            if previous is _INHERITED:
                object.__delattr__(patch.owner, patch.name)
            else:
                object.__setattr__(patch.owner, patch.name, previous)
