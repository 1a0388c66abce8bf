"""Answers new rows with a saved model, using the prompt template and the stop strings of its run."""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from grouptune.backends.choice import choose_device
from grouptune.core.episodes import Row
from grouptune.core.errors import InputError
from grouptune.core.fields import is_generated
from grouptune.core.state import TrainerState
from grouptune.core.tasks import SOLE_TASK
from grouptune.data.layouts.columns import IMAGE_COLUMNS
from grouptune.data.layouts.examples import Examples
from grouptune.data.layouts.layout import first_plain_text, with_chats_split
from grouptune.data.layouts.template import template_fields
from grouptune.data.settings import DataRequest, DataSettings
from grouptune.data.sources.files import load_table
from grouptune.data.sources.loading import load_source, load_tables
from grouptune.data.sources.table import Table
from grouptune.engine.engine import TokenEngine
from grouptune.engine.parallel.workers import ALONE, Workers
from grouptune.engine.plan import EnginePlan
from grouptune.engine.startup.starting import load_frozen_engine
from grouptune.recipe.loading import RecipeSource, override_key
from grouptune.recipe.settings import Recipe
from grouptune.rollouts.groups import Rollout
from grouptune.rollouts.sampled import IMAGE_ROWS_AT_ONCE, Rollouts
from grouptune.rollouts.tasks import HELD_OUT, Task
from grouptune.rollouts.text import codec_for
from grouptune.runs.checkpoints import newest_model
from grouptune.runs.lineage import run_of
from grouptune.runs.record import named_run
from grouptune.runs.samples import SAMPLES_FOLDER
from grouptune.training.context import on_workers, running
from grouptune.training.inference.predictions import Record, records
from grouptune.training.inference.saved_model import SavedModel, find_model, holds_model
from grouptune.usercode.calling import Importer

log = logging.getLogger(__name__)

# Generation uses the evaluation settings, so an override of a training key is applied to its counterpart.
EVALUATION_KEYS = {
    "sampling.temperature": "sampling.eval_temperature",
    "sampling.group_size": "sampling.eval_group_size",
}
READING_KEYS = ("prompt", "chat_template_kwargs", "delimiter", "encoding", "eval_split", "layout", "ignore")
BATCHES_AT_ONCE = 8  # more keep the sampler's batch fuller, and fewer lose less to an interrupt

Rows = str | os.PathLike[str] | Sequence[Any]  # a file, or a list of rows, texts or chats


