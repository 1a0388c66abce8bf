"""`DPOTrainer`, `KTOTrainer` and `RewardTrainer`, with TRL's arguments."""

import copy
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

from peft import PeftConfig
from transformers import GenerationConfig, TrainerCallback, TrainingArguments

from grouptune.core.errors import InputError
from grouptune.data.sources.table import Table
from grouptune.engine.engine import TokenEngine
from grouptune.methods.preference.dpo import check_dpo_losses
from grouptune.methods.preference.kto import kto_loss_name
from grouptune.models.loading.classifiers import is_classifier, with_trained_head
from grouptune.models.lora.adapters import Model, unwrap_model
from grouptune.recipe.settings import Recipe
from grouptune.training.job import Job
from grouptune.trl.base import Trainer
from grouptune.trl.models import set_up_tokens
from grouptune.trl.preference_configs import DPOConfig, KTOConfig, RewardConfig
from grouptune.trl.preference_data import marked_table
from grouptune.trl.trainers import UNLOADED, default_folder, review_arguments
from grouptune.trl.translate import SHUFFLES, meaning_of, shared_recipe


class _ReferenceTrainer(Trainer):
    """A trainer whose reference is `ref_model`, or else the model as it was before its first training."""

    _config: ClassVar[type[DPOConfig | KTOConfig]]

    def __init__(
        self,
        model: str | Model,
        ref_model: str | Model | None = None,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: PeftConfig | None = None,
        tokenizer: Any = None,
    ) -> None:
        review_arguments(optimizers)
        _refuse_padded_batches(data_collator=data_collator, compute_metrics=compute_metrics)
        if ref_model is model and not isinstance(model, str):
            raise InputError("ref_model is the model itself. Leave it out, and the reference is the starting model")
        config = self._config.of(args) if args else self._config(default_folder(model, self._method.upper()))
        self.ref_model = ref_model
        self._recipe(config, UNLOADED)  # refuse before the model is fetched
        processor = processing_class or tokenizer
        super().__init__(
            model, config, train_dataset, eval_dataset, processor, callbacks, quantization_config, peft_config
        )

    @abstractmethod
    def _recipe(self, args: Any, model: Mapping[str, str]) -> Recipe: ...

    @contextmanager
    def _open_engine(self, job: Job, token_budget: int | None = None) -> Iterator[TokenEngine]:
        with super()._open_engine(job, token_budget) as engine:
            if self._last_engine:
                engine.start = self._last_engine.start
            yield engine


class DPOTrainer(_ReferenceTrainer):
    _method, _config = "dpo", DPOConfig
    args: DPOConfig

    def _recipe_and_table(self, table: Table) -> tuple[Recipe, Table]:
        return self._recipe(self.args, self._model_settings), table

    def _recipe(self, args: DPOConfig, model: Mapping[str, str]) -> Recipe:
        meaning_of(args, "truncation_mode", {"keep_start": None})
        names = [args.loss_type] if isinstance(args.loss_type, str) else args.loss_type
        losses = defaultdict[str, float](float)
        for name, weight in zip(names, args.loss_weights or [1.0] * len(names), strict=True):
            losses[name] += weight
        preference = {
            "loss": dict(losses),
            "reference": self.ref_model,
            "f_divergence": args.f_divergence_type,
            "f_alpha": args.f_alpha_divergence_coef,
            "weighting": args.use_weighting,
            **{name: getattr(args, name) for name in ("beta", "label_smoothing", "ld_alpha", "discopop_tau")},
        }
        check_dpo_losses((recipe := _judged_recipe(args, "dpo", model, preference)).preference)
        return recipe


class KTOTrainer(_ReferenceTrainer):
    _method, _config = "kto", KTOConfig
    args: KTOConfig

    def _recipe_and_table(self, table: Table) -> tuple[Recipe, Table]:
        # Rows are often sorted by their label, and TRL shuffles all but streamed ones.
        is_shuffled = table.name == "train_dataset" and hasattr(self.train_dataset, "__len__")
        return self._recipe(self.args, self._model_settings), marked_table(
            table, self.args.seed if is_shuffled else None
        )

    def _recipe(self, args: KTOConfig, model: Mapping[str, str]) -> Recipe:
        preference = {
            "loss": args.loss_type,
            "beta": args.beta,
            "reference": self.ref_model,
            "desirable_weight": args.desirable_weight,
            "undesirable_weight": args.undesirable_weight,
        }
        recipe = _judged_recipe(args, "kto", model, preference)
        kto_loss_name(recipe.preference, recipe.run.prompts_per_step)
        return recipe


class RewardTrainer(Trainer):
    _method = "reward"
    args: RewardConfig

    def __init__(
        self,
        model: str | Model,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: Any = None,
        preprocess_logits_for_metrics: Any = None,
        quantization_config: Any = None,
        peft_config: PeftConfig | None = None,
        tokenizer: Any = None,
    ) -> None:
        review_arguments(optimizers, optimizer_cls_and_kwargs=optimizer_cls_and_kwargs)
        _refuse_padded_batches(data_collator=data_collator, compute_metrics=compute_metrics)
        config = RewardConfig.of(args) if args else RewardConfig(default_folder(model, "Reward"))
        self._recipe(config, UNLOADED)  # refuse before the model is fetched
        if isinstance(model, Model) and not is_classifier(unwrap_model(model)):
            raise InputError("a reward model is loaded with AutoModelForSequenceClassification, and num_labels=1")
        if not isinstance(model, Model):
            given = config.model_init_kwargs if isinstance(config.model_init_kwargs, dict) else {}
            config.model_init_kwargs = given | {"num_labels": 1}
        adapter = peft_config and with_trained_head(copy.deepcopy(peft_config))
        processor = processing_class or tokenizer
        super().__init__(model, config, train_dataset, eval_dataset, processor, callbacks, quantization_config, adapter)
        network = unwrap_model(self.model)
        network.generation_config = GenerationConfig()  # a classifier has none, and the loop reads stop tokens there
        set_up_tokens(self.model, self._tokenizer, config)

    def _recipe_and_table(self, table: Table) -> tuple[Recipe, Table]:
        return self._recipe(self.args, self._model_settings), table

    def _recipe(self, args: RewardConfig, model: Mapping[str, str]) -> Recipe:
        return _judged_recipe(args, "reward", model, {"center_rewards": args.center_rewards_coefficient or 0.0})


def _judged_recipe(
    args: DPOConfig | KTOConfig | RewardConfig, method: str, model: Mapping[str, str], preference: dict[str, Any]
) -> Recipe:
    return shared_recipe(
        args,
        method=method,
        model=model,
        preference=preference,
        data={
            "shuffle": meaning_of(args, "train_sampling_strategy", SHUFFLES),
            "drop_last": args.dataloader_drop_last,
            "max_length": args.max_length,
        },
        run={
            "prompts_per_step": args.per_device_train_batch_size * args.world_size * args.gradient_accumulation_steps,
            "diagnostics": True,  # TRL logs the entropy and the mean logits
        },
    )


def _refuse_padded_batches(**functions: Any) -> None:
    if name := next((name for name, function in functions.items() if function), None):
        raise InputError(f"{name} is supported only by SFTTrainer: judged answers are never a padded batch")
