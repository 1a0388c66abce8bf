"""rows -> episodes -> gradients -> optimizer step -> run log, for every method."""

import math
import time
from dataclasses import replace

import torch
from transformers import set_seed

from grouptune.data.order import RowOrder
from grouptune.errors import InputError
from grouptune.model.hardware import choose_dtype, choose_token_budget, tape_capacity
from grouptune.model.policy import Policy
from grouptune.model.tape import Tape
from grouptune.report.terminal import ProgressView, describe_evaluation
from grouptune.runlog.files import writing_folder
from grouptune.runlog.samples import drop_samples_after, write_samples
from grouptune.runlog.state import Metrics, TrainerState
from grouptune.sampling.draw import random_key
from grouptune.training.checkpoints import Checkpoint, checkpoint_path, keep_added_files, prune, save_model, seal
from grouptune.training.folder import RunFolder, model_source
from grouptune.training.gradients import Scorer
from grouptune.training.job import Job
from grouptune.training.method import Stopwatch
from grouptune.training.optimizer import Optimizer

SAMPLER_CHECK_EVERY = 25  # steps; these do without the tape, so that the scorer checks the sampler
LOG_WRITE_SHARE = 0.01  # of the run's time, at most: the log is written whole, and it grows


class Loop:
    def __init__(self, job: Job, order: RowOrder, steps: int, folder: RunFolder, resume: Checkpoint | None) -> None:
        self._job, self._order, self._folder = job, order, folder
        recipe, method = job.recipe, job.method
        set_seed(recipe.seed % 2**32)
        self._policy, self._weights = job.load_policy(str(resume.path) if resume else model_source(recipe.model.name))
        if not self._weights.tensors:
            raise InputError(f"model {recipe.model.name}: it has no trainable parameters")
        self._start_digest = resume.start_digest if resume else self._weights.digest()
        reference = self._reference(resumed=resume is not None) if method.beta else None

        self._dtype = choose_dtype(recipe.model.dtype, self._policy.device)
        self._optimizer = Optimizer(self._weights, recipe.optimizer, steps, scale_loss=self._dtype == torch.float16)
        budget = recipe.run.token_budget or (
            resume.token_budget if resume else choose_token_budget(self._policy.model, method.longest_episode)
        )
        self._scorer = Scorer(self._policy, budget, method.temperature, method.beta, reference)
        capacity = tape_capacity(self._policy.device, budget) if self._policy.shares else 0
        self._tape = Tape(self._policy.model.base_model, capacity) if capacity else None
        self.state = TrainerState(
            max_steps=steps,
            num_train_epochs=math.ceil(steps / order.steps_per_epoch),
            train_batch_size=recipe.run.prompts_per_step,
            save_steps=recipe.run.save_every,
            eval_steps=recipe.run.eval_every or steps,
        )
        if resume:
            self._optimizer.load(resume.path)
            saved = TrainerState.read(resume.path)
            progress = ("global_step", "epoch", "num_input_tokens_seen", "log_history")
            self.state = replace(self.state, **{name: getattr(saved, name) for name in progress})
        self._next_log_write = 0.0

    def run(self) -> None:
        state, run = self.state, self._folder.path
        drop_samples_after(run, state.global_step)
        with ProgressView(state.global_step, state.max_steps) as view:
            view.say(
                f"{self._job.recipe.method.upper()} on {len(self._job.method.rows):,} rows, from step "
                f"{state.global_step} to {state.max_steps}: {self._policy.device.type}, "
                f"{str(self._dtype).removeprefix('torch.')}, micro-batches of {self._scorer.token_budget:,} tokens"
            )
            try:
                if state.global_step == 0:
                    self._evaluate(view)
                while state.global_step < state.max_steps:
                    view.step(state.log(self._step()))
                    last = state.global_step == state.max_steps
                    if last or state.global_step % state.eval_steps == 0:
                        self._evaluate(view)
                    if last or state.global_step % state.save_steps == 0:
                        self._save_checkpoint()
                    self._write_log()
            finally:
                state.write(run)
            with writing_folder(self._folder.final) as final:
                save_model(final, self._policy, self._weights, self._job.codec)
                state.write(final)
                seal(final, self._scorer.token_budget, self._start_digest)
                keep_added_files(self._folder.final, final)
            view.say(f"The model is in {self._folder.final}")

    def _reference(self, resumed: bool) -> Policy:
        """The starting policy, in a resumed run too."""
        if not resumed:
            return self._policy.frozen_copy()
        name = self._job.recipe.model.name
        start, weights = self._job.load_policy(model_source(name))
        if weights.digest() != self._start_digest:
            raise InputError(f"model {name} has changed since the run began, and it is the run's KL reference")
        return start.frozen_copy()

    def _step(self) -> Metrics:
        state, start = self.state, time.perf_counter()
        step = state.global_step + 1
        # For dropout and for users' rewards. Seeding each step leaves no random state to save.
        set_seed(random_key(self._job.recipe.seed, step) % 2**32)
        watch = Stopwatch(self._policy.device)
        tape = None if step % SAMPLER_CHECK_EVERY == 1 else self._tape
        batch = self._job.method.collect(self._policy, self._order.rows(step), state, watch, tape)
        metrics = self._scorer.backward(batch, watch, self._optimizer.scale)
        with watch.stage("optimizer"):
            metrics |= self._optimizer.step(step)
        write_samples(self._folder.path, "train", step, batch.samples)

        tokens = sum(len(episode.tokens) for episode in batch.episodes)
        state.global_step, state.epoch = step, step / self._order.steps_per_epoch
        state.num_input_tokens_seen += tokens
        seconds = time.perf_counter() - start
        speed = {"num_tokens": state.num_input_tokens_seen, "step_time": seconds, "tokens_per_second": tokens / seconds}
        return batch.metrics | metrics | speed | watch.metrics

    def _evaluate(self, view: ProgressView) -> None:
        if self._job.held_out is None:
            return
        start = time.perf_counter()
        evaluation = self._job.method.evaluate(self._policy, self.state, self._scorer.token_budget)
        self.state.log(evaluation.metrics | {"eval_runtime": time.perf_counter() - start})
        write_samples(self._folder.path, "eval", self.state.global_step, evaluation.samples)
        view.say(f"held out, step {self.state.global_step}: {describe_evaluation(evaluation.metrics)}")

    def _save_checkpoint(self) -> None:
        run, step = self._folder.path, self.state.global_step
        with writing_folder(checkpoint_path(run, step)) as folder:
            save_model(folder, self._policy, self._weights, self._job.codec)
            self._optimizer.save(folder)
            self.state.write(folder)
            seal(folder, self._scorer.token_budget, self._start_digest)
        prune(run, step, self._job.recipe.run.keep_checkpoints)

    def _write_log(self) -> None:
        if (start := time.monotonic()) >= self._next_log_write:
            self.state.write(self._folder.path)
            self._next_log_write = start + (time.monotonic() - start) / LOG_WRITE_SHARE
