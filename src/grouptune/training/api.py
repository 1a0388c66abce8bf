"""`train`, `evaluate` and `export`: the public functions, which the command line also calls."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from grouptune.backends.choice import choose_device
from grouptune.distributed.workers import launched_workers, propagating_failures
from grouptune.errors import InputError
from grouptune.models.loading import load_model
from grouptune.recipe.loading import RecipeSource, load_recipe
from grouptune.runlog.files import writing_folder
from grouptune.runlog.state import TrainerState
from grouptune.runs.checkpoints import Checkpoint, final_model, keep_added_files, latest_checkpoint
from grouptune.runs.export import newest_model
from grouptune.runs.folder import RunFolder, locked, model_source
from grouptune.shipping.export import export_model
from grouptune.training.host import RecipeHost
from grouptune.training.job import Job
from grouptune.training.learner import Learner
from grouptune.training.loop import Loop
from grouptune.training.reporter import REPORT_FILE
from grouptune.training.run_context import running
from grouptune.training.run_start import recall_best, record_start
from grouptune.training.starting import head_options, model_info, starting_learner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    model_dir: Path  # loads with from_pretrained
    log_history: list[dict[str, float]]  # as in trainer_state.json


@running()
def train(recipe: RecipeSource, *overrides: str) -> Result:
    """Run a recipe, given as a TOML file or a dict, to its end. A run that was stopped goes on."""
    settings = load_recipe(recipe, overrides)
    folder, workers = RunFolder(settings), launched_workers(settings.model.device)
    with propagating_failures(workers):
        workers.on_rank_zero(folder.check_settings)
        job = Job(settings, model_info(settings), workers=workers)
        digests = job.digests()
        workers.on_rank_zero(lambda: folder.check_data(digests))

        final, steps = workers.on_rank_zero(lambda: final_model(folder.final)), job.steps
        if has_finished(job, final):
            log.info(f"{folder.path} has finished already. The model is in {folder.final}")
        else:
            with locked(folder.path, workers):
                _run(job, folder, workers.on_rank_zero(lambda: _resume_point(folder, final, steps)), digests)
    return Result(folder.final, TrainerState.read(folder.final).log_history)


def has_finished(job: Job, final: Checkpoint | None) -> bool:
    if final is None or final.step != job.steps:
        return final is not None and final.stopped_by in job.recipe.run.stop_on
    return not job.workers.on_rank_zero(RunFolder(job.recipe).picks_another_model)


def _resume_point(folder: RunFolder, final: Checkpoint | None, steps: int) -> Checkpoint | None:
    resume = latest_checkpoint(folder.path)
    if (done := max((saved.step for saved in (final, resume) if saved), default=0)) > steps:
        raise InputError(f"{folder.path} has taken {done} steps already, more than the {steps} asked for")
    if resume is None and (final or folder.has_finished()):
        raise InputError(f"{folder.path} has finished, and has no checkpoint to go on from; set another output_dir")
    return resume


def _run(job: Job, folder: RunFolder, resume: Checkpoint | None, digests: dict[str, str]) -> None:
    learner, workers = starting_learner(job, resume.token_budget if resume else None), job.workers
    loop = Loop(job, learner, host := RecipeHost(job), resume)
    recall_best(job, folder, loop.state, host.best)
    workers.on_rank_zero(lambda: record_start(job, folder, loop.state, digests))
    loop.run()
    with workers.enter_on_rank_zero(lambda: writing_folder(folder.final)) as final:
        learner.save(final)
        loop.seal(final, loop.stopped_by)
        workers.on_rank_zero(lambda: keep_added_files(folder.final, final))
    log.info(f"The model is in {folder.final}, and the report is {folder.path / REPORT_FILE}")


@running()
def evaluate(recipe: RecipeSource, *overrides: str) -> dict[str, float]:
    """Score the recipe's held-out rows, and return the metrics under their names in the log.

    The model is the newest of the recipe's run, or `model.name` if that is overridden or there is no run.
    """
    settings = load_recipe(recipe, overrides)
    if not settings.has_held_out:
        raise InputError("there are no held-out rows to evaluate on; set data.eval or data.hold_out")
    others = [override for override in overrides if override.partition("=")[0].strip() != "model.name"]
    overridden = len(others) < len(overrides)
    if settings.method in ("dpo", "kto") and settings.preference.reference is None:  # the model that the run began with
        if overridden and (settings.model.revision or settings.model.quantization):
            log.warning("The reference is loaded without model.revision and model.quantization, unlike in training.")
        preference = settings.preference.model_copy(update={"reference": load_recipe(recipe, others).model.name})
        settings = settings.model_copy(update={"preference": preference})
    if overridden and not any(override.partition("=")[0].strip() == "model.revision" for override in overrides):
        settings = settings.model_copy(update={"model": settings.model.model_copy(update={"revision": None})})
    with propagating_failures(workers := launched_workers(settings.model.device)):
        # A machine that does not see the run must fail, and not score the starting model.
        trained = None if overridden else workers.on_rank_zero(lambda: newest_model(Path(settings.output_dir)))
        name = trained or model_source(settings.model.name)
        job = Job(settings, model_info(settings, name), for_training=False, workers=workers)
        log.info(f"Evaluating {name}")
        model = load_model(
            name,
            settings.model,
            choose_device(settings.model.device),
            freeze_tower=True,
            **head_options(settings),
            revision=settings.model.revision,
        ).requires_grad_(False)
        return Learner(job, model).evaluate(job.method, TrainerState()).metrics


@running()
def export(
    run: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    trust_remote_code: bool = False,
    dtype: str = "float32",
    gguf: bool = False,
    push_to_hub: str | None = None,
    public: bool = False,
) -> None:
    """Write a run's newest model, or a checkpoint's, as one that plain transformers loads. Adapters are merged.

    The folder gets a model card, and with `gguf` the files for llama.cpp and Ollama. `push_to_hub` names a repository
    to upload it to. A new one is private unless `public` is set.
    """
    export_model(run, folder, trust_remote_code, dtype, gguf, push_to_hub, public)
