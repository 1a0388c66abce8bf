"""What the loop asks of a training method, and what it offers one. It knows nothing else about the task."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, TypeVar

import torch
from torch import Tensor

from grouptune.backends.protocol import Backend
from grouptune.core.episodes import Episode
from grouptune.core.samples import GroupRewards, SavedGroup
from grouptune.core.state import Metrics, TrainerState
from grouptune.engine.sampling.protocol import Sampler
from grouptune.engine.scoring.scorers import Reader, Scorer, TokenScores

IMAGE_ROWS_AT_ONCE = 16  # in evaluation: a row of a `datasets` image column holds its decoded picture

T = TypeVar("T")
Record = dict[str, Tensor]  # what a step's metrics are made of: mostly one value for each loss token


@dataclass(frozen=True)
class MicroBatch:
    """Some episodes of a batch, as the model has scored them."""

    members: Sequence[int]  # their indices in the batch
    scores: TokenScores
    reference: TokenScores | None  # under the weights that the run began with, if the method uses those
    is_on_policy: bool  # the weights are still those that sampled the batch


@dataclass(frozen=True, kw_only=True)
class Batch(ABC):
    """The episodes of one optimizer step, and their loss. Each method has a subclass."""

    uses_dropout: ClassVar[bool]
    asks_for_reference: ClassVar[bool] = True  # in each `MicroBatch`. False if `collect` has scored the reference
    episodes: Sequence[Episode]
    weights: Tensor  # [episodes]: what each loss token counts for. Fixed for the whole step, so micro-batches add up
    temperature: float = 1.0
    diagnostics: bool = False  # asks for the entropies and hits of `TokenScores`
    metrics: Metrics = field(default_factory=dict)  # of collecting it
    samples: Sequence[SavedGroup] = ()
    rewards_by_row: Sequence[GroupRewards] = ()  # of every group drawn for it, also those that resampling replaced
    sampled_by: Sequence[int] = ()  # the rank of the worker that sampled each episode
    group_ids: Sequence[int] = ()  # a number for each episode. Those with the same one share a micro-batch and a worker

    def unmasked(self) -> list[int]:
        """The indices of the episodes that count in the step."""
        return (self.weights > 0).nonzero().flatten().tolist()

    def trained(self) -> list[int]:
        """Those of them to which `loss` gives a gradient. The others need not be computed."""
        return self.unmasked()

    def prepared(self, engine: "Engine", latest: Metrics) -> "Batch":
        """The batch as its update needs it, on the present weights. `latest` has each metric's last value so far."""
        return self

    def read(self, scorer: Scorer, episodes: Sequence[Episode]) -> TokenScores:
        """The `Reader` that gives `loss` its scores."""
        return scorer.score(episodes, self.temperature, self.diagnostics)

    @abstractmethod
    def loss(self, part: MicroBatch) -> Record:
        """The sum of its "loss" is this part's share of the step's. The rest is for `update_metrics`."""

    @abstractmethod
    def update_metrics(self, record: Record) -> Metrics:
        """From the records of all micro-batches on all workers, joined."""

    def saved(self) -> dict[str, Any]:
        """What a checkpoint holds beside the episodes, as JSON. `Method.restore` reads it."""
        return {"weights": self.weights.tolist()}

    def by_token(self, values: Tensor, part: MicroBatch) -> Tensor:
        """From one value for each episode of the batch to one for each loss token of the part, in fp32."""
        lengths = torch.tensor([len(self.episodes[index].loss_positions) for index in part.members])
        return values[part.members].repeat_interleave(lengths).float().to(part.scores.logprobs.device)


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    rows: int
    samples: Sequence[SavedGroup] = ()


class Stopwatch:
    """Adds up the seconds spent in each stage of a step."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.metrics: Metrics = defaultdict(float)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._backend.synchronize()
        self.metrics[f"time/{name}"] += time.perf_counter() - start


class Ranks(Protocol):
    """The workers of a run, as far as a method needs them. `distributed.workers` explains each member."""

    @property
    def rank(self) -> int: ...

    @property
    def count(self) -> int: ...

    def run_on_all(self, work: Callable[[], T]) -> list[T]: ...

    def assign_ranks(self, costs: Sequence[int]) -> list[int]: ...


class Engine(Protocol):
    """The model, as a method uses it. All workers must make the same calls."""

    @property
    def backend(self) -> Backend: ...

    @property
    def weights_version(self) -> int: ...

    def sampling(self) -> AbstractContextManager[Sampler]:
        """In this block, each worker may sample as much as it likes."""

    def score(self, episodes: Sequence[Episode], describe: bool) -> list[TokenScores]:
        """Of each episode, without gradients and on the CPU. The workers share the work, and all get the result."""

    def read_each(
        self,
        read: Reader,
        episodes: Sequence[Episode],
        rows: Sequence[int] = (),
        *,
        owners: Sequence[int] = (),
        as_reference: bool = False,
    ) -> list[TokenScores]:
        """As `score`, with any reader, by the policy or by its reference.

        `rows` are as in `Batch`. `owners` are the ranks that must read each episode, since only they have its pictures.
        """

    @property
    def frozen_scorer(self) -> Scorer | None:
        """Of the second model that the recipe names, if any: a teacher, or a reference."""


class Evaluator(Protocol):
    def evaluate(self, engine: Engine, state: TrainerState, most: int | None = None) -> Evaluation:
        """On the held-out rows, or on the first `most` of them."""


class Method(Evaluator, Protocol):
    rows: Sequence[int]  # the training rows that can be used
    longest_episode: int  # in tokens
    vocabulary: int | None  # how many ids the policy may choose from, if not all of its head's
    updates: int  # optimizer steps for each call of `collect`
    uses_sampler: bool
    uses_reference: bool

    def collect(
        self, engine: Engine, draws: Iterator[Sequence[int]], state: TrainerState, watch: Stopwatch
    ) -> Sequence[Batch]:
        """The batches of the next `updates` steps. `draws` gives their rows first, and spare ones after."""

    def restore(self, episodes: Sequence[Episode], saved: Mapping[str, Any]) -> Batch:
        """A batch that was collected before a checkpoint, and is used after it."""

    def late_in_training(self) -> "Method | None":
        """A stand-in whose steps cost what this one's will late in a run, if that differs. `check` times it."""
