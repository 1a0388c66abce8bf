"""`RLOOTrainer` and `DistillationTrainer`, with TRL's arguments."""

import os
from collections.abc import Mapping
from typing import Any

from peft import PeftConfig
from transformers import TrainerCallback, TrainingArguments

from grouptune.core.errors import InputError
from grouptune.engine.startup.second_model import require_same_tokens
from grouptune.models.loading.pretrained import load_model
from grouptune.models.lora.adapters import Model, unwrap_model
from grouptune.models.settings import ModelSettings
from grouptune.recipe.method_keys import check_method_keys
from grouptune.recipe.settings import Recipe
from grouptune.training.job import second_model
from grouptune.training.run_context import running
from grouptune.trl.models import IGNORED_INIT_KWARGS, device_for
from grouptune.trl.sampling_configs import DistillationConfig, RLOOConfig
from grouptune.trl.trainers import GRPOTrainer, default_folder
from grouptune.trl.translate import grpo_recipe


class RLOOTrainer(GRPOTrainer):
    _method = "rloo"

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
        quantization_config: Any = None,
        peft_config: PeftConfig | None = None,
    ) -> None:
        config = RLOOConfig.of(args) if args else RLOOConfig(default_folder(model, "RLOO"))
        sources = train_dataset, eval_dataset, processing_class, reward_processing_classes
        super().__init__(model, reward_funcs, config, *sources, callbacks, optimizers, quantization_config, peft_config)

    def _recipe(self, args: Any, model: Mapping[str, str], context_length: int | None) -> Recipe:
        objective = {"normalise_advantages": args.normalize_advantages, "reward_range": args.reward_clip_range}
        recipe = grpo_recipe(args, model, self.reward_funcs, context_length, method="rloo", objective=objective)
        check_method_keys(recipe)
        return recipe


class DistillationTrainer(GRPOTrainer):
    _method = "distill"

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
        quantization_config: Any = None,
        peft_config: PeftConfig | None = None,
        tools: Any = None,
        environment_factory: Any = None,
    ) -> None:
        config = DistillationConfig.of(args) if args else DistillationConfig(default_folder(model, "Distillation"))
        teacher = config.teacher_model_name_or_path if teacher_model is None else teacher_model
        if teacher is None or isinstance(teacher, Mapping):
            raise InputError("teacher_model must be one model, or its name")
        if teacher is model and isinstance(model, Model):
            raise InputError("teacher_model is the student itself; pass a copy of it, or its name")
        self.teacher_model: Any = os.fspath(teacher) if isinstance(teacher, os.PathLike) else teacher
        super().__init__(
            model,
            args=config,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
            quantization_config=quantization_config,
            peft_config=peft_config,
            tools=tools,
            environment_factory=environment_factory,
        )
        if isinstance(self.teacher_model, str):
            self.teacher_model = self._loaded_teacher(self.teacher_model, config)
        recipe = self._recipe(config, self._model_settings, 1)
        require_same_tokens(*second_model(recipe), recipe.model, self._info, has_images=False)

    @running()
    def _loaded_teacher(self, name: str, args: DistillationConfig) -> Model:
        given = args.teacher_model_init_kwargs if isinstance(args.teacher_model_init_kwargs, dict) else {}
        options: dict[str, Any] = {
            "trust_remote_code": args.trust_remote_code,
            "revision": args.teacher_model_revision,
        } | {key: value for key, value in given.items() if value is not None and key not in IGNORED_INIT_KWARGS}
        options.pop("torch_dtype", None)
        options["dtype"] = self._dtype  # it computes in the student's
        teacher = load_model(name, ModelSettings.model_construct(dtype=self._dtype), device_for(args), **options)
        unwrap_model(teacher).requires_grad_(False)
        return teacher

    def _recipe(self, args: Any, model: Mapping[str, str], context_length: int | None) -> Recipe:
        own: dict[str, Any] = {
            "objective": {"beta": 0.0},
            "distillation": {"teacher": self.teacher_model, "beta": args.beta},
        }
        recipe = grpo_recipe(args, model, [], context_length, self.tools, self._pool, method="distill", **own)
        check_method_keys(recipe)
        return recipe
