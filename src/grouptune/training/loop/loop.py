"""Holds the one training loop, which serves every method, for recipes and for TRL scripts."""

import copy
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerControl

from grouptune.core import interrupts
from grouptune.core.errors import InputError, Outage, RowError, TrainingError, first_line, suggestion
from grouptune.core.files import writing_folder
from grouptune.core.samples import SavedGroup
from grouptune.core.state import Metrics, TrainerState, merge_rows
from grouptune.engine.engine import TokenEngine
from grouptune.methods.protocol import Batch, timed_evaluation
from grouptune.recipe.loading import unset_values
from grouptune.report.terminal import describe_evaluation
from grouptune.runs.checkpoints import Checkpoint, checkpoint_path, prune, write_manifest
from grouptune.runs.samples import write_samples
from grouptune.training.job import Job
from grouptune.training.loop.host import Host
from grouptune.training.loop.reporter import Reporter
from grouptune.training.loop.step import Progress, take_step
from grouptune.training.loop.unscored import require_scores

FLAGS = ("should_log", "should_evaluate", "should_save", "should_training_stop")


class Loop:
    """Trains a job's model step by step, and logs, evaluates and saves whenever its host asks.

    It owns the run's state: the step count, the log and what one step carries to the next. Make one, from a checkpoint
    if the run resumes, and call `run`. If a signal or an error ends that, the last whole step is saved first.
    """

    def __init__(
        self,
        job: Job,
        engine: TokenEngine,
        host: Host,
        resume: Checkpoint | None,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        self._job, self._engine, self._host = job, engine, host
        self._run, self._workers = Path(job.recipe.output_dir), job.workers
        engine.start_training(job.steps, optimizer)
        self.state, self._progress = job.fresh_state(), Progress()
        if resume:
            engine.resume(resume.path, resume.step, resume.start_digest)
            self.state = self.state.continuing(TrainerState.read(resume.path))
            images_of = partial(job.images_of, self.state.global_step)
            self._progress = Progress.read(resume.path, job.method, images_of, job.codec)
        self._saved_step = self.state.global_step
        self._can_save = True  # the weights, the optimizer and the state are all those of `global_step`
        self._flos_per_token = 6 * self._engine.policy.model.num_parameters(exclude_embeddings=True)  # as transformers
        self._samples: Sequence[SavedGroup] = ()  # the newest, until they have been shown
        self._reporter = Reporter(job, self.state, host.dialect)
        self.stopped_by: str | None = None  # the code of a finding

    def run(self) -> Metrics:
        """Train until the last step or until the host stops the run, and return the summary that ends the log."""
        state, host = self.state, self._host
        first_step, start = state.global_step, time.perf_counter()
        view = self._reporter.view
        signals = interrupts.deferred(self._save_from_watchdog, is_only_worker=self._workers.count == 1)
        with (
            signals,
            self._reporter.open(),
            self._job.looking_ahead(self._progress.trades),
            self._saving_when_stopped(),
        ):
            view.say(self._headline())
            self._announce("train_begin")
            while state.global_step < state.max_steps and not host.control.should_training_stop:
                if state.global_step == first_step or state.epoch.is_integer():
                    self._tell("epoch_begin")
                self._tell("step_begin")
                metrics = self._step()
                view.step(state.global_step, metrics)
                self._announce("step_end")
                if state.epoch.is_integer() or host.control.should_training_stop:
                    self._announce("epoch_end")
            self._workers.on_rank_zero(self._write_tied_rows)
            if host.best and host.best.restore and state.best_model_checkpoint:
                self._restore_best(host.best.metric, Path(state.best_model_checkpoint))
            summary = self._summary(state.global_step - first_step, time.perf_counter() - start)
            self._log(summary)
            self._show_samples()
            self._tell("train_end")
        return summary

    def _headline(self) -> str:
        recipe, engine, workers = self._job.recipe, self._engine, self._workers.count
        subject = self._job.describe_rows()
        facts = [engine.backend.name, str(engine.executor.budget)]
        facts += [f"{'sharded over' if engine.weights.is_sharded else 'on'} {workers} workers"] * (workers > 1)
        steps = f"from step {self.state.global_step} to {self.state.max_steps}"
        return f"{recipe.method_spec.name.upper()} on {subject}, {steps}: {', '.join(facts)}"

    @contextmanager
    def _saving_when_stopped(self) -> Iterator[None]:
        """Save the last whole step if the block raises. A second Ctrl-C does not wait for that."""
        try:
            yield
        except BaseException as cause:
            reaches_all_workers = isinstance(cause, Outage | RowError | interrupts.Interrupted)
            if type(cause) is KeyboardInterrupt or not (reaches_all_workers or self._workers.count == 1):
                raise
            try:
                saved = self._save_last_step()
            except Exception as error:  # as when the device has failed
                if reaches_all_workers:
                    raise
                saved = f"Step {self.state.global_step} could not be saved: {first_line(error)}"
            if saved and isinstance(cause, InputError | TrainingError):
                cause.args = (f"{cause}\n{saved}",)
            elif saved:
                self._reporter.view.say(saved)
            raise

    def _save_last_step(self) -> str | None:
        """Save a checkpoint of the last whole step, and return a sentence that says so, or None if there is none."""
        if not (step := self.state.global_step) or not self._can_save:
            return None
        with interrupts.protected():
            self._engine.weights.drop_gradients()
            if step != self._saved_step:
                self._save_checkpoint()
        return f"Step {step} is saved, and the run can resume."

    def _save_from_watchdog(self) -> None:
        """Save the run from another thread, when the main thread is stuck in user code after a signal."""
        saved = self._save_last_step()
        self.state.write(self._run)
        self._reporter.view.say(f"A reward, an environment or a callback does not return. {saved or ''}".strip())

    def _tell(self, event: str, state: TrainerState | None = None, **details: Any) -> None:
        """Pass an event to the host, whose callbacks and trackers may hang."""
        with interrupts.interruptible():
            self._host.on(event, state or self.state, **details)

    def _begin_update(self, batch: Batch) -> None:
        require_scores(self._job, self.state, self._progress.unlogged, batch.metrics, self._host.dialect)
        self._tell("pre_optimizer_step")
        self._can_save = False

    def _step(self) -> Metrics:
        """Take the next step, record it in the run's state, and return its metrics."""
        job, state, progress, start = self._job, self.state, self._progress, time.perf_counter()
        draws = job.draws(state.global_step)
        batch, metrics = take_step(job.recipe, job.method, self._engine, state, progress, draws, self._begin_update)
        step, earlier_state = state.global_step + 1, copy.copy(state)
        self._workers.on_rank_zero(lambda: write_samples(self._run, "train", step, batch.samples))
        self._samples = batch.samples or self._samples
        for task, rewards in batch.rewards_by_row.items():
            progress.ties[task].add(rewards)

        tokens = sum(len(episode.tokens) for episode in batch.episodes)
        state.global_step, state.epoch = step, step / job.steps_per_epoch
        state.num_input_tokens_seen += tokens
        state.total_flos += tokens * self._flos_per_token
        progress.loss_sum += metrics["loss"] if math.isfinite(metrics["loss"]) else 0.0
        seconds = time.perf_counter() - start
        speed = {"num_tokens": state.num_input_tokens_seen, "step_time": seconds, "tokens_per_second": tokens / seconds}
        progress.unlogged.append(metrics | speed)
        self._can_save = True
        self._tell("optimizer_step", earlier_state)  # in transformers, the step is not yet counted at this event
        return progress.unlogged[-1]

    def _announce(self, event: str) -> None:
        """Pass an event to the host, and then log, evaluate and save as it asks."""
        self._tell(event)
        control, progress = self._agreed_control(), self._progress
        if control.should_log and progress.unlogged:
            rows, progress.unlogged = progress.unlogged, []
            was_owed = progress.owes_evaluation
            progress.owes_evaluation |= control.should_evaluate  # in case the run stops in a tracker
            self._log(merge_rows(rows))
            progress.owes_evaluation = was_owed
            self._show_samples()
        if (self._agreed_control().should_evaluate or self._progress.owes_evaluation) and self._host.evaluators:
            self._evaluate()
        if self._agreed_control().should_save:
            self._save_checkpoint()
        control = self._host.control
        control.should_log = control.should_evaluate = control.should_save = False

    def _agreed_control(self) -> TrainerControl:
        """Return the host's flags, with each one set that any worker's callbacks have set."""
        control = self._host.control
        for flags in self._workers.gather([flag for flag in FLAGS if getattr(control, flag)]):
            vars(control).update(dict.fromkeys(flags, True))
        return control

    def _log(self, metrics: Metrics) -> None:
        """Add a row to the log, and stop the run if the doctor then finds something that is in `stop_on`."""
        self._tell("log", logs=self.state.log(metrics))
        code = self._workers.on_rank_zero(lambda: self._reporter.logged(self._host.stop_on))
        if code and not self.stopped_by and self.state.global_step < self.state.max_steps:
            self._reporter.view.say(f"Stopping at step {self.state.global_step}, as was asked for {code}")
            self.stopped_by, control = code, self._host.control
            control.should_training_stop = control.should_save = control.should_evaluate = True

    def _show_samples(self) -> None:
        if self._samples:
            self._reporter.show(self._samples)
            self._tell("samples", groups=self._samples)
        self._samples = ()

    def _evaluate(self) -> None:
        """Score each set of held-out rows, log the scores, and note if this step is the best so far."""
        state, rule, metrics = self.state, self._host.best, Metrics()
        self._progress.owes_evaluation = True
        results = {
            name: timed_evaluation(each, self._engine, state, self._job.recipe.run.prompts_per_step, name)
            for name, each in self._host.evaluators.items()
        }
        self._progress.owes_evaluation = False
        may_be_trained_on = any(task.recipe.data.eval_trained_rows for task in self._job.tasks.values())
        rows = "evaluation" if may_be_trained_on else "held out"
        for prefix, evaluation in results.items():
            row = evaluation.metrics
            self._workers.on_rank_zero(partial(write_samples, self._run, prefix, state.global_step, evaluation.samples))
            self._reporter.view.say(f"{rows}, step {state.global_step}: {describe_evaluation(row)}")
            self._log(row)
            metrics |= row
        self._tell("evaluate", metrics=metrics)
        if rule is None:
            return
        if rule.metric not in metrics:
            raise InputError(
                f"evaluation has no metric {rule.metric!r} to pick the best by. {suggestion(rule.metric, metrics)}"
            )
        value, sign = metrics[rule.metric], 1 if rule.higher_is_better else -1
        if math.isfinite(value) and (state.best_metric is None or sign * value > sign * state.best_metric):
            state.best_metric, state.best_global_step = value, state.global_step
            self._host.control.should_save |= rule.keep

    def _save_checkpoint(self) -> None:
        state = self.state
        path = checkpoint_path(self._run, state.global_step)
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(path)
        self._can_save = False  # if this fails, so would a second try
        with self._workers.enter_on_rank_zero(lambda: writing_folder(path)) as folder:
            self._engine.save(folder)
            if self._host.saves_optimizer:
                self._engine.save_optimizer(folder)
            self._progress.write(folder, self._workers)
            self._workers.on_rank_zero(lambda: self._host.on("checkpoint", state, folder=folder))
            self.write_manifest(folder)
        self._can_save = True
        self._saved_step, kept = state.global_step, self._job.recipe.run.keep_checkpoints
        self._workers.on_rank_zero(lambda: prune(self._run, state.global_step, kept, spared=state.best_global_step))
        self._workers.on_rank_zero(self._write_tied_rows)
        self._workers.on_rank_zero(self._reporter.write_report)
        self._host.on("save", state)

    def _write_tied_rows(self) -> None:
        for name, task in self._job.tasks.items():
            tied = self._progress.ties[name].tied_rows(self.state.global_step, task.tables["data.train"].place)
            tied.write(self._run, name)

    def write_manifest(self, folder: Path, stopped_by: str | None = None) -> None:
        """Add the log to a saved model's folder, and then the manifest that marks the folder as whole."""
        facts = {
            "token_budget": min(self._workers.gather(self._engine.executor.budget.size)),
            "start_digest": self._engine.start.digest,
            "stopped_by": stopped_by,
            "keeps_best": bool(self._host.best and self._host.best.restore),
            "defaults": unset_values(self._job.recipe),
        }
        self._workers.on_rank_zero(lambda: self.state.write(folder))
        self._workers.on_rank_zero(lambda: write_manifest(folder, **facts))

    def _restore_best(self, metric: str, recorded: Path) -> None:
        """Load the weights of the best checkpoint, so that they become the final model."""
        step = self.state.best_global_step
        # The run's folder may have moved, or this run may have resumed from another folder.
        if folder := next(filter(Path.is_dir, (self._run / recorded.name, recorded)), None):
            self._can_save = False
            self._engine.load(folder)
        outcome = "so its model is kept" if folder else f"but {recorded} is gone, so the last model is kept"
        self._reporter.view.say(f"Step {step} had the best {metric}, {outcome}")

    def _summary(self, steps: int, seconds: float) -> Metrics:
        """Return the last row of the log, with the means of the steps since the row before, as in TRL."""
        unlogged = merge_rows(self._progress.unlogged)
        return {
            "train_runtime": seconds,
            "train_samples_per_second": steps * self.state.train_batch_size / self._job.method.updates / seconds,
            "train_steps_per_second": steps / seconds,
            "total_flos": self.state.total_flos,
            "train_loss": self._progress.loss_sum / max(self.state.global_step, 1),
            **{name: value for name, value in unlogged.items() if name not in ("loss", "grad_norm", "learning_rate")},
        }
