"""What the loop asks of a training method. It knows nothing else about the task."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from grouptune.episodes import Episode
from grouptune.model.hardware import synchronize
from grouptune.model.policy import Policy
from grouptune.model.tape import Tape
from grouptune.objectives.losses import Objective
from grouptune.runlog.samples import SavedGroup
from grouptune.runlog.state import Metrics, TrainerState
from grouptune.training.budget import Budget

IMAGE_ROWS_AT_ONCE = 16  # in evaluation: a row of a `datasets` image column holds its decoded picture


@dataclass(frozen=True)
class Batch:
    """One step's episodes, and what each of their chosen tokens counts for."""

    episodes: Sequence[Episode]
    weights: Tensor  # [episodes]
    advantages: Tensor | None  # [episodes]; None for supervised episodes
    metrics: Metrics = field(default_factory=dict)
    samples: Sequence[SavedGroup] = ()
    fresh: bool = True  # whether the weights are still those that sampled it
    tape: Tape | None = None  # what the sampler computed for these episodes
    sampled_by: Sequence[int] = ()  # the worker of each


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    rows: int
    samples: Sequence[SavedGroup] = ()


class Stopwatch:
    """Adds up the seconds spent in each stage of a step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.metrics: Metrics = defaultdict(float)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        synchronize(self._device)
        self.metrics[f"time/{name}"] += time.perf_counter() - start


class Method(Protocol):
    rows: Sequence[int]  # the training rows that can be used
    longest_episode: int  # in tokens
    vocabulary: int | None  # how many ids the policy may choose from, if not all of its head's
    temperature: float
    objective: Objective
    updates: int  # optimizer steps for each call of `collect`

    def collect(
        self, policy: Policy, draws: Iterator[Sequence[int]], state: TrainerState, watch: Stopwatch, tape: Tape | None
    ) -> list[Batch]:
        """The batches of the next `updates` steps. `draws` gives their rows first, and spare ones after."""

    def evaluate(self, policy: Policy, state: TrainerState, budget: Budget, most: int | None = None) -> Evaluation:
        """On the held-out rows, or on the first `most` of them."""
