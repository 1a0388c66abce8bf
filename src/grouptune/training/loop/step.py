"""Takes one optimizer step, for a run and for `check` alike, and holds what it carries to the next."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

from transformers import set_seed

from grouptune.core import interrupts
from grouptune.core.episodes import NO_ROW, Episode, Image, Stop
from grouptune.core.state import Metrics, TrainerState
from grouptune.core.tasks import SOLE_TASK, TaskRow, task_key
from grouptune.data.chat.codec import Codec
from grouptune.engine.engine import TokenEngine
from grouptune.engine.parallel.workers import Workers
from grouptune.engine.sampling.draws import random_key
from grouptune.engine.stopwatch import Stopwatch
from grouptune.methods.protocol import Batch, Method
from grouptune.models.patches.neftune import embedding_noise
from grouptune.recipe.settings import Recipe
from grouptune.rollouts.lookahead import Place, Trades
from grouptune.runs.checkpoints import read_progress, write_progress
from grouptune.runs.tied_rows import TieLedger
from grouptune.training.loop.pictures import gather_pictures, images_among, read_pictures


@dataclass
class Progress:
    """Holds the loop's unfinished work, which a checkpoint saves so that a resumed run goes on exactly."""

    batches: list[Batch] = field(default_factory=list)  # collected, and still to be used for updates
    unlogged: list[Metrics] = field(default_factory=list)
    loss_sum: float = 0.0
    owes_evaluation: bool = False  # an evaluation was interrupted, so a resumed run repeats it
    latest: Metrics = field(default_factory=dict)  # each metric's last value, for a loss that adapts to one
    ties: dict[str, TieLedger] = field(default_factory=lambda: defaultdict(TieLedger))  # by task
    trades: Trades = field(default_factory=dict)  # slow groups that were put off, and those that took their places

    def write(self, folder: Path, workers: Workers) -> None:
        """Write the loop's state into a checkpoint. All workers must call this, as each has its own pictures."""
        batches = [{"episodes": list(map(_saved_episode, batch.episodes)), **batch.saved()} for batch in self.batches]
        converted = {"batches": batches, "trades": list(self.trades.items()), "ties": TieLedger().saved()}
        converted |= {task_key(task, "ties"): ledger.saved() for task, ledger in self.ties.items()}
        converted["pictures"] = gather_pictures(self.batches, workers)
        workers.on_rank_zero(lambda: write_progress(folder, vars(self) | converted))

    @classmethod
    def read(
        cls, folder: Path, method: Method[Any], images_of: Callable[[str, int], tuple[Image, ...]], codec: Codec
    ) -> Self:
        """Read the loop's state from a checkpoint. `images_of` loads a row's images, which were not saved."""
        images = cache(lambda task, row: () if row is None else images_of(task, row))

        def episode(saved: dict[str, Any], task: str) -> Episode:
            tokens, chosen, logprobs = (tuple(saved[key]) for key in ("tokens", "chosen", "logprobs"))
            pictures = images_among(tokens, images(task, saved["images"]), kept)
            starts = tuple(saved.get("branch_starts", ()))
            return Episode(tokens, chosen, Stop(saved["stop"]), logprobs, (), pictures, branch_starts=starts)

        def batch(saved: dict[str, Any]) -> Batch:
            tasks = saved.get("tasks") or [SOLE_TASK] * len(saved["episodes"])
            return replace(method.restore(list(map(episode, saved["episodes"], tasks)), saved), tasks=tasks)

        saved = read_progress(folder)
        kept = read_pictures(saved.get("pictures", ()), codec)
        batches, ties = list(map(batch, saved["batches"])), defaultdict[str, TieLedger](TieLedger)
        for task in method.setup.tasks:
            if ledger := saved.get(task_key(task, "ties")):
                ties[task] = TieLedger.restore(ledger)
        trades = {Place(*place): Place(*origin) for place, origin in saved.get("trades", ())}
        plain = {name: saved[name] for name in ("unlogged", "loss_sum", "owes_evaluation", "latest")}
        return cls(batches, ties=ties, trades=trades, **plain)


def _saved_episode(episode: Episode) -> dict[str, Any]:
    """Return an episode as JSON values, without its weights' versions, which only a batch's first update reads."""
    fields = {name: value for name, value in vars(episode).items() if name != "weights_versions"}
    fields["chosen"] = fields.pop("loss_positions")
    return fields | {"images": next((image.row for image in episode.images if image.row != NO_ROW), None)}


def take_step(
    recipe: Recipe,
    method: Method[Any],
    engine: TokenEngine,
    state: TrainerState,
    progress: Progress,
    draws: Iterator[Sequence[TaskRow]],
    before_update: Callable[[Batch], None],
    learning_rate: float | None = None,
) -> tuple[Batch, Metrics]:
    """Update the weights on the next batch, and return that batch with the step's metrics and times.

    The batch is one that `progress` has left over, or else is collected from the rows in `draws`. Until
    `before_update` has returned, nothing but the gradients has changed, so the previous step can still be saved.
    """
    step, watch, objective = state.global_step + 1, Stopwatch(engine.backend), recipe.objective
    # For dropout and for users' rewards. Seeding each step leaves no random state to save.
    set_seed((random_key(recipe.seed, step) + engine.workers.rank) % 2**32)
    with engine.one_step():
        batch, *later = progress.batches or method.collect(engine, draws, state, watch)
        batch = batch.prepared(engine, progress.latest)
        noise = objective.neftune_noise_alpha
        with embedding_noise(engine.policy.model, noise, max(len(episode.tokens) for episode in batch.episodes)):
            metrics = engine.forward_backward(batch, watch)
    engine.workers.run_on_all(interrupts.check)
    with watch.stage("optimizer"):
        update = engine.step(lambda: before_update(batch), learning_rate)
    progress.batches, progress.latest = later, progress.latest | metrics
    if objective.reference_sync_every and step % objective.reference_sync_every == 0:
        engine.move_reference(objective.reference_sync_share)
    return batch, batch.metrics | metrics | update | watch.metrics
