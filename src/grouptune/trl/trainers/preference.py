"""Defines `DPOTrainer`, `KTOTrainer` and `RewardTrainer`, which learn from answers that someone has judged."""

import copy
from collections import defaultdict
from typing import Any

from peft import PeftConfig
from transformers import BitsAndBytesConfig, GenerationConfig, TrainerCallback, TrainingArguments

from grouptune.core.errors import InputError
from grouptune.data.sources.table import Table
from grouptune.methods.preference.dpo import check_dpo_losses
from grouptune.methods.preference.kto import kto_loss_name
from grouptune.models.loading.classifiers import is_classifier, with_trained_head
from grouptune.models.lora.adapters import Model, unwrap_model
from grouptune.recipe.settings import Recipe
from grouptune.trl.configs.classes import DPOConfig, KTOConfig, RewardConfig
from grouptune.trl.configs.translate import Tables, given_answer_tables, meaning_of
from grouptune.trl.rows.tables import labelled_table
from grouptune.trl.run.models import set_up_tokens
from grouptune.trl.trainers.base import Arguments, Trainer


class _ReferenceTrainer(Trainer):
    """Trains against `ref_model`, or else against the model as it was before this trainer first trained it."""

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
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: PeftConfig | None = None,
        tokenizer: Any = None,
    ) -> None:
        self._set_up(locals())

    def _before_loading(self, given: Arguments) -> None:
        _refuse_padded_batches(given)
        self.ref_model = given["ref_model"]
        if self.ref_model is self.model and not isinstance(self.model, str):
            raise InputError("ref_model is the model itself. Leave it out, and the reference is the starting model")


class DPOTrainer(_ReferenceTrainer):
    """Trains a model to prefer each row's `chosen` answer to its `rejected` one, as TRL's `DPOTrainer` does."""

    _method, _config = "dpo", DPOConfig

    def _before_loading(self, given: Arguments) -> None:
        super()._before_loading(given)
        check_dpo_losses(self._recipe().preference)

    def _tables(self) -> Tables:
        args, losses = self.args, defaultdict[str, float](float)
        meaning_of(args, "truncation_mode", {"keep_start": None})
        names = [args.loss_type] if isinstance(args.loss_type, str) else args.loss_type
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
        return given_answer_tables(args) | {"preference": preference}


class KTOTrainer(_ReferenceTrainer):
    """Trains a model on single answers that are labelled good or bad, as TRL's `KTOTrainer` does."""

    _method, _config = "kto", KTOConfig

    def _before_loading(self, given: Arguments) -> None:
        super()._before_loading(given)
        kto_loss_name((recipe := self._recipe()).preference, recipe.run.prompts_per_step)

    def _tables(self) -> Tables:
        preference = {name: getattr(self.args, name) for name in ("beta", "desirable_weight", "undesirable_weight")}
        preference |= {"loss": self.args.loss_type, "reference": self.ref_model}
        return given_answer_tables(self.args) | {"preference": preference}

    def _recipe_and_table(self, table: Table) -> tuple[Recipe, Table]:
        # Rows are often sorted by their label, and TRL shuffles all but streamed ones.
        is_shuffled = table.name == "train_dataset" and hasattr(self.train_dataset, "__len__")
        return self._recipe(), labelled_table(table, self.args.seed if is_shuffled else None)


class RewardTrainer(Trainer):
    """Trains a classifier to score `chosen` answers above `rejected` ones, as TRL's `RewardTrainer` does."""

    _method, _config = "reward", RewardConfig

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
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: PeftConfig | None = None,
        tokenizer: Any = None,
    ) -> None:
        self._set_up(locals())

    def _before_loading(self, given: Arguments) -> None:
        _refuse_padded_batches(given)
        given["peft_config"] = given["peft_config"] and with_trained_head(copy.deepcopy(given["peft_config"]))
        if not isinstance(self.model, Model):
            options = self.args.model_init_kwargs
            self.args.model_init_kwargs = (options if isinstance(options, dict) else {}) | {"num_labels": 1}
        elif not is_classifier(unwrap_model(self.model)):
            raise InputError("a reward model is loaded with AutoModelForSequenceClassification, and num_labels=1")

    def _after_loading(self, given: Arguments) -> None:
        # A classifier has no generation config, and the loop reads the stop tokens from it.
        unwrap_model(self.model).generation_config = GenerationConfig()
        set_up_tokens(self.model, self._tokenizer, self.args)

    def _tables(self) -> Tables:
        preference = {"center_rewards": self.args.center_rewards_coefficient or 0.0}
        return given_answer_tables(self.args) | {"preference": preference}


def _refuse_padded_batches(given: Arguments) -> None:
    if name := next(filter(given.get, ("data_collator", "compute_metrics")), None):
        raise InputError(f"{name} is supported only by SFTTrainer, since this trainer never makes a padded batch")
