"""What all trainers have in common: the methods that scripts call."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftConfig
from transformers import TrainerCallback, TrainingArguments, get_scheduler
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback
from transformers.trainer_utils import PredictionOutput, TrainOutput

from grouptune.core.errors import InputError
from grouptune.core.state import Metrics, TrainerState
from grouptune.data.sources.loading import without_trained_rows
from grouptune.data.sources.table import Table
from grouptune.engine.engine import TokenEngine
from grouptune.engine.parallel.unsharding import unsharded_afterwards
from grouptune.engine.parallel.workers import launched_workers, propagating_failures
from grouptune.engine.torch_optimizers import decay_groups
from grouptune.methods.protocol import Evaluator, timed_evaluation
from grouptune.models.lora.adapters import Model, is_quantised, unwrap_model
from grouptune.models.patches.routers import balancing_coefficient
from grouptune.models.vision.families import takes_images
from grouptune.recipe.settings import Recipe
from grouptune.training.folder_lock import locked_for_all
from grouptune.training.job import Job
from grouptune.training.loop import Loop
from grouptune.training.run_context import running
from grouptune.trl.accelerator import Accelerator
from grouptune.trl.callback_states import restore_callback_states
from grouptune.trl.configs import Config
from grouptune.trl.data import table_of
from grouptune.trl.extras import check_reference_options, warn_of_idle_options
from grouptune.trl.fit import require_script_fit
from grouptune.trl.host import CallbackHost
from grouptune.trl.hub import Hub
from grouptune.trl.lookahead import review_later_uses
from grouptune.trl.models import load_processing_class, loading_options, prepare_model, stop_generation_at
from grouptune.trl.output import checkpoint_to_resume
from grouptune.trl.saving import Saving
from grouptune.trl.sharding import Fsdp
from grouptune.trl.translate import OPTIMIZERS, OTHER_OPTIMIZERS

TRL_INTERNALS = ("_generate", "_calculate_rewards", "_compute_loss", "_get_per_token", "_prepare_dataset")
OVERRIDABLE = ("__init__", "train", "evaluate", "save_model", "push_to_hub", "create_model_card", "predict", "end")


class Trainer(Saving, ABC):
    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("grouptune."):
            return
        for name, value in vars(cls).items():
            inherited = hasattr(transformers.Trainer, name) or name.startswith(TRL_INTERNALS)
            if callable(value) and inherited and name not in OVERRIDABLE:
                raise InputError(f"{cls.__name__} overrides {name}, which grouptune's loop would never call")

    def __init__(
        self,
        model: str | Model,
        args: Config,
        train_dataset: Any,
        eval_dataset: Any,
        processing_class: Any,
        callbacks: list[TrainerCallback] | None,
        quantization_config: Any,
        peft_config: PeftConfig | None,
    ) -> None:
        self._workers = launched_workers("cpu" if args.use_cpu else "auto")
        if self._workers.count != args.world_size:
            raise InputError(f"{self._workers.count} workers were started, but the config knows of {args.world_size}")
        if eval_dataset is None and args.eval_strategy != "no":
            raise InputError(f"eval_strategy={args.eval_strategy.value!r} needs an eval_dataset")
        self.args, self.train_dataset, self.eval_dataset = args, train_dataset, eval_dataset
        check_reference_options(args, self._method)  # refuse before the model is fetched
        warn_of_idle_options(args, self._method)
        self._fsdp = Fsdp.of(args)
        self._shards = self._fsdp.shards and self._workers.count > 1
        with running():
            self.model, self._dtype = self._prepared(model, peft_config, quantization_config)
        self.router_aux_loss_coef = balancing_coefficient(self.model.config, args.router_aux_loss_coef)
        self.aux_loss_enabled = self.router_aux_loss_coef != 0
        self.processing_class = processing_class or load_processing_class(model, args, takes_images(self.model.config))
        self._engine = self._last_engine = None
        self._hub = Hub(args)
        standard = [DefaultFlowCallback, *get_reporting_integration_callbacks(args.report_to)]
        everyone = [
            *standard,
            *(callbacks or ()),
            *[self._hub] * (self._hub.acts_in_training and self._workers.is_first),
        ]
        self.callback_handler = CallbackHandler(everyone, self.model, self.processing_class, None, None)
        self._host = CallbackHost(args, self.callback_handler)
        self.accelerator = Accelerator(args, self._workers, self._dtype)
        self.is_fsdp_enabled = self._shards
        unwrap_model(self.model).add_model_tags(["grouptune", self._method])
        for option in {field.name for field in fields(args)} - {field.name for field in fields(TrainingArguments)}:
            if not hasattr(type(self), option):  # TRL's trainers have most of their options as attributes
                vars(self).setdefault(option, getattr(args, option))
        self._host.on("init_end", TrainerState())

    def _prepared(self, model: str | Model, adapter: PeftConfig | None, quantization: Any) -> tuple[Model, str]:
        """The model and the name of its compute dtype. What cannot shard or fit is refused before it is fetched."""
        args, workers, is_named = self.args, self._workers, isinstance(model, str | os.PathLike)
        self._fsdp.announce(workers.count)
        args.gradient_checkpointing = args.gradient_checkpointing or self._fsdp.checkpoints_activations
        self._require_shardable(bool(quantization or loading_options(args).get("quantization_config")))
        if is_named and self._train_rows is not None:
            shards = workers.count if self._shards else 1
            workers.run_on_all(partial(require_script_fit, os.fspath(model), args, adapter, quantization, shards))
        (transformers.enable_full_determinism if args.full_determinism else transformers.set_seed)(args.seed)
        prepared, dtype = prepare_model(model, args, adapter, quantization, self._shards)
        self._require_shardable(is_quantised(prepared))
        if not is_named and self._fsdp.settings is not None and not is_quantised(prepared):
            # Under FSDP a script may count on this: transformers can leave the other workers' weights empty.
            workers.broadcast_from_cpu([*prepared.parameters(), *prepared.buffers()])
        return prepared, dtype

    def _require_shardable(self, has_quantised_weights: bool) -> None:
        if self._shards and (has_quantised_weights or OPTIMIZERS.get(self.args.optim) != "adamw"):
            raise InputError(
                "FSDP does not work with quantised weights, 8-bit AdamW or other optimizers; leave one out"
            )

    @abstractmethod
    def _recipe_and_table(self, table: Table) -> tuple[Recipe, Table]:
        """The recipe for `table`, with no data source set yet, and the table in the form that the recipe reads."""

    @property
    def state(self) -> transformers.TrainerState:
        return self._host.state

    @property
    def control(self) -> transformers.TrainerControl:
        return self._host.control

    @property
    def is_in_train(self) -> bool:
        return self._engine is not None

    @running()
    def train(
        self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None, ignore_keys_for_eval: Any = None
    ) -> TrainOutput:
        review_later_uses(self)
        self.args.review(announce=False)  # scripts change their config after making it
        if Fsdp.of(self.args).shards != self._fsdp.shards:
            raise InputError("fsdp must be set before the trainer is made, because it decides where the model loads")
        for name, strategy in (("evaluate", self.args.eval_strategy), ("save_model", self.args.save_strategy)):
            if strategy != "no" and getattr(type(self), name) is not getattr(Trainer, name):
                raise InputError(
                    f"{type(self).__name__} overrides {name}, which training would not call; use a callback"
                )
        job = self._job(train=self._training_table())
        held_out = self._held_out_jobs(self._eval_rows, "eval") if self._eval_rows is not None else {}
        for other in held_out.values():  # this only warns: as in TRL, every row of an eval_dataset is scored
            without_trained_rows(other.tables["data.eval"], job.tables["data.train"], {}, other.recipe.data_request)
        self._host.evaluators = {prefix: self._evaluator(other) for prefix, other in held_out.items()}
        job.has_images |= any(other.has_images for other in held_out.values())
        stop_generation_at(self.model, job.codec.stop_ids)
        run = Path(job.recipe.output_dir)
        self.callback_handler.optimizer = self.callback_handler.lr_scheduler = None  # frees the last run's moments
        wanted = resume_from_checkpoint or self.args.resume_from_checkpoint
        with propagating_failures(self._workers), locked_for_all(run, self._workers):
            resume = self._workers.on_rank_zero(lambda: checkpoint_to_resume(run, wanted, self._adapter_base))
            with self._open_engine(job, resume.token_budget if resume else None) as engine:
                if resume and self._last_engine:
                    engine.start = self._last_engine.start
                self._last_engine = engine
                if self._adapter_base is None:
                    self.model.name_or_path = ""  # or an adapter on it would later be merged into the untrained model
                loop = Loop(job, engine, self._host, resume, self._own_optimizer())
                self._show_optimizer(engine.optimizer.inner[0], job.steps)
                if resume and self.args.restore_callback_states_from_checkpoint:
                    restore_callback_states(resume.path, self.callback_handler.callbacks)
                summary = loop.run()
        return TrainOutput(self.state.global_step, summary["train_loss"], summary | {"epoch": self.state.epoch})

    def _own_optimizer(self) -> torch.optim.Optimizer | None:
        """Make the optimizer that `args.optim` names as transformers would, or return None if it is an AdamW."""
        if self.args.optim not in OTHER_OPTIMIZERS:
            return None
        kind, keywords = transformers.Trainer.get_optimizer_cls_and_kwargs(self.args)
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        return kind(decay_groups(trained, self.args.weight_decay), **keywords)

    def _show_optimizer(self, optimizer: Any, steps: int) -> None:
        args, handler = self.args, self.callback_handler
        schedule = args.get_warmup_steps(steps), steps, args.lr_scheduler_kwargs or {}
        handler.optimizer, handler.lr_scheduler = optimizer, get_scheduler(args.lr_scheduler_type, optimizer, *schedule)

    @running()
    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> Metrics:
        if isinstance(eval_dataset, str):
            eval_dataset = self._eval_rows[eval_dataset]
        if (dataset := self._eval_rows if eval_dataset is None else eval_dataset) is None:
            raise InputError("there is no eval_dataset to evaluate on")
        metrics: Metrics = {}
        for prefix, job in self._held_out_jobs(dataset, metric_key_prefix).items():
            row = self._evaluated(job, self._evaluator(job), prefix) | {"epoch": self.state.epoch or 0.0}
            self.log(row)
            metrics |= row
        self._host.on("evaluate", self._loop_state, metrics=metrics)
        return metrics

    @running()
    def predict(
        self, test_dataset: Any, ignore_keys: list[str] | None = None, metric_key_prefix: str = "test"
    ) -> PredictionOutput:
        """Only the metrics: there are no logits to return."""
        job = self._job(eval=table_of(test_dataset, "test_dataset"))
        return PredictionOutput(None, None, self._evaluated(job, job.method, metric_key_prefix))

    def _evaluated(self, job: Job, evaluator: Evaluator, prefix: str) -> Metrics:
        with self._open_engine(job) as engine:
            if self._last_engine and self._last_engine.start.reference:
                engine.start = self._last_engine.start
            return timed_evaluation(
                evaluator, engine, self._loop_state, job.recipe.run.prompts_per_step, prefix
            ).metrics

    @property
    def _loop_state(self) -> TrainerState:
        return TrainerState(**{field.name: getattr(self.state, field.name) for field in fields(TrainerState)})

    def log(self, logs: Mapping[str, float], start_time: float | None = None) -> None:
        """Add a row of the script's own to the log, and send it to the trackers."""
        row = {**logs, "epoch": self.state.epoch or 0.0}
        self.state.log_history.append({**row, "step": self.state.global_step})
        self.callback_handler.call_event("on_log", self.args, self.state, self.control, logs=row)

    def end(self) -> None:
        self.accelerator.end_training()

    def is_world_process_zero(self) -> bool:
        return self._workers.is_first

    @property
    def _model_settings(self) -> Mapping[str, str]:
        device = "cpu" if self.args.use_cpu else "auto"
        return {"name": self.model.config.name_or_path or "in memory", "dtype": self._dtype, "device": device}

    def _training_table(self) -> Table:
        dataset, args = self._train_rows, self.args
        if dataset is None:
            raise InputError("train_dataset is missing")
        if hasattr(dataset, "__len__"):
            return table_of(dataset, "train_dataset")
        if args.max_steps <= 0 or getattr(args, "packing", False):
            raise InputError("a streamed train_dataset needs max_steps, and cannot be packed")
        per_step = self._recipe_and_table(table_of(dataset, "train_dataset", 1))[0].run.prompts_per_step
        return table_of(dataset, "train_dataset", args.max_steps * per_step)

    def _held_out_jobs(self, dataset: Any, prefix: str) -> dict[str, Job]:
        named = (
            {f"{prefix}_{name}": rows for name, rows in dataset.items()}
            if isinstance(dataset, dict)
            else {prefix: dataset}
        )
        return {name: self._job(eval=table_of(rows, f"{name}_dataset")) for name, rows in named.items()}

    def _job(self, **tables: Table) -> Job:
        [(key, table)] = tables.items()
        check_reference_options(self.args, self._method)
        recipe, table = self._recipe_and_table(table)
        data = recipe.data.model_copy(update={key: table})
        recipe = recipe.model_copy(update={"data": data})
        return Job(recipe, self._info, key == "train", self._workers)

    def _evaluator(self, job: Job) -> Evaluator:
        return job.method

    @contextmanager
    def _open_engine(self, job: Job, token_budget: int | None = None) -> Iterator[TokenEngine]:
        if self._engine:  # a callback has called us
            yield self._engine
            return
        self._require_whole_model()
        with unsharded_afterwards(unwrap_model(self.model)) if self._shards else nullcontext():
            engine = self._engine = TokenEngine(job.engine_plan(token_budget), self.model, self._shards)
            try:
                yield engine
            finally:
                engine.release()
                self._engine = None