class Answerer:
    """Answers new rows with a saved model, prompted as in its run. It needs neither the run's rows nor its rewards.

    The constructor loads no weights. A caller may replace its settings, and then calls `load` and `answer`.
    A server, whose clients write the prompts, turns `writes_prompts` off and calls `start_engine`.
    """

    @running()
    def __init__(self, source: RecipeSource, overrides: Sequence[str], writes_prompts: bool = True) -> None:
        renamed = [
            EVALUATION_KEYS.get(key := override_key(text), key) + "".join(text.partition("=")[1:]) for text in overrides
        ]
        found = _find(source, renamed, writes_prompts)
        self._task_name = next(iter(found.recipe.by_task))
        recipe = self.recipe = _task_to_answer(found.recipe, writes_prompts)
        self.model = recipe.model.changed(name=found.name)
        if found.is_untrained:
            raise InputError(
                f"{recipe.output_dir} holds no trained model. Train it first, or ask for its starting model with "
                f"model.name={recipe.model.name}"
            )
        keys = [*READING_KEYS, "keep_summary_rows"]
        keys += ["cut_prompts", "max_length"] if recipe.method_spec.samples and recipe.data.cut_prompts else []
        self.data = DataSettings().changed(**{key: getattr(recipe.data, key) for key in keys})
        shows_boxes = recipe.images.boxes in template_fields(self.data)
        self.images = recipe.images if shows_boxes else recipe.images.changed(boxes=None)
        self.sampling, self.environment, self.info = recipe.sampling, recipe.environment, found.info()
        self.agent = recipe.agent_settings
        self.codec = codec_for(self.info, self.data.chat_template_kwargs, self.images.grid)

    @cached_property
    def reads_chats(self) -> bool:
        """Return False if the run's prompts were plain text, which the model continued without a chat template."""
        if not self.codec.has_chat_template or self.data.prompt or self.image_column:
            return self.codec.has_chat_template
        if (run := run_of(self.recipe.output_dir)) and run.has_plain_prompts:
            return False
        if (row := self._training_row) is None:
            log.info("The run's rows are not at hand, so its prompts are taken to have been chats.")
            return True
        kind = self.recipe.method_spec.rows
        kind = "prompts" if kind == "answers" and "prompt" in row else kind  # a saved sample has no answer to train on
        table = load_table([row], wanted=("prompt", self.recipe.data.text_column))
        with suppress(InputError):  # the file may have changed since
            return first_plain_text(table, self.recipe.data, kind) is None
        return True

    @cached_property
    def image_column(self) -> str | None:
        """Return the column in which the run's rows had their images, or None if they had none."""
        if not self.info.processor or self.recipe.images.column is not None:
            return self.recipe.images.column or None
        row = self._training_row or {"image": self.recipe.images.model_fields_set}
        return next((name for name in row if str(name).lower() in IMAGE_COLUMNS and row[name]), None)

    @property
    def may_have_seen_images(self) -> bool:
        """Whether the run had pictures in its rows, or could have had some from a later turn or another task."""
        return bool(self.image_column or self.agent or self.environment or self._task_name != SOLE_TASK)

    @cached_property
    def _training_row(self) -> Row | None:
        """Return a row in the form that the run trained on, if one can be had without running the user's code."""
        with suppress(OSError, ValueError, StopIteration):
            samples = next(Path(self.recipe.output_dir, SAMPLES_FOLDER).glob("*.jsonl"))
            with samples.open(encoding="utf-8") as file:
                return next(row for row in map(json.loads, file) if row.get("task", SOLE_TASK) == self._task_name)
        with suppress(InputError):
            return None if is_generated(self.recipe.data.train) else load_source(self.recipe.data_request, "train")[0]
        return None

    def load(self, examples: Examples, workers: Workers = ALONE, expects_images: bool = False) -> None:
        """Check every row of `examples`, and then load the weights. Set `expects_images` if later rows have any."""
        self._task = Task(
            None,
            examples,
            codec=self.codec,
            info=self.info,
            sampling=self.sampling,
            rewards=[],
            environment=self.environment,
            agent=self.agent,
            max_prompt_length=self.data.max_length,
            seed=self.recipe.seed,
            device=choose_device(self.model.device),
            workers=workers,
            importer=Importer(),
        )
        for line in examples.left_out.describe():
            log.warning(line)
        longest = self._task.longest_prompt + self.sampling.max_tokens
        self._engine = self.start_engine(examples.has_images or expects_images, longest, workers)

    def start_engine(self, has_images: bool, longest_episode: int = 0, workers: Workers = ALONE) -> TokenEngine:
        """Load the weights, and return an engine that samples from them."""
        log.info(f"Loading {self.model.name}")
        plan = EnginePlan(
            model=self.model,
            info=replace(self.info, stop_ids=self.codec.stop_ids),
            images=self.images,
            workers=workers,
            has_images=has_images,
            longest_episode=longest_episode,
            vocabulary=max(self.codec.tokenizer.get_vocab().values()) + 1,
        )
        return load_frozen_engine(plan)

    def answer(self, examples: Examples, rows: Sequence[int], key: int | str = HELD_OUT) -> Rollout:
        """Answer some rows of `examples`. `key` decides the random draws, which by default are an evaluation's."""
        return Rollouts([self._task]).evaluate(self._engine, self._task, rows, TrainerState(), examples, key)

    def answer_all(self, rows: Rows) -> Iterator[Record]:
        """Yield a record for each answer to each row of a file or a list, in order."""
        with on_workers(self.recipe) as workers:
            given, table = self._read(rows)
            self.load(examples := Examples(table, self.data, self.codec, self.images), workers)
            at_once = max(1, BATCHES_AT_ONCE * self.sampling.batch_size // self.sampling.eval_group_size)
            at_once, count = workers.count * (IMAGE_ROWS_AT_ONCE if examples.has_images else at_once), len(table)
            for start in range(0, count, at_once):
                for group in self.answer(examples, range(count)[start : start + at_once]).groups:
                    yield from records(given, group.saved)
                if count > at_once:
                    log.info(f"{min(start + at_once, count):,} of {count:,} rows")

    def _read(self, rows: Rows) -> tuple[Table, Table]:
        """Read the rows, and return two tables: one as given, and one checked and in the form of the run's prompts."""
        fields = template_fields(self.data)
        only_field = "prompt" if len(fields) != 1 else fields[0]
        if isinstance(rows, str | os.PathLike):
            given = table = load_source(self._request(os.path.abspath(rows)), "eval")
            if Path(rows).suffix.lower() == ".txt" and len(fields) <= 1:
                table = replace(given, decode=lambda line: {only_field: given.decode(line)["text"]})
        else:
            listed = [row if isinstance(row, Mapping) else {only_field: row} for row in rows]
            given = table = load_source(self._request(listed), "eval")
        if not (self.data.prompt or self.agent) and (not self.environment or "prompt" in table.columns):
            if self.recipe.method_spec.rows == "answers" or "prompt" not in table.columns:
                table = with_chats_split(table, self.data)
            if isinstance(table[0].get("prompt"), str) and self.reads_chats:
                self.data = self.data.changed(prompt="{prompt}")
        return given, load_tables(self._request(table), False, {})["data.eval"]

    def _request(self, rows: Any) -> DataRequest:
        data, has_environment = (
            self.data.changed(eval=rows),
            bool(self.agent or (self.environment and self.environment.use)),
        )
        return DataRequest(data, self.images, self.recipe.seed, "prompts", has_environment=has_environment)


def _task_to_answer(recipe: Recipe, writes_prompts: bool) -> Recipe:
    """Return the recipe of the task by which to prompt the model. Tasks that all prompt alike need no choice."""

    def prompting(task: Recipe) -> list[Any]:
        reading = [getattr(task.data, key) for key in (*READING_KEYS, "cut_prompts")]
        return [*reading, task.sampling.model_dump(), task.images.model_dump(), task.environment, task.agent]

    first, *others = recipe.by_task.values()
    if all(prompting(other) == prompting(first) for other in others):
        return first
    return recipe.only_task() if writes_prompts else _for_all_tasks(recipe)


def _for_all_tasks(recipe: Recipe) -> Recipe:
    """Return a recipe without [[tasks]] by which a server can answer the clients of any of a mixture's tasks."""
    tasks = recipe.by_task.values()
    own, *rest = (task.data.chat_template_kwargs for task in tasks)
    shared = {name: value for name, value in own.items() if all(kwargs.get(name) == value for kwargs in rest)}
    longest = max(tasks, key=lambda task: task.sampling.max_tokens)
    with_format = (task for task in tasks if (player := task.agent or task.environment) and player.response_template)
    base = next(with_format, next(iter(tasks)))
    return base.changed(
        data=base.data.changed(chat_template_kwargs=shared),
        sampling=longest.sampling.changed(stop=recipe.sampling.stop),
    )


def _find(source: RecipeSource, overrides: Sequence[str], wants_template: bool) -> SavedModel:
    """Find the model of a recipe or a run, or else the one in a folder without a recipe, such as an export."""
    folder = None if isinstance(source, Mapping) else Path(os.path.realpath(source))
    if not folder or not os.path.isdir(folder) or named_run(folder) or named_run(folder.parent):
        return find_model(source, overrides, runnable=False)
    if not (name := str(folder) if holds_model(folder) else newest_model(folder)):
        raise InputError(f"{source} holds neither a run nor a model")
    if wants_template and "data.prompt" not in map(override_key, overrides):
        log.warning(f"{source} has no recipe, so there is no prompt template. data.prompt=... gives one.")
    defaults = {"method": "sft", "output_dir": str(folder), "data": {"train": None}}  # for the overrides to change
    return find_model(defaults, [f"model.name={json.dumps(name, ensure_ascii=False)}", *overrides])
