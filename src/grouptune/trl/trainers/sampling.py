"""Defines `GRPOTrainer`, `RLOOTrainer` and `DistillationTrainer`, which train on answers that the model samples."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from peft import PeftConfig
from transformers import BitsAndBytesConfig, TrainerCallback, TrainingArguments

from grouptune.core.errors import InputError
from grouptune.core.fields import callable_name
from grouptune.models.loading.vocabularies import require_same_tokens
from grouptune.models.lora.adapters import Model
from grouptune.rollouts.custom import Writer
from grouptune.rollouts.environments.pool import Pool
from grouptune.training.job import second_model
from grouptune.trl.configs.classes import DistillationConfig, GRPOConfig, RLOOConfig
from grouptune.trl.configs.translate import UNLIMITED, Tables, sampling_tables
from grouptune.trl.run.models import load_teacher
from grouptune.trl.trainers.base import Arguments, Trainer
from grouptune.trl.trainers.user_functions import ModelRewardFunction

log = logging.getLogger(__name__)


class GRPOTrainer(Trainer):
    """Samples a group of answers to each prompt and reinforces those with higher rewards, as TRL's trainer does."""

    _method = "grpo"
    _config: ClassVar[Any] = GRPOConfig
    _context_length: int | None = UNLIMITED  # until the model is loaded
    _write: Writer | None = None  # the sampler, while rollout_func runs

    def __init__(
        self,
        model: str | Model,
        reward_funcs: Any = None,
        args: TrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: PeftConfig | None = None,
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
        tokenizer: Any = None,
    ) -> None:
        self._set_up(locals())

    @property
    def reward_func_names(self) -> list[str]:
        """Return the name under which each reward function is logged."""
        return [callable_name(function) for function in self.reward_funcs]

    def _before_loading(self, given: Arguments) -> None:
        args, factory = self.args, given.get("environment_factory")
        if args.metric_for_best_model in ("loss", "eval_loss") and self._method != "distill":
            advice = f"{self._method.upper()}'s eval_loss says nothing of quality; set metric_for_best_model='reward'"
            if self._method != "grpo":  # which logs none
                raise InputError(advice)
            log.warning(advice)
        sources = _as_list(given.get("reward_funcs"))
        tokenizers = _as_list(given.get("reward_processing_classes")) or [None] * len(sources)
        if len(tokenizers) != len(sources):
            raise InputError(f"there are {len(sources)} reward_funcs and {len(tokenizers)} reward_processing_classes")
        self.reward_funcs = [
            ModelRewardFunction(source, own, args) if isinstance(source, str | torch.nn.Module) else source
            for source, own in zip(sources, tokenizers, strict=True)
        ]
        self.rollout_func: Any = given.get("rollout_func")
        self.tools, self._pool = list(given.get("tools") or ()), Pool(factory) if factory else None
        if self.train_dataset is None and factory:  # the environment makes the tasks
            if args.max_steps <= 0 or isinstance(factory, dict):
                raise InputError("without a train_dataset, there must be max_steps and a single environment_factory")
            self.train_dataset = [{"prompt": [{"role": "user", "content": ""}]}] * self._recipe().run.prompts_per_step

    def _after_loading(self, given: Arguments) -> None:
        self._context_length = self._info.context_length

    def _tables(self) -> Tables:
        rollout = self._roll_out if self.rollout_func else None
        return sampling_tables(self.args, self.reward_funcs, self._context_length, self.tools, self._pool, rollout)

    @torch.no_grad()
    def _roll_out(self, prompts: Sequence[Any], write: Writer) -> Mapping[str, Any]:
        """Call the script's `rollout_func` as TRL does, and lend it the sampler during the call."""
        self.model.eval()
        self._write = write
        try:
            return self.rollout_func(prompts, self)
        finally:
            self._write = None


class RLOOTrainer(GRPOTrainer):
    """Reinforces each sampled answer against the mean reward of the rest of its group, as TRL's trainer does."""

    _method, _config = "rloo", RLOOConfig

    def __init__(
        self,
        model: str | Model,
        reward_funcs: Any,
        args: TrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: PeftConfig | None = None,
    ) -> None:
        self._set_up(locals())

    def _tables(self) -> Tables:
        tables, args = super()._tables(), self.args
        own = {"normalise_advantages": args.normalize_advantages, "reward_range": args.reward_clip_range}
        return tables | {"objective": tables["objective"] | own | {"eval_loss": False}}


class DistillationTrainer(GRPOTrainer):
    """Trains a student to match a teacher's token probabilities on the student's own answers, as TRL's trainer does."""

    _method, _config = "distill", DistillationConfig

    def __init__(
        self,
        model: str | Model,
        teacher_model: str | Model | None = None,
        args: TrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: PeftConfig | None = None,
        tools: Any = None,
        environment_factory: Any = None,
    ) -> None:
        self._set_up(locals())

    def _before_loading(self, given: Arguments) -> None:
        teacher = self.args.teacher_model_name_or_path if given["teacher_model"] is None else given["teacher_model"]
        if teacher is None or isinstance(teacher, Mapping):
            raise InputError("teacher_model must be one model, or its name")
        if teacher is self.model and isinstance(teacher, Model):
            raise InputError("teacher_model is the student itself; pass a copy of it, or its name")
        self.teacher_model: Any = os.fspath(teacher) if isinstance(teacher, os.PathLike) else teacher
        super()._before_loading(given)

    def _after_loading(self, given: Arguments) -> None:
        super()._after_loading(given)
        if isinstance(self.teacher_model, str):
            self.teacher_model = load_teacher(self.teacher_model, self.args, self._dtype)
        require_same_tokens(*second_model(recipe := self._recipe()), recipe.model, self._info, has_images=False)

    def _tables(self) -> Tables:
        tables, own = super()._tables(), {"teacher": self.teacher_model, "beta": self.args.beta}
        return tables | {"distillation": own, "objective": tables["objective"] | {"beta": 0.0, "eval_loss": False}}


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
