"""Reads the rows of a recipe's tasks, and prepares each task for the method."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from grouptune.backends.choice import choose_device
from grouptune.core.episodes import Episode, Image
from grouptune.core.errors import InputError
from grouptune.core.tasks import naming_task
from grouptune.data.chat.codec import Codec
from grouptune.data.layouts.examples import Examples
from grouptune.data.layouts.layout import first_plain_text, with_chats_split
from grouptune.data.layouts.preferences import MarkedExamples, RankedExamples, RewardExamples
from grouptune.data.layouts.supervised import AnswerExamples, SupervisedExamples
from grouptune.data.order import EndlessOrder, RowOrder
from grouptune.data.sources.generated import EndlessTable
from grouptune.data.sources.loading import load_tables, without_trained_rows
from grouptune.data.sources.row_hashes import RowHashes, hash_rows
from grouptune.data.sources.table import Table
from grouptune.engine.parallel.workers import Workers
from grouptune.methods.protocol import TaskSetup
from grouptune.models.loading.pretrained import ModelInfo
from grouptune.recipe.settings import Recipe
from grouptune.rollouts.tasks import Task
from grouptune.usercode.calling import Importer

log = logging.getLogger(__name__)

READERS = {"prompts": Examples, "answers": SupervisedExamples, "rankings": RankedExamples, "labels": MarkedExamples}
TOOL_SAMPLE_ROWS = 32

Tables = dict[str, Table]  # under "data.train" and "data.eval"


def load_task_tables(
    recipes: Mapping[str, Recipe], for_training: bool, earlier: Mapping[str, RowHashes]
) -> dict[str, Tables]:
    """Return each task's checked rows. A held-out row is dropped if any task or any `earlier` run trains on it.

    With `for_training` off, a task that is then left without held-out rows is dropped too.
    """
    tables, trained = {}, {}
    for name, recipe in recipes.items():
        with naming_task(name):
            tables[name] = load_tables(recipe.data_request, for_training, earlier)
        train = tables[name].get("data.train")
        if len(recipes) > 1 and train and not isinstance(train, EndlessTable):
            trained[name] = train
    for name, own in tables.items():
        if held_out := own.pop("data.eval", None):
            hashes = {
                task: hash_rows(rows, recipes[task].data_request) for task, rows in trained.items() if task != name
            }
            others = {f"the task {task!r}": found for task, found in hashes.items() if found}
            if held_out := without_trained_rows(held_out, None, others, recipes[name].data_request):
                own["data.eval"] = held_out
    if not any(tables.values()):
        raise InputError("there are no held-out rows that the model was not trained on, so there is nothing to score")
    return {name: own for name, own in tables.items() if own}


class TaskJob:
    """Holds one task of a job: its own recipe, its rows, and the `setup` that the method is given for it."""

    def __init__(
        self,
        name: str,
        share: float,
        recipe: Recipe,
        tables: Tables,
        codec: Codec,
        info: ModelInfo,
        workers: Workers,
        importer: Importer,
    ) -> None:
        self.recipe, self.tables, self.codec = recipe, tables, codec
        spec, data = recipe.method_spec, recipe.data
        self.is_endless = isinstance(tables.get("data.train"), EndlessTable)
        if self.is_endless and (data.balance or data.packing or not recipe.run.steps):
            raise InputError(
                "the rows of data.train have no end, so they need run.steps, and cannot be balanced or packed. "
                "Or take a fixed number of them, with data.train_rows."
            )
        reader = RewardExamples if spec.head == "score" else READERS[spec.rows]
        self.train, self.held_out = (
            reader(table, data, codec, recipe.images) if table else None
            for table in map(tables.get, ("data.train", "data.eval"))
        )
        prompts = (self.train, self.held_out) if spec.samples else (None, self._questions(name))
        sampled = None
        if any(prompts):
            sampled = Task(
                *prompts,
                name=name,
                codec=codec,
                info=info,
                sampling=recipe.sampling,
                rewards=recipe.rewards,
                environment=recipe.environment,
                agent=recipe.agent_settings,
                max_prompt_length=data.max_length if spec.samples else None,
                seed=recipe.seed,
                device=choose_device(recipe.model.device),
                workers=workers,
                importer=importer,
            )
        self.setup = TaskSetup(
            name=name,
            share=share,
            train=self.train,
            held_out=self.held_out,
            sampled=sampled,
            rows_recur=data.train is not None and not self.is_endless,
            max_length=min(filter(None, (data.max_length, info.context_length)), default=None),
            pack_length=data.max_length if data.packing else None,
        )

    @property
    def has_images(self) -> bool:
        """Whether any of the rows that have been read has a picture."""
        return any(examples and examples.has_images for examples in (self.train, self.held_out))

    @property
    def has_turns(self) -> bool:
        """Whether an environment, tools or an agent take part in the task's episodes."""
        return self.setup.sampled is not None and self.setup.sampled.has_turns

    @property
    def may_have_missed_images(self) -> bool:
        """Whether no picture will reach the model, although the recipe does not say that the rows have none."""
        return not self.has_images and not self.has_turns and self.recipe.images.column is None

    def left_out(self) -> list[str]:
        """Return a sentence for each part of the rows that does not reach the model."""
        return [line for examples in (self.train, self.held_out) if examples for line in examples.left_out.describe()]

    def has_plain_prompts(self) -> bool:
        """Return True if the training prompts are bare text, without the chat template or a copy of its tokens."""
        if self.recipe.data.prompt or self.has_turns or self.has_images:
            return False
        text = first_plain_text(self.tables["data.train"], self.recipe.data, self.recipe.method_spec.rows)
        return text is not None and self.codec.escape(text) == text

    def offered_tools(self) -> list[Sequence[dict[str, Any]]]:
        """Return the schemas of the tools that each of a sample of the training rows offers, if it has any."""
        offers, rows = [], len(self.tables["data.train"])
        for row in range(0, rows, max(1, rows // TOOL_SAMPLE_ROWS)):
            with suppress(InputError):  # a row that training leaves out
                if self.train and (tools := self.train.tools(row)):
                    offers.append(tools)
        return offers

    def first_row_episodes(self) -> list[Episode]:
        """Return the episodes of the first usable training row, or none if the method samples its own."""
        if not isinstance(examples := self.train, AnswerExamples):
            return []
        rows = (examples.episodes(row, self.setup.max_length) for row in range(len(examples.table)))
        return next(filter(None, rows))

    def images_of(self, row: int) -> tuple[Image, ...]:
        """Return a training row's images, with the present step's augmentation."""
        assert self.train is not None
        if self.has_turns:
            return self.train.opening(row, [{"role": "user", "content": ""}], ()).images
        return self.train.prompt(row).images

    def order(self, rows: Sequence[int], draws: int) -> RowOrder | EndlessOrder:
        """Return the order in which the task's usable `rows` are taken. An endless task's epoch is all `draws`."""
        data, per_step, seed = self.recipe.data, self.recipe.run.prompts_per_step, self.recipe.data_seed
        if self.is_endless:
            return EndlessOrder(per_step, draws, seed)
        if data.drop_last and len(rows) < per_step:
            raise InputError(f"a step takes {per_step} rows, and there are only {len(rows)}")
        classes = self.tables["data.train"].classes(data.balance) if data.balance else None
        return RowOrder(rows, per_step, seed, data.shuffle, classes, data.drop_last)

    def _questions(self, name: str) -> Examples | None:
        """Return the held-out rows as prompts to sample answers for, or None without such rows or rewards."""
        recipe, held_out = self.recipe, self.tables.get("data.eval")
        if recipe.rewards and not recipe.has_held_out:
            whose = f"The rewards of the task {name!r}" if name else "The recipe's rewards"
            log.warning(f"{whose} will score nothing, because there are no held-out rows.")
        if not (recipe.rewards and held_out):
            return None
        data = recipe.data.changed(max_length=None, cut_prompts=False)  # a prompt is read whole
        return Examples(with_chats_split(held_out, data), data, self.codec, recipe.images)
