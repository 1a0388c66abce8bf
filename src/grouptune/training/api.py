"""`train` and `evaluate`: the public functions, which the command line also calls."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import datasets
import torch
import transformers

from grouptune.errors import InputError, TrainingError
from grouptune.model.hardware import choose_token_budget
from grouptune.recipe.loading import RecipeSource, load_recipe
from grouptune.runlog.state import TrainerState
from grouptune.training.checkpoints import final_model, latest_checkpoint
from grouptune.training.folder import RunFolder, model_source
from grouptune.training.job import Job
from grouptune.training.loop import Loop

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    model_dir: Path  # loads with from_pretrained
    log_history: list[dict[str, float]]  # as in trainer_state.json


def train(recipe: RecipeSource, *overrides: str) -> Result:
    """Run a recipe, given as a TOML file or a dict, to its end. A run that was stopped goes on."""
    settings = load_recipe(recipe, overrides)
    folder = RunFolder(settings)
    folder.check_settings()
    with _without_library_bars(), _explaining_memory():
        job = Job.prepare(settings, model_source(settings.model.name))
        order = job.row_order()
        steps = settings.run.steps or math.ceil(round((settings.run.epochs or 1) * order.steps_per_epoch, 9))
        sources = {"data.train": job.train, "data.eval": job.held_out}
        digests = {key: examples.table.digest() for key, examples in sources.items() if examples}
        folder.check_data(digests)

        final = final_model(folder.final)
        if final and final.step == steps:
            log.info(f"{folder.path} has finished already. The model is in {folder.final}")
        else:
            with folder.locked():
                resume = latest_checkpoint(folder.path)
                if (done := max((saved.step for saved in (final, resume) if saved), default=0)) > steps:
                    raise InputError(f"{folder.path} has taken {done} steps already, more than the {steps} asked for")
                if resume is None and (final or folder.has_finished()):
                    raise InputError(
                        f"{folder.path} has finished, and has no checkpoint to go on from; set another output_dir"
                    )
                loop = Loop(job, order, steps, folder, resume)
                folder.record(digests)
                loop.run()
    return Result(folder.final, TrainerState.read(folder.final).log_history)


def evaluate(recipe: RecipeSource, *overrides: str) -> dict[str, float]:
    """Score the recipe's held-out rows, and return the metrics under their names in the log.

    The model is the newest of the recipe's run, or `model.name` if that is overridden or there is no run.
    """
    settings = load_recipe(recipe, overrides)
    if settings.data.eval is None:
        raise InputError("there are no held-out rows to evaluate on; set data.eval")
    folder, name = RunFolder(settings), None
    if not any(override.partition("=")[0].strip() == "model.name" for override in overrides):
        saved = [model for model in (final_model(folder.final), latest_checkpoint(folder.path)) if model]
        name = str(max(saved, key=lambda model: model.step).path) if saved else None
    name = name or model_source(settings.model.name)

    with _without_library_bars(), _explaining_memory():
        job = Job.prepare(settings, name, for_training=False)
        log.info(f"Evaluating {name}")
        policy = job.load_policy(name)[0]
        budget = settings.run.token_budget or choose_token_budget(policy.model, job.method.longest_episode)
        state = TrainerState(max_steps=1, num_train_epochs=0, train_batch_size=0, save_steps=0, eval_steps=0)
        return job.method.evaluate(policy, state, budget).metrics


@contextmanager
def _without_library_bars() -> Iterator[None]:
    """Their bars for reading rows and writing weights would break up ours."""
    libraries = [module for module in (datasets.logging, transformers.logging) if module.is_progress_bar_enabled()]
    for library in libraries:
        library.disable_progress_bar()
    try:
        yield
    finally:
        for library in libraries:
            library.enable_progress_bar()


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise TrainingError(
            "The device ran out of memory. Run the same command with a lower run.token_budget or sampling.batch_size."
        ) from error
