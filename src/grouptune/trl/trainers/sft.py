"""Defines `SFTTrainer`, which trains on given texts or chats."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import datasets
import numpy as np
from peft import PeftConfig
from transformers import BitsAndBytesConfig, TrainerCallback, TrainingArguments
from transformers.trainer_utils import PredictionOutput

from grouptune.core.errors import InputError
from grouptune.data.layouts.columns import IMAGE_COLUMNS
from grouptune.data.layouts.supervised import SupervisedExamples
from grouptune.data.layouts.token_rows import MASK_COLUMNS
from grouptune.data.sources.table import Table
from grouptune.methods.protocol import Evaluator
from grouptune.models.lora.adapters import Model
from grouptune.recipe.settings import Recipe
from grouptune.training.context import running
from grouptune.training.job import Job, make_codec
from grouptune.trl.configs.classes import SFTConfig
from grouptune.trl.configs.translate import Tables, sft_tables
from grouptune.trl.rows import token_rows as tokens
from grouptune.trl.rows.predictions import Predictor
from grouptune.trl.rows.tables import supervised_table, table_of
from grouptune.trl.run.models import set_up_tokens
from grouptune.trl.trainers.base import Arguments, Trainer


class SFTTrainer(Trainer):
    """Fine-tunes a model on given texts or chats, as TRL's `SFTTrainer` does."""

    _method, _config = "sft", SFTConfig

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
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: PeftConfig | None = None,
        formatting_func: Any = None,
        tokenizer: Any = None,
    ) -> None:
        self._set_up(locals())

    def _after_loading(self, given: Arguments) -> None:
        self._formatting_func, self.compute_metrics = given["formatting_func"], given["compute_metrics"]
        self.preprocess_logits_for_metrics = given["preprocess_logits_for_metrics"]
        set_up_tokens(self.model, self._tokenizer, self.args)
        if self.args.chat_template_path:
            self.processing_class.chat_template = self._tokenizer.chat_template  # a processor has its own
        filler = self._tokenizer.pad_token_id
        self._padding = tokens.PaddingCollator((self._tokenizer.eos_token_id or 0) if filler is None else filler)
        self.data_collator = given["data_collator"] or self._padding

    def _tables(self) -> Tables:
        return sft_tables(self.args)

    @running()
    def predict(
        self, test_dataset: Any, ignore_keys: list[str] | None = None, metric_key_prefix: str = "test"
    ) -> PredictionOutput:
        """Return the rows' padded logits, after any `preprocess_logits_for_metrics`, with their labels and metrics."""
        job = self._job("eval", table_of(test_dataset, "test_dataset"))
        predictor = replace(self._predictor(job), keeps_predictions=True)
        metrics, found = self._evaluated(job, predictor, metric_key_prefix), predictor.predictions
        return PredictionOutput(found and found.predictions, found and found.label_ids, metrics)

    def _evaluator(self, job: Job) -> Evaluator:
        return self._predictor(job) if self.compute_metrics and not self.args.prediction_loss_only else job.method

    def _predictor(self, job: Job) -> Predictor:
        if job.has_images:
            raise InputError("compute_metrics and predict are not supported for rows with images")
        examples = SupervisedExamples(job.tables["data.eval"], job.recipe.data, job.codec)
        rows = [row for _, row in tokens.token_rows(examples, job.method.longest_episode)]
        functions = self.compute_metrics, self.preprocess_logits_for_metrics
        return Predictor(job.method, rows, self.model, self._padding, self.args, *functions)

    def _recipe_and_table(self, table: Table) -> tuple[Recipe, Table]:
        rows: Iterable[tokens.TokenRow] | None
        if self.data_collator is self._padding:
            if (rows := self._recut(table)) is None:
                return self._as_it_comes(table)
        elif self._takes_raw_rows(table):
            rows = (tokens.collated(self.data_collator, row) for row in table)
        else:
            cut = self._recut(table) or (row for _, row in self._tokenized(table, self.args.max_length))
            columns = (tokens.as_columns(row) | {"attention_mask": [1] * row.shape[1]} for row in cut)
            rows = (tokens.collated(self.data_collator, row) for row in columns)
        return self._recipe(), tokens.table_of_token_rows(table.name, rows)

    def _as_it_comes(self, table: Table) -> tuple[Recipe, Table]:
        table, train_on = supervised_table(table, self.args, self._formatting_func)
        return self._recipe({"data": {"train_on": train_on}}), table

    def _tokenized(self, table: Table, max_length: int | None = None) -> Iterator[tuple[int, tokens.TokenRow]]:
        recipe, table = self._as_it_comes(table)
        examples = SupervisedExamples(table, recipe.data, make_codec(recipe, self._info), recipe.images)
        return tokens.token_rows(examples, max_length)

    def _recut(self, table: Table) -> list[tokens.TokenRow] | None:
        """Tokenize and cut the rows here if recipes lack the config's packing or truncation mode. Else return None."""
        args, is_training = self.args, table.name == "train_dataset"
        packs = args.packing if is_training or args.eval_packing is None else args.eval_packing
        is_usual = args.packing_strategy in ("bfd", "ffd") if packs else args.truncation_mode == "keep_start"
        if is_usual or not args.max_length:
            return None
        rows = [row for _, row in self._tokenized(table)]
        if not packs:
            return [row[:, -args.max_length :] for row in rows]
        if args.shuffle_dataset:
            rows = [rows[place] for place in np.random.default_rng(args.seed).permutation(len(rows))]
        return list((tokens.wrapped if args.packing_strategy == "wrapped" else tokens.split)(rows, args.max_length))

    def _takes_raw_rows(self, table: Table) -> bool:
        """Return True if TRL would pass the rows to the collator without tokenizing them."""
        options = self.args.dataset_kwargs if isinstance(self.args.dataset_kwargs, dict) else {}
        return bool(options.get("skip_prepare_dataset") or (len(table) and table[0].keys() & set(IMAGE_COLUMNS)))

    @running()
    def _as_shown(self, dataset: Any, name: str) -> Any:
        """Return the data set tokenized, with the columns `input_ids` and `labels` that a TRL script expects."""
        if isinstance(dataset, dict):
            return {key: self._as_shown(rows, name) for key, rows in dataset.items()}
        if not hasattr(dataset, "__len__") or self._takes_raw_rows(table := table_of(dataset, name)):
            return dataset
        if (recut := self._recut(table)) is not None:
            return datasets.Dataset.from_list([tokens.as_columns(row) for row in recut])
        found = list(self._tokenized(table, self.args.max_length))
        if not isinstance(dataset, datasets.Dataset) or dataset.format["type"]:
            return [{**table[index], **tokens.as_columns(row)} for index, row in found]
        replaced = {"input_ids", "labels", "attention_mask", *MASK_COLUMNS} & set(dataset.column_names)
        rows = dataset.select([index for index, _ in found], keep_in_memory=True)
        return rows.map(
            lambda _, place: tokens.as_columns(found[place][1]),
            with_indices=True,
            remove_columns=sorted(replaced),
            keep_in_memory=True,
            new_fingerprint=os.urandom(8).hex(),  # or it would hash all the tokens
        )
