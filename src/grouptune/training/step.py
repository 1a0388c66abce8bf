"""Takes one optimizer step, for a run and for the dry run of `check` alike."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from transformers import set_seed

from grouptune.core import interrupts
from grouptune.core.state import Metrics, TrainerState
from grouptune.engine.engine import TokenEngine
from grouptune.engine.sampling.draws import random_key
from grouptune.engine.stopwatch import Stopwatch
from grouptune.methods.protocol import Batch, Method
from grouptune.models.patches.neftune import embedding_noise
from grouptune.recipe.settings import Recipe
from grouptune.training.progress import Progress


def take_step(
    recipe: Recipe,
    method: Method[Any],
    engine: TokenEngine,
    state: TrainerState,
    progress: Progress,
    draws: Iterator[Sequence[int]],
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
