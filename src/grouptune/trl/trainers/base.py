"""The base class of all trainers, which has the methods and attributes that TRL scripts use."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import transformers
from peft import PeftConfig
from torch.utils.data import DataLoader
from transformers import TrainingArguments, trainer_pt_utils
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback
from transformers.trainer_utils import PredictionOutput, TrainOutput

from grouptune.core.errors import InputError, TrainingError
from grouptune.core.state import Metrics, TrainerState
from grouptune.data.chat.codec import Codec
from grouptune.data.sources.loading import without_trained_rows
from grouptune.data.sources.table import Table
from grouptune.engine.engine import TokenEngine
from grouptune.engine.parallel.unsharding import is_sharded, unsharded_afterwards
from grouptune.engine.parallel.workers import launched_workers, propagating_failures
from grouptune.export.card import as_list, write_card
from grouptune.methods.protocol import Evaluator, timed_evaluation
from grouptune.models.loading.loaded import info_of
from grouptune.models.loading.pretrained import ModelInfo
from grouptune.models.lora.adapters import is_quantised, unwrap_model
from grouptune.models.lora.base_models import base_fingerprint
from grouptune.models.patches.routers import balancing_coefficient
from grouptune.models.saving import save_model
from grouptune.recipe.method_keys import check_method_keys
from grouptune.recipe.settings import Recipe
from grouptune.runs.checkpoints import Checkpoint, recorded_defaults
from grouptune.runs.lineage import keep_model
from grouptune.training.context import locked_for_all, running
from grouptune.training.job import Job
from grouptune.training.loop.loop import Loop
from grouptune.trl.configs.fsdp import Fsdp
from grouptune.trl.configs.options import refuse_unsupported, warn_of_idle_options
from grouptune.trl.configs.translate import Tables, recipe_of
from grouptune.trl.rows.tables import table_of
from grouptune.trl.run import models, output
from grouptune.trl.run.accelerator import Accelerator
from grouptune.trl.run.host import CallbackHost
from grouptune.trl.run.hub import Hub
from grouptune.trl.run.optimizer import ScriptOptimizer

Arguments = dict[str, Any]  # of a trainer's constructor, by name

TRL_INTERNALS = ("_generate", "_calculate_rewards", "_compute_loss", "_get_per_token", "_prepare_dataset")
OVERRIDABLE = ("__init__", "train", "evaluate", "save_model", "push_to_hub", "create_model_card", "predict", "end")


class Trainer(ABC):
    """Runs grouptune's training loop on a script's model, rows and callbacks, behind the interface of TRL's trainers.

    The script owns the model. Each `train` or `evaluate` translates the config into a recipe, lends the model to a new
    engine, and takes it back. A subclass has TRL's constructor, and gives its `_config` and its `_tables`.
    """

    processing_class: Any
    _method: ClassVar[str]
    _config: ClassVar[Any]  # the class of its config
    _engine: TokenEngine | None = None  # while the loop has the model
    _last_engine: TokenEngine | None = None  # of the last run, for its fp32 masters and its KL reference
    _spare_copy: Path | None = None  # of the trained model, until the script saves that itself
    _defaults: Mapping[str, Any] = {}  # that the resumed run began with
    _saved_in: frozenset[Path] = frozenset()  # the folders whose model this trainer wrote

    is_deepspeed_enabled = is_fsdp_xla_enabled = False
    deepspeed = None
    ref_model: Any = None
    compute_metrics: Any = None
    data_collator: Any = list

    add_callback = transformers.Trainer.add_callback
    remove_callback = transformers.Trainer.remove_callback
    pop_callback = transformers.Trainer.pop_callback
    is_local_process_zero = transformers.Trainer.is_local_process_zero
    is_world_process_zero = transformers.Trainer.is_world_process_zero
    log_metrics = trainer_pt_utils.log_metrics
    save_metrics = trainer_pt_utils.save_metrics
    save_state = trainer_pt_utils.save_state
    get_learning_rates = trainer_pt_utils.get_learning_rates
    get_num_trainable_parameters = trainer_pt_utils.get_num_trainable_parameters
    get_optimizer_group = trainer_pt_utils.get_optimizer_group

    @property
    def state(self) -> transformers.TrainerState:
        return self._host.state

    @property
    def control(self) -> transformers.TrainerControl:
        return self._host.control

    @property
    def is_in_train(self) -> bool:
        return self._engine is not None

    @property
    def hub_model_id(self) -> str | None:
        return self._hub.model_id

    @property
    def model_wrapped(self) -> Any:
        return self.model

    @property
    def optimizer(self) -> Any:
        """The optimizer of the present or last run. Assign one to train with it."""
        return self._optimizer.present

    @optimizer.setter
    def optimizer(self, value: Any) -> None:
        self._optimizer.use(value)

    @property
    def lr_scheduler(self) -> Any:
        """The learning-rate scheduler of the present or last run. Assign one to train with it."""
        return self._optimizer.scheduler

    @lr_scheduler.setter
    def lr_scheduler(self, value: Any) -> None:
        self._optimizer.use_schedule(value)

    @property
    def tokenizer(self) -> Any:
        """The name that earlier versions of transformers had for `processing_class`."""
        return self.processing_class

    @tokenizer.setter
    def tokenizer(self, value: Any) -> None:
        self.processing_class = value

    @property
    def train_dataset(self) -> Any:
        return self._read("train")

    @train_dataset.setter
    def train_dataset(self, value: Any) -> None:
        self._assign("train", value)

    @property
    def eval_dataset(self) -> Any:
        return self._read("eval")

    @eval_dataset.setter
    def eval_dataset(self, value: Any) -> None:
        self._assign("eval", value)

    @property
    def _tokenizer(self) -> Any:
        return getattr(self.processing_class, "tokenizer", self.processing_class)

    @property
    def _info(self) -> ModelInfo:
        return info_of(self.model, self.processing_class)

    def __init_subclass__(cls) -> None:
        for name, value in () if cls.__module__.startswith("grouptune.") else vars(cls).items():
            inherited = hasattr(transformers.Trainer, name) or name.startswith(TRL_INTERNALS)
            if callable(value) and inherited and name not in OVERRIDABLE:
                raise InputError(f"{cls.__name__} overrides {name}, which grouptune's loop would never call")

    def _set_up(self, arguments: Arguments) -> None:
        """Check a constructor's arguments and the config, and only then load the model and set up the callbacks."""
        given = {name: value for name, value in arguments.items() if name != "self"}
        refuse_unsupported({name: value for name, value in given.items() if value is not None})
        self.model, kind = given["model"], self._config
        folder = f"{Path(models.name_of(self.model)).name}-{kind.__name__.removesuffix('Config')}"
        self.args = args = kind.of(given["args"]) if given["args"] else kind(folder)
        self._workers = launched_workers("cpu" if args.use_cpu else "auto")
        if self._workers.count != args.world_size:
            raise InputError(f"{self._workers.count} workers were started, but the config knows of {args.world_size}")
        self._rows, self._shown = {key: given[f"{key}_dataset"] for key in ("train", "eval")}, dict[str, Any]()
        if self._rows["eval"] is None and args.eval_strategy != "no":
            raise InputError(f"eval_strategy={args.eval_strategy.value!r} needs an eval_dataset")
        self._optimizer = ScriptOptimizer(args, given["optimizers"], given.get("optimizer_cls_and_kwargs"))
        self._dtype, self._fsdp = models.requested_dtype(args) or "float32", Fsdp.of(args)
        self.is_fsdp_enabled = self._fsdp.shards and self._workers.count > 1
        self._before_loading(given)
        check_method_keys(recipe := self._recipe())
        warn_of_idle_options(args, self._method, recipe.method_spec.samples)

        self.processing_class = given["processing_class"] or given.get("tokenizer")
        self._load(recipe, given["peft_config"], given["quantization_config"])
        self.router_aux_loss_coef = balancing_coefficient(self.model.config, args.router_aux_loss_coef)
        self.aux_loss_enabled = self.router_aux_loss_coef != 0
        self.accelerator, self._hub = Accelerator(args, self._workers, self._dtype), Hub(args)
        callbacks = [DefaultFlowCallback, *get_reporting_integration_callbacks(args.report_to)]
        callbacks += [*(given["callbacks"] or ()), *[self._hub] * self._hub.acts_in_training]
        self.callback_handler = CallbackHandler(callbacks, self.model, self.processing_class, None, None)
        self._host = CallbackHost(args, self.callback_handler, self._optimizer)
        for option in {field.name for field in fields(args)} - {field.name for field in fields(TrainingArguments)}:
            if not hasattr(type(self), option):  # TRL's trainers have most of their options as attributes
                vars(self).setdefault(option, getattr(args, option))
        self._after_loading(given)
        self._host.on("init_end", TrainerState())

    def _before_loading(self, given: Arguments) -> None:  # noqa: B027
        """Check and keep the arguments that only this kind of trainer has."""

    def _after_loading(self, given: Arguments) -> None:  # noqa: B027
        """Finish the part of this kind of trainer's set-up that needs the model or the tokenizer."""

    @abstractmethod
    def _tables(self) -> Tables:
        """Translate the options that only this kind of trainer has into a recipe's tables."""

    def _recipe(self, *changes: Tables) -> Recipe:
        """Translate the config's current options into a recipe, which has no rows yet."""
        device = "cpu" if self.args.use_cpu else "auto"
        model = {"name": models.name_of(self.model) or "in memory", "dtype": self._dtype, "device": device}
        return recipe_of(self.args, self._method, self._defaults, {"model": model}, self._tables(), *changes)

    def _recipe_and_table(self, table: Table) -> tuple[Recipe, Table]:
        """Return the recipe for a table of the script's rows, and that table in the form that the recipe reads."""
        return self._recipe(), table

    @running()
    def _load(self, recipe: Recipe, adapter: PeftConfig | None, quantization: Any) -> None:
        """Load the model and its tokenizer. A model that cannot be sharded or fit is refused before it is fetched."""
        args, workers, given, shards = self.args, self._workers, self.model, self.is_fsdp_enabled
        self._fsdp.announce(workers.count)
        args.gradient_checkpointing = args.gradient_checkpointing or self._fsdp.checkpoints_activations
        self._require_shardable(bool(quantization or models.loading_options(args).get("quantization_config")))
        if models.is_name(given) and self._rows["train"] is not None and self._optimizer.is_built_in:
            parts = workers.count if shards else 1
            workers.run_on_all(partial(models.require_script_fit, recipe, args, adapter, quantization, parts))
        (transformers.enable_full_determinism if args.full_determinism else transformers.set_seed)(args.seed)
        self.model, self._dtype = models.prepare_model(given, args, adapter, quantization, shards)
        self._require_shardable(is_quantised(self.model))
        if not models.is_name(given) and self._fsdp.settings is not None and not is_quantised(self.model):
            # Under FSDP a script may count on this: transformers can leave the other workers' weights empty.
            workers.broadcast_from_cpu([*self.model.parameters(), *self.model.buffers()])
        self.processing_class = self.processing_class or models.load_processing_class(given, self.model, args)
        unwrap_model(self.model).add_model_tags(["grouptune", self._method])

    def _require_shardable(self, has_quantised_weights: bool = False) -> None:
        is_adamw = self._optimizer.is_built_in and "8bit" not in self.args.optim
        if self.is_fsdp_enabled and (has_quantised_weights or not is_adamw):
            raise InputError("FSDP does not work with quantised weights, 8-bit AdamW or other optimizers")

    def _assign(self, key: str, dataset: Any) -> None:
        self._rows[key] = dataset
        self._shown.pop(key, None)

    def _read(self, key: str) -> Any:
        if key not in self._shown:
            self._shown[key] = self._as_shown(self._rows[key], f"{key}_dataset")
        return self._shown[key]

    def _as_shown(self, dataset: Any, name: str) -> Any:
        """Return a data set in the form that the script gets from `train_dataset` and `eval_dataset`."""
        return dataset

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Return a loader with which to inspect the training batches. Training itself does not use it."""
        return DataLoader(self.train_dataset, self.args.per_device_train_batch_size, collate_fn=self.data_collator)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        """Return a loader with which to inspect the batches of an evaluation set, which may be given by its name."""
        if isinstance(eval_dataset, str):
            rows = self.eval_dataset[eval_dataset]
        else:
            rows = self.eval_dataset if eval_dataset is None else self._as_shown(eval_dataset, "eval_dataset")
        return DataLoader(rows, self.args.per_device_eval_batch_size, collate_fn=self.data_collator)

    @running()
    def train(
        self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None, ignore_keys_for_eval: Any = None
    ) -> TrainOutput:
        """Train the model, or resume from a checkpoint. When this returns, the trained weights are also on disk."""
        args, host, workers, base = self.args, self._host, self._workers, models.adapter_base(self.model)
        self._review_late_changes()
        wanted = resume_from_checkpoint or args.resume_from_checkpoint
        self._defaults = recorded_defaults(output.checkpoints_meant(Path(args.output_dir), wanted))
        job = self._job("train", self._training_table())
        held_out = self._evaluation_jobs(self._rows["eval"], "eval") if self._rows["eval"] is not None else {}
        for each in (job, *held_out.values()) if workers.count > 1 else ():
            each.digests()  # which refuses workers that have different rows
        for other in held_out.values():  # this only counts them: as in TRL, every row of an eval_dataset is scored
            without_trained_rows(other.tables["data.eval"], job.tables["data.train"], {}, other.recipe.data_request)
        host.evaluators = {prefix: self._evaluator(other) for prefix, other in held_out.items()}
        job.has_images |= any(other.has_images for other in held_out.values())
        models.stop_generation_at(self.model, job.codec.stop_ids)
        self.callback_handler.optimizer = self.callback_handler.lr_scheduler = None  # frees the last run's moments
        optimizer, run = self._optimizer.for_engine(self.model), Path(job.recipe.output_dir)
        with propagating_failures(workers), locked_for_all(run, workers):
            host.resumed = resume = workers.on_rank_zero(lambda: output.checkpoint_to_resume(run, wanted, base))
            if base:
                workers.on_rank_zero(lambda: keep_model(base, base_fingerprint(self.model)))
            with self._open_engine(job, resume) as engine:
                if resume and self._last_engine:
                    engine.start = self._last_engine.start
                self._last_engine, self._spare_copy = engine, None
                if base is None:
                    self.model.name_or_path = ""  # or an adapter on it would later be merged into the untrained model
                loop = Loop(job, engine, host, resume, optimizer)
                self._optimizer.start(engine.optimizer.inner[0], job.steps, is_resumed=bool(resume))
                summary = loop.run()
                if host.saved_step != self.state.global_step:
                    self._spare_copy = output.save_spare_copy(engine, run)
        return TrainOutput(self.state.global_step, summary["train_loss"], summary | {"epoch": self.state.epoch})

    def _review_late_changes(self) -> None:
        """Raise InputError for anything unsupported that the script has set since it made the trainer."""
        self.args.review(announce=False)
        self._require_shardable()
        if Fsdp.of(self.args).shards != self._fsdp.shards:
            raise InputError("fsdp must be set before the trainer is made, because it decides where the model loads")
        for name, strategy in (("evaluate", self.args.eval_strategy), ("save_model", self.args.save_strategy)):
            if strategy != "no" and getattr(kind := type(self), name) is not getattr(Trainer, name):
                raise InputError(f"{kind.__name__} overrides {name}, which training would not call; use a callback")

    def _training_table(self) -> Table:
        dataset, args = self._rows["train"], self.args
        if dataset is None:
            raise InputError("train_dataset is missing")
        if not hasattr(dataset, "__len__") and (args.max_steps <= 0 or getattr(args, "packing", False)):
            raise InputError("a streamed train_dataset needs max_steps, and cannot be packed")
        return table_of(dataset, "train_dataset", args.max_steps * self._recipe().run.prompts_per_step)

    @running()
    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> Metrics:
        """Score the model on the given rows, or else on the trainer's `eval_dataset`. Log and return the metrics."""
        if isinstance(eval_dataset, str):
            eval_dataset = self._rows["eval"][eval_dataset]
        if (dataset := self._rows["eval"] if eval_dataset is None else eval_dataset) is None:
            raise InputError("there is no eval_dataset to evaluate on")
        metrics: Metrics = {}
        for prefix, job in self._evaluation_jobs(dataset, metric_key_prefix).items():
            row = self._evaluated(job, self._evaluator(job), prefix) | {"epoch": self.state.epoch or 0.0}
            self.log(row)
            metrics |= row
        self._host.on("evaluate", self._host.loop_state, metrics=metrics)
        return metrics

    @running()
    def predict(
        self, test_dataset: Any, ignore_keys: list[str] | None = None, metric_key_prefix: str = "test"
    ) -> PredictionOutput:
        """Return the model's metrics on the given rows, without logits or labels."""
        job = self._job("eval", table_of(test_dataset, "test_dataset"))
        return PredictionOutput(None, None, self._evaluated(job, job.method, metric_key_prefix))

    def _evaluation_jobs(self, dataset: Any, prefix: str) -> dict[str, Job]:
        """Return a job for one evaluation set, or for each in a dict of them, by the prefix of its metrics."""
        if isinstance(dataset, dict):
            return {
                f"{prefix}_{k}": self._job("eval", table_of(v, f"{prefix}_{k}_dataset")) for k, v in dataset.items()
            }
        return {prefix: self._job("eval", table_of(dataset, f"{prefix}_dataset"))}

    def _evaluator(self, job: Job) -> Evaluator:
        return job.method

    def _evaluated(self, job: Job, evaluator: Evaluator, prefix: str) -> Metrics:
        with self._open_engine(job) as engine:
            if self._last_engine and self._last_engine.start.reference:
                engine.start = self._last_engine.start
            state, batch = self._host.loop_state, job.recipe.run.prompts_per_step
            return timed_evaluation(evaluator, engine, state, batch, prefix).metrics

    def _job(self, key: str, table: Table) -> Job:
        recipe, table = self._recipe_and_table(table)
        recipe = recipe.changed(data=recipe.data.changed(**{key: table}))
        return Job(recipe, self._info, key == "train", self._workers)

    @contextmanager
    def _open_engine(self, job: Job, resume: Checkpoint | None = None) -> Iterator[TokenEngine]:
        """Yield a new engine on the script's model for this block, or the running one if called from a callback."""
        if self._engine:
            yield self._engine
            return
        self._require_whole_model()
        with unsharded_afterwards(unwrap_model(self.model)) if self.is_fsdp_enabled else nullcontext():
            engine = self._engine = job.start_engine(resume, self.model, self.is_fsdp_enabled)
            try:
                if self._last_engine and self._method in ("dpo", "kto"):  # their reference is the first model
                    engine.start = self._last_engine.start
                yield engine
            finally:
                engine.release()
                self._engine = None

    def _require_whole_model(self) -> None:
        if self.is_fsdp_enabled and is_sharded(self.model):
            raise TrainingError("An error left the model in shards. Start the script again, and resume its checkpoint.")

    def log(self, logs: Mapping[str, float], start_time: float | None = None) -> None:
        """Add a row of the script's own to the log, and send it to the trackers."""
        row = {**logs, "epoch": self.state.epoch or 0.0}
        self.state.log_history.append({**row, "step": self.state.global_step})
        self.callback_handler.call_event("on_log", self.args, self.state, self.control, logs=row)

    def end(self) -> None:
        """Wait until all workers have reached the end of the script."""
        self.accelerator.end_training()

    def save_model(self, output_dir: str | os.PathLike[str] | None = None, _internal_call: bool = False) -> None:
        """Save the model or its adapter with the tokenizer, and upload it if the config has `push_to_hub`."""
        self._save(folder := Path(output_dir or self.args.output_dir))
        if not self.args.push_to_hub or _internal_call:
            return
        if folder.resolve() != (run := Path(self.args.output_dir)).resolve():
            self._save(run)
        if self._workers.is_first:
            self.create_model_card()
            upload = partial(self._hub.upload, run, commit_message="Model save")
            self._hub.attempt("the model", upload, f"It is saved in {run}, and push_to_hub() tries again.")

    @running()
    def _save(self, output_dir: str | Path | None = None, state_dict: Mapping[str, Any] | None = None) -> None:
        """Write the model, or the given weights for it, on rank 0. Only during a sharded run must all ranks call this.

        The signature is that of transformers' private method, which many scripts call.
        """
        folder, base = Path(output_dir or self.args.output_dir), models.adapter_base(self.model)
        make_room = partial(output.make_room, folder, base, is_own=folder.resolve() in self._saved_in)
        self._saved_in |= {folder.resolve()}
        if self.is_fsdp_enabled and self._engine:
            self._workers.on_rank_zero(make_room)
            self._engine.save(folder)
        elif self._workers.is_first:
            self._require_whole_model()
            make_room()
            last, info = None if self.is_fsdp_enabled else self._last_engine, self._info
            unrounded = last.weights.unrounded if last else nullcontext
            with self._engine.weights.in_full_precision() if self._engine else unrounded():
                stop_ids = Codec(info.tokenizer, info.stop_ids).stop_ids
                save_model(folder, self.model, info.tokenizer, stop_ids, info.processor, state_dict)
            if base is None and not self._engine:
                self.model.name_or_path = str(folder.absolute())
            output.remove_spare_copy(self._spare_copy, saved_to=folder)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Save the model and its card in `output_dir`, and upload that folder to the Hugging Face Hub."""
        self._save()
        if not self._workers.is_first:
            return None
        self.create_model_card(**card)
        options = {"commit_message": commit_message, "revision": revision or self.args.hub_revision}
        return self._hub.upload(Path(self.args.output_dir), token, private, run_as_future=not blocking, **options)

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: Any = None, **more: Any
    ) -> None:
        """Write README.md in `output_dir`. `more` may hold transformers' `license`, `language` and `dataset_tags`."""
        folder = Path(self.args.output_dir)
        name = model_name or Path(self.args.hub_model_id or folder.absolute()).name
        facts: dict[str, Any] = {key: more.get(key) for key in ("license", "language")}
        facts["datasets"] = as_list(dataset_name or more.get("dataset_tags")) or None
        facts["tags"] = [*as_list(self.model.model_tags), *as_list(tags)]
        if self._workers.is_first:
            write_card(folder, name, self.model.config.name_or_path, [self._method], **facts)

    def init_hf_repo(self, token: str | None = None) -> None:
        """Create the model's repository on the Hub, unless it exists."""
        if self._workers.is_first:
            self._hub.repository(token)
