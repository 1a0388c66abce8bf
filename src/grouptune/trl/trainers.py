"""`GRPOTrainer` and `SFTTrainer`, with TRL's arguments."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import PeftConfig
from torch import nn
from transformers import TrainerCallback, TrainingArguments

from grouptune.data.table import Table
from grouptune.envs.pool import Pool
from grouptune.errors import InputError
from grouptune.models.adapters import Model
from grouptune.recipe.settings import Recipe
from grouptune.trl.base import Trainer
from grouptune.trl.configs import GRPOConfig, SFTConfig
from grouptune.trl.data import Formatter, supervised_table
from grouptune.trl.models import set_up_tokens
from grouptune.trl.options import review
from grouptune.trl.reward_models import RewardModel
from grouptune.trl.translate import grpo_recipe, sft_recipe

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
        _review_arguments(optimizers, rollout_func=rollout_func)
        args = GRPOConfig.of(args) if args else GRPOConfig(_default_folder(model, "GRPO"))
        if args.metric_for_best_model in ("loss", "eval_loss") and self._method != "distill":
            raise InputError("GRPO's held-out loss says nothing of quality; set metric_for_best_model='reward'")
        sources = _as_list(reward_funcs)
        tokenizers = _as_list(reward_processing_classes) or [None] * len(sources)
        if len(tokenizers) != len(sources):
            raise InputError(f"there are {len(sources)} reward_funcs and {len(tokenizers)} reward_processing_classes")
        self.reward_funcs = [
            RewardModel(source, own, args) if isinstance(source, str | nn.Module) else source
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

    def _recipe_and_table(self, table: Table) -> tuple[Recipe, Table]:
        return self._recipe(self.args, self._model_settings, self._info.context_length), table

    def _recipe(self, args: GRPOConfig, model: Mapping[str, str], context_length: int | None) -> Recipe:
        return grpo_recipe(args, model, self.reward_funcs, context_length, self.tools, self._pool)


class SFTTrainer(Trainer):
    _method = "sft"
    args: SFTConfig

    def __init__(
        self,
        model: str | Model,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_loss_func: Any = None,
        compute_metrics: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: Any = None,
        preprocess_logits_for_metrics: Any = None,
        quantization_config: Any = None,
        peft_config: PeftConfig | None = None,
        formatting_func: Formatter | None = None,
        tokenizer: Any = None,
    ) -> None:
        _review_arguments(
            optimizers,
            data_collator=data_collator,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        args = SFTConfig.of(args) if args else SFTConfig(_default_folder(model, "SFT"))
        sft_recipe(args, UNLOADED, "auto")  # refuse before the model is fetched
        self._formatting_func = formatting_func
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
        set_up_tokens(self.model, self._tokenizer, args)
        if args.chat_template_path:
            self.processing_class.chat_template = self._tokenizer.chat_template  # a processor has its own

    def _recipe_and_table(self, table: Table) -> tuple[Recipe, Table]:
        table, train_on = supervised_table(table, self.args, self._formatting_func)
        return sft_recipe(self.args, self._model_settings, train_on), table


def _review_arguments(optimizers: tuple[Any, Any], **arguments: Any) -> None:
    arguments["optimizers"] = optimizers if any(optimizers) else None
    review({name: value for name, value in arguments.items() if value})


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _default_folder(model: str | Model, method: str) -> str:
    return f"{Path(model if isinstance(model, str) else model.config.name_or_path).name}-{method}"
