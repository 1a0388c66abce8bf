"""The types that all backends share: the names of fast paths, attention plans, and the capture of decode steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from grouptune.tree.prefix_tree import Run


class FastPath(StrEnum):
    """Names an optimisation of a backend, which is turned off if it fails at start-up. Warnings show the value."""

    ATTENTION = "The tree attention kernel"
    TOWER_ATTENTION = "The vision tower's attention kernel"
    LINEAR = "The linear layers' kernel"
    NORM = "The norm kernel"
    ACTIVATION = "The activation kernel"
    ROTATION = "The rotary embedding kernel"
    RECURRENCE = "The recurrent layers' decode kernel"
    INSTALLED_KERNELS = "The installed library for recurrent layers"  # such as flash-linear-attention
    HEAD = "The head's kernel"
    DRAWS = "The sampler's softmax kernel"
    MERGING = "The merged copy of the projections"
    CAPTURE = "The captured decode step"


@dataclass(frozen=True)
class AttentionOptions:
    """Holds one attention layer's options: its scale, sliding window, soft cap, sinks and dropout."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]
    dropout: float = 0.0


class AttentionPlan(Protocol):
    """Computes attention for the new nodes of a prefix tree. It is made once for a pass, and serves all layers."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Let queries of [tokens, heads, size] attend to their ancestors among keys of [nodes, key heads, size]."""


class DecodePlan(AttentionPlan, Protocol):
    """Computes attention for one new token of each sequence, from tensors at fixed addresses, for a captured step."""

    def update(self, runs: Sequence[Run]) -> None:
        """Overwrite the plan in place, so that the next decode step computes the first new node of each run."""

    def advance(self) -> None:
        """Move the plan on to each run's next node, on the device. This is only called if `Capture.bursts` is true."""


class Capture(Protocol):
    """Records a decode step once, so that it can be replayed without the model's Python code."""

    needs: Sequence[FastPath]  # the fast paths that must be on for it to work
    bursts: bool  # several tokens are decoded and drawn before the host reads any
    outlives_caches: bool  # a recorded step stays valid when a cache is resized or freed, or a weight's storage moves
    break_even: int  # recording a step costs as much time as this many replays save

    def padded_rows(self, rows: int) -> int | None:
        """Return the batch size to which a decode step is padded for capture, or None if it has too many rows."""

    def plan_decoding(self, rows: int, longest_path: int) -> DecodePlan:
        """Return an attention plan for a captured step. `longest_path` limits its paths, unless `outlives_caches`."""

    def record(self, step: Callable[[], None]) -> Callable[[], None] | None:
        """Record `step`, and return a function that replays it on the same memory, or None if it cannot be replayed."""


class Draws(NamedTuple):
    """Holds one drawn token for each answer. Log-probs and entropies are after the temperature, before any filter."""

    tokens: Tensor
    logprobs: Tensor
    entropies: Tensor
    windows: Tensor | None = None  # for each answer's next draw, if this one had windows


@dataclass(frozen=True)
class Projection:
    """Describes an output head: logits = softcap(scale x (features weight^T + bias)), for `vocabulary` ids."""

    weight: Tensor
    bias: Tensor | None
    vocabulary: int
    scale: float = 1.0
    softcap: float | None = None

    def finish(self, projected: Tensor) -> Tensor:
        """Turn the output of the head's linear layer into fp32 logits, by scaling and capping it."""
        logits = projected.float() if self.scale == 1 else projected.float() * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap
