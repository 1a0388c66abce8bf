"""`GRPOTrainer`, with TRL's arguments."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import PeftConfig
from torch import nn
from transformers import TrainerCallback

from grouptune.core.errors import InputError
from grouptune.core.fields import callable_name
from grouptune.data.sources.table import Table
from grouptune.models.lora.adapters import Model
from grouptune.recipe.settings import Recipe
from grouptune.rollouts.environments.pool import Pool
from grouptune.trl.base import Trainer
from grouptune.trl.configs import GRPOConfig
from grouptune.trl.options import review
from grouptune.trl.reward_models import ModelRewardFunction
from grouptune.trl.rollouts import RolloutCaller
from grouptune.trl.translate import grpo_recipe

log = logging.getLogger(__name__)

UNLOADED = {"name": "not loaded yet"}


class GRPOTrainer(Trainer):
    _method = "grpo"
    args: GRPOConfig

    def __init__(
        self,
        model: str | Model,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: PeftConfig | None = None,
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
        tokenizer: Any = None,
    ) -> None:
        review_arguments(optimizers)
        self.rollout_func, self._rollout_caller = rollout_func, RolloutCaller(self)
        args = GRPOConfig.of(args) if args else GRPOConfig(default_folder(model, "GRPO"))
        if args.metric_for_best_model in ("loss", "eval_loss") and self._method != "distill":
            advice = (
                f"{self._method.upper()}'s held-out loss says nothing of quality; set metric_for_best_model='reward'"
            )
            if self._method != "grpo":  # which logs none
                raise InputError(advice)
            log.warning(advice)
        sources = _as_list(reward_funcs)
        tokenizers = _as_list(reward_processing_classes) or [None] * len(sources)
        if len(tokenizers) != len(sources):
            raise InputError(f"there are {len(sources)} reward_funcs and {len(tokenizers)} reward_processing_classes")
        self.reward_funcs = [
            ModelRewardFunction(source, own, args) if isinstance(source, str | nn.Module) else source
            for source, own in zip(sources, tokenizers, strict=True)
        ]
        self.tools, self._pool = list(tools or ()), Pool(environment_factory) if environment_factory else None
        self._recipe(args, UNLOADED, context_length=1)  # refuse before the model is fetched
        if train_dataset is None and self._pool:  # the environment makes the tasks
            if args.max_steps <= 0 or isinstance(environment_factory, dict):
                raise InputError("without a train_dataset, there must be max_steps and a single environment_factory")
            rows = self._recipe(args, UNLOADED, context_length=1).run.prompts_per_step
            train_dataset = [{"prompt": [{"role": "user", "content": ""}]}] * rows
        super().__init__(
            model,
            args,
            train_dataset,
            eval_dataset,
            processing_class or tokenizer,
            callbacks,
            quantization_config,
            peft_config,
        )

    @property
    def reward_func_names(self) -> list[str]:
        return [callable_name(function) for function in self.reward_funcs]

    def _recipe_and_table(self, table: Table) -> tuple[Recipe, Table]:
        return self._recipe(self.args, self._model_settings, self._info.context_length), table

    def _recipe(self, args: GRPOConfig, model: Mapping[str, str], context_length: int | None) -> Recipe:
        return grpo_recipe(
            args,
            model,
            self.reward_funcs,
            context_length,
            self.tools,
            self._pool,
            rollout=self._rollout_caller if self.rollout_func else None,
        )


def review_arguments(optimizers: tuple[Any, Any], **arguments: Any) -> None:
    arguments["optimizers"] = optimizers if any(optimizers) else None
    review({name: value for name, value in arguments.items() if value})


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def default_folder(model: str | Model, method: str) -> str:
    return f"{Path(model if isinstance(model, str) else model.config.name_or_path).name}-{method}"
