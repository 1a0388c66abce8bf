"""A saved model that answers new rows, with the prompt template and the stop strings of its run."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from grouptune.core.episodes import Row
from grouptune.core.errors import InputError
from grouptune.core.fields import is_generated
from grouptune.core.image_settings import ImageSettings
from grouptune.core.state import TrainerState
from grouptune.data.layouts.columns import IMAGE_COLUMNS
from grouptune.data.layouts.examples import Examples
from grouptune.data.layouts.layout import first_plain_text, with_chats_split
from grouptune.data.layouts.template import Template
from grouptune.data.settings import DataSettings
from grouptune.data.sources.files import load_table
from grouptune.data.sources.loading import load_source
from grouptune.data.sources.table import Table
from grouptune.engine.parallel.workers import ALONE, Workers, launched_workers, propagating_failures
from grouptune.recipe.loading import override_key
from grouptune.recipe.settings import Recipe
from grouptune.rollouts.groups import Rollout
from grouptune.rollouts.sampled import IMAGE_ROWS_AT_ONCE
from grouptune.runs.checkpoints import newest_model
from grouptune.runs.lineage import run_of
from grouptune.runs.record import named_run
from grouptune.runs.samples import SAMPLES_FOLDER
from grouptune.training.job import Job
from grouptune.training.predictions import Record, records
from grouptune.training.run_context import running
from grouptune.training.saved_model import SavedModel, changed, find_model, holds_model

log = logging.getLogger(__name__)

# Answers are written as in evaluation, and a user who overrides the keys of training means these.
EVALUATION_KEYS = {
    "sampling.temperature": "sampling.eval_temperature",
    "sampling.group_size": "sampling.eval_group_size",
}
BATCHES_AT_ONCE = 8  # the sampler refills its batch within these, and an interrupt loses no more


class Writer:
    """The model of a run, a recipe or a model folder. It needs neither the run's data nor its rewards."""

    def __init__(self, source: str, overrides: Sequence[str]) -> None:
        overrides = [
            EVALUATION_KEYS.get(key := override_key(text), key) + text[text.index("=") :] for text in overrides
        ]
        self._model = _find(source, overrides)
        if self._model.is_untrained:
            raise InputError(
                f"{self._model.recipe.output_dir} holds no trained model. Train {source} first, or ask for its "
                f"starting model with model.name={self._model.recipe.model.name}"
            )
        self._trained, self.info = self._model.recipe, self._model.info()
        self.recipe = _writing_recipe(self._trained)

    @property
    def templates(self) -> list[tuple[str, Template]]:
        """The messages of `data.prompt`, each with its role."""
        prompt = self.recipe.data.prompt or []
        messages = [("user", prompt)] if isinstance(prompt, str) else [(item.role, item.content) for item in prompt]
        return [(role, Template(text, "data.prompt")) for role, text in messages]

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(column for _, template in self.templates for column in template.columns))

    @cached_property
    def reads_chats(self) -> bool:
        """False if the run's prompts were plain text, which the model goes on with, without a chat template."""
        if not self.info.tokenizer.chat_template or self.recipe.data.prompt or self.image_column:
            return bool(self.info.tokenizer.chat_template)
        if (run := run_of(self._trained.output_dir)) and run.has_plain_prompts:
            return False
        if (row := self._training_row) is None:
            log.info("The run's rows are not at hand, so its prompts are taken to have been chats.")
            return True
        kind = self._trained.method_spec.rows
        kind = "prompts" if kind == "answers" and "prompt" in row else kind  # a saved sample has no answer to train on
        table = load_table([row], wanted=("prompt", self._trained.data.text_column))
        with suppress(InputError):  # the file may have changed since
            return first_plain_text(table, self._trained.data, kind) is None
        return True

    @cached_property
    def image_column(self) -> str | None:
        if not self.info.processor or self.recipe.images.column is not None:
            return self.recipe.images.column or None
        row = self._training_row or {"image": self._trained.images.model_fields_set}
        return next((name for name in row if str(name).lower() in IMAGE_COLUMNS and row[name]), None)

    @cached_property
    def _training_row(self) -> Row | None:
        """A row in the form of those that the run trained on. No code of the user's is run to get it."""
        with suppress(OSError, ValueError, StopIteration):
            samples = next(Path(self._trained.output_dir, SAMPLES_FOLDER).glob("*.jsonl"))
            with samples.open(encoding="utf-8") as file:
                return json.loads(file.readline())
        with suppress(InputError):
            return (
                None if is_generated(self._trained.data.train) else load_source(self._trained.data_request, "train")[0]
            )
        return None

    def load(self, rows: Table, workers: Workers = ALONE, shows_images: bool = False) -> None:
        """Check the rows, and then load the weights. With `shows_images`, later rows may have some."""
        recipe = changed(self.recipe, data=changed(self.recipe.data, eval=rows))
        self._job = Job(recipe, self.info, for_training=False, workers=workers)
        self._job.has_images |= shows_images
        log.info(f"Loading {self._model.name}")
        self._engine = self._model.engine(self._job)

    def examples(self, table: Table, data: DataSettings, images: ImageSettings) -> Examples:
        return Examples(table, data, self._job.codec, images)

    def answer(self, examples: Examples, rows: Sequence[int], key: int | str = "eval") -> Rollout:
        """`key` decides the random draws. By default they are those of an evaluation."""
        rollouts = self._job.method.setup.rollouts
        assert rollouts is not None
        return rollouts.evaluate(self._engine, rows, TrainerState(), examples, key)

    def answer_file(self, file: Path) -> Iterator[Record]:
        """Yield a record for each answer to each of the file's rows, in order."""
        with running(), propagating_failures(workers := launched_workers(self.recipe.model.device)):
            recipe = changed(self.recipe, data=changed(self.recipe.data, eval=str(file.absolute())))
            given = load_source(recipe.data_request, "eval")
            table = self._as_prompts(given, is_lines=file.suffix.lower() == ".txt")
            self.load(table, workers)
            examples, sampling = self.examples(table, self.recipe.data, self.recipe.images), self.recipe.sampling
            at_once = max(1, BATCHES_AT_ONCE * sampling.batch_size // sampling.eval_group_size)
            at_once, rows = workers.count * (IMAGE_ROWS_AT_ONCE if self._job.has_images else at_once), range(len(table))
            for start in rows[::at_once]:
                for group in self.answer(examples, rows[start : start + at_once]).groups:
                    yield from records(given, group.saved)
                if len(rows) > at_once:
                    log.info(f"{min(start + at_once, len(rows)):,} of {len(rows):,} rows")

    def _as_prompts(self, table: Table, is_lines: bool) -> Table:
        """The rows in the form that the run's prompts had."""
        if is_lines and len(self.fields) <= 1:
            name, lines = next(iter(self.fields), "prompt"), table.decode
            table = replace(table, decode=lambda line: {name: lines(line)["text"]})
        if self.recipe.data.prompt or (self.recipe.environment and "prompt" not in table.columns):
            return table
        if self._trained.method_spec.rows == "answers" or "prompt" not in table.columns:
            table = with_chats_split(table, self.recipe.data)
        if isinstance(table[0].get("prompt"), str) and self.reads_chats:
            self.recipe = changed(self.recipe, data=changed(self.recipe.data, prompt="{prompt}"))
        return table


def _find(source: str, overrides: Sequence[str]) -> SavedModel:
    """As `find_model`, but `source` may also be a folder without a recipe, such as an export or a script's run."""
    folder = Path(os.path.realpath(source))
    lacks_recipe = os.path.isdir(folder) and not named_run(folder) and not named_run(folder.parent)
    name = lacks_recipe and (str(folder) if holds_model(folder) else newest_model(folder))
    if not name:
        return find_model(source, overrides, runnable=False)
    if "data.prompt" not in map(override_key, overrides):
        log.warning(f"{source} has no recipe, so there is no prompt template. data.prompt=... gives one.")
    bare = {"method": "sft", "output_dir": str(folder), "model": {}, "data": {"train": None}}
    return find_model(bare, [f"model.name={json.dumps(name, ensure_ascii=False)}", *overrides])


def _writing_recipe(recipe: Recipe) -> Recipe:
    """A GRPO recipe without rewards, with only those keys of `recipe` that decide how a row is read and answered."""
    kept = ("prompt", "chat_template_kwargs", "delimiter", "encoding", "eval_split", "layout", "ignore")
    data: dict[str, Any] = {key: getattr(recipe.data, key) for key in (*kept, "keep_summary_rows")} | {
        "eval_trained_rows": True
    }
    if recipe.samples_answers and recipe.data.cut_prompts:
        data |= {"cut_prompts": True, "max_length": recipe.data.max_length}
    shows_boxes = f"{{{recipe.images.boxes}}}" in str(recipe.data.prompt)
    return Recipe.model_construct(
        output_dir=recipe.output_dir,
        seed=recipe.seed,
        model=recipe.model,
        data=DataSettings.model_construct(**data),
        environment=recipe.environment,
        images=recipe.images if shows_boxes else changed(recipe.images, boxes=None),
        sampling=recipe.sampling,
    )
