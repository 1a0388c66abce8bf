"""Reads and checks a recipe's rows and builds its method, before any weights are loaded."""

import logging
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from operator import attrgetter
from typing import Any

from grouptune.core.episodes import Episode, Image
from grouptune.core.errors import InputError, suggestion
from grouptune.core.state import TrainerState
from grouptune.core.tasks import SOLE_TASK, TaskRow
from grouptune.data.chat.codec import Codec
from grouptune.data.layouts.examples import Examples
from grouptune.data.layouts.layout import first_plain_text
from grouptune.data.layouts.supervised import AnswerExamples
from grouptune.data.order import EndlessOrder, RowOrder
from grouptune.data.sources.generated import EndlessTable
from grouptune.data.sources.loading import load_tables
from grouptune.data.sources.row_hashes import pictures_digest
from grouptune.doctor.findings import CODES
from grouptune.engine.engine import TokenEngine
from grouptune.engine.parallel.workers import ALONE, Workers
from grouptune.engine.plan import EnginePlan
from grouptune.engine.startup.starting import load_engine
from grouptune.methods.distillation.teacher import end_tokens
from grouptune.models.loading.pretrained import FINGERPRINTER, ModelInfo, load_info
from grouptune.models.loading.vocabularies import require_same_tokens
from grouptune.models.lora.adapters import Model
from grouptune.recipe.method_keys import check_method_keys
from grouptune.recipe.settings import Recipe
from grouptune.rewards.registry import check_reward
from grouptune.rollouts.lookahead import Draws, Trades
from grouptune.rollouts.text import codec_for
from grouptune.runs.checkpoints import Checkpoint
from grouptune.runs.folder import PICTURES, model_source
from grouptune.runs.lineage import warn_of_changed_origins
from grouptune.training.method_setup import build_method
from grouptune.training.staleness import check_staleness
from grouptune.training.trained_rows import earlier_trained_rows

log = logging.getLogger(__name__)

TOOL_SAMPLE_ROWS = 32


def model_info(recipe: Recipe, name: str | None = None) -> ModelInfo:
    """Load the tokenizer and the config of the recipe's model, or of the model `name`, without its weights."""
    model = recipe.model
    name = name or model_source(model.name)
    warn_of_changed_origins(name, FINGERPRINTER)
    return load_info(
        name, model.chat_template, recipe.images.processor, model.trust_remote_code, revision=model.revision
    )


def second_model(recipe: Recipe) -> tuple[str, Any]:
    """Return the role of the recipe's frozen teacher or reference, and that model or its name, which may be None."""
    key = recipe.method_spec.second_model
    model = attrgetter(key)(recipe) if key else None
    return (key or "").rpartition(".")[2], model_source(model) if isinstance(model, str) else model


def make_codec(recipe: Recipe, info: ModelInfo) -> Codec:
    """Make the codec of the recipe's model. A student also gets its teacher's end tokens, which it learns to write."""
    if recipe.distillation.teacher is not None and recipe.distillation.stop_at_teacher_end:
        ends = end_tokens(second_model(recipe)[1], recipe.model.trust_remote_code)
        info = replace(info, stop_ids=info.stop_ids | ends)
    return codec_for(info, recipe.data.chat_template_kwargs, recipe.images.grid)


def check_names(recipe: Recipe) -> None:
    """Raise InputError for a key that the method does not read, an unknown reward or an unknown finding."""
    check_method_keys(recipe)
    for reward in recipe.rewards:
        check_reward(reward)
    if unknown := [code for code in recipe.run.stop_on if code not in CODES]:
        raise InputError(f"run.stop_on: there is no finding {unknown[0]!r}. {suggestion(unknown[0], CODES)}")


class Job:
    """Holds a recipe with its rows read, its tokenizer loaded and its method built, ready to be given an engine.

    Recipes, `check` and TRL scripts all set a run up by making one and calling `start_engine`. Making one refuses bad
    input early, since it needs no weights. With `for_training` off, only held-out rows are kept.
    """

    def __init__(
        self, recipe: Recipe, info: ModelInfo | None = None, for_training: bool = True, workers: Workers = ALONE
    ) -> None:
        check_names(recipe)
        self.workers, info = workers, info or model_info(recipe)
        self.recipe, self._info, data = recipe, info, recipe.data
        earlier = earlier_trained_rows(info.tokenizer.name_or_path) if recipe.has_held_out else {}
        self.tables = load_tables(recipe.data_request, for_training, earlier)
        self.is_endless = isinstance(self.tables.get("data.train"), EndlessTable)
        if self.is_endless and (data.balance or data.packing or not recipe.run.steps):
            raise InputError(
                "the rows of data.train have no end, so they need run.steps, and cannot be balanced or packed. "
                "Or take a fixed number of them, with data.train_rows."
            )
        self.has_held_out = "data.eval" in self.tables
        if recipe.run.keep_best and not self.has_held_out:
            raise InputError("run.keep_best needs held-out rows that the model is not trained on, and there are none")
        self.codec = make_codec(recipe, info)

        tables = [self.tables.get(key) for key in ("data.train", "data.eval")]
        self.method = build_method(recipe, self.codec, info, tables, workers)
        if for_training:
            check_staleness(recipe, self.method)
        task = self.method.setup.tasks[SOLE_TASK]
        self._examples: tuple[Examples | None, Examples | None] = task.train, task.held_out
        self.left_out = [line for examples in self._examples if examples for line in examples.left_out.describe()]
        for line in self.left_out:
            log.warning(line)
        self.has_images = any(examples and examples.has_images for examples in self._examples)  # all rows are read
        require_same_tokens(*second_model(recipe), recipe.model, info, self.has_images)
        if info.placeholders and not self.has_images and recipe.images.column is None:
            log.warning('No row has an image. Name their column in images.column, or set that to "" for text alone.')

    def start_engine(
        self, resume: Checkpoint | None = None, loaded: Model | None = None, shard: bool = False
    ) -> TokenEngine:
        """Start the engine on the recipe's model, or on a script's `loaded` one, with a resumed run's token budget."""
        plan = self.engine_plan()
        plan = replace(plan, token_budget=plan.token_budget or (resume.token_budget if resume else None))
        return load_engine(plan) if loaded is None else TokenEngine(plan, loaded, shard)

    def engine_plan(self, model_name: str | None = None) -> EnginePlan:
        """Describe the engine that this job needs, for the recipe's model or for the model `model_name`."""
        recipe, method = self.recipe, self.method
        return EnginePlan(
            model=recipe.model.changed(name=model_name or model_source(recipe.model.name)),
            info=replace(self._info, stop_ids=self.codec.stop_ids),
            adapter=recipe.adapter,
            optimizer=recipe.optimizer,
            images=recipe.images,
            workers=self.workers,
            seed=recipe.seed,
            samples=method.uses_sampler,
            has_images=self.has_images,
            is_classifier=recipe.method_spec.head == "score",
            longest_episode=method.longest_episode,
            vocabulary=method.vocabulary,
            router_aux_loss_coef=recipe.objective.router_aux_loss_coef,
            keeps_reference=method.uses_reference,
            needs_reference=not recipe.method_spec.needs_rewards,
            moves_reference=recipe.objective.reference_sync_every is not None,
            second_model=second_model(recipe)[1],
            activation_checkpointing=recipe.run.activation_checkpointing,
            token_budget=recipe.run.token_budget,
            shard=None if recipe.run.shard == "auto" else recipe.run.shard,
        )

    def digests(self) -> dict[str, str]:
        """Return a hash of each table's rows, or raise InputError if the workers have read different rows."""
        digests = self.workers.run_on_all(self._own_digests)[self.workers.rank]
        for key in self.tables:
            own = digests[key], digests.get(PICTURES + key)
            self.workers.require_same(own, f"rows in {key}", "all need the same data")
        return digests

    def _own_digests(self) -> dict[str, str]:
        digests = {key: table.digest() for key, table in self.tables.items()}
        if self.has_images:
            request = self.recipe.data_request
            digests |= {PICTURES + key: pictures_digest(table, request) for key, table in self.tables.items()}
        return digests

    def has_plain_prompts(self) -> bool:
        """Return True if the training prompts are bare text, without the chat template or a copy of its tokens."""
        if self.recipe.data.prompt or self.recipe.environment or self.recipe.agent or self.has_images:
            return False
        text = first_plain_text(self.tables["data.train"], self.recipe.data, self.recipe.method_spec.rows)
        return text is not None and self.codec.escape(text) == text

    def shared_tools(self) -> list[dict[str, Any]]:
        """Return the schemas of the tools that a sample of the training rows all offer, leaving out rows with none."""
        offers, rows = [], len(self.tables["data.train"])
        for row in range(0, rows, max(1, rows // TOOL_SAMPLE_ROWS)):
            with suppress(InputError):  # a row that training leaves out
                if self._examples[0] and (tools := self._examples[0].tools(row)):
                    offers.append(tools)
        return [tool for tool in offers[0] if all(tool in offer for offer in offers)] if offers else []

    def first_row_episodes(self) -> list[Episode]:
        """Return the episodes of the first usable training row, or none if the method samples its own."""
        if not isinstance(examples := self._examples[0], AnswerExamples):
            return []
        rows = (examples.episodes(row, self.method.longest_episode) for row in range(len(examples.table)))
        return next(filter(None, rows))

    def unread_columns(self) -> list[str]:
        """Return the columns of the training rows of which nothing reaches the model."""
        return self._examples[0].unread_columns() if self._examples[0] else []

    def draws(self, steps_taken: int) -> Iterator[list[Any]]:
        """Yield the next step's rows and then lists of spare ones, and switch to that step's image augmentation."""
        return ([TaskRow(SOLE_TASK, row) for row in rows] for rows in self.order.draws(self._start_draw(steps_taken)))

    def looking_ahead(self, trades: Trades) -> AbstractContextManager[None]:
        """Let sampling run ahead of the steps in this block, if the recipe allows any staleness."""
        rollouts, updates = self.method.setup.rollouts, self.method.updates
        if not (rollouts and self.recipe.sampling.max_staleness):
            return nullcontext()

        def rows(number: int) -> list[TaskRow]:
            return [TaskRow(SOLE_TASK, row) for row in self.order.rows(number)]

        count = math.ceil(self.steps / updates)
        per_epoch = count if self.recipe.data.train is None else self.order.steps_per_epoch  # seeds have no epochs
        return rollouts.looking_ahead(Draws(rows, count, per_epoch, updates), trades)

    def _start_draw(self, steps_taken: int) -> int:
        assert self._examples[0] is not None
        number = steps_taken // self.method.updates + 1  # the updates on one set of answers share it
        self._examples[0].augment_for(self.recipe.data_seed, number)
        return number

    def images_of(self, steps_taken: int, row: int) -> tuple[Image, ...]:
        """Return a training row's images, augmented as the next step will show them."""
        assert self._examples[0] is not None
        self._start_draw(steps_taken)
        if self.recipe.environment:
            return self._examples[0].opening(row, [{"role": "user", "content": ""}], ()).images
        return self._examples[0].prompt(row).images

    @cached_property
    def order(self) -> RowOrder | EndlessOrder:
        """Return the order in which the steps take the training rows."""
        data, rows, per_step = self.recipe.data, self.method.rows[SOLE_TASK], self.recipe.run.prompts_per_step
        if self.is_endless:
            return EndlessOrder(per_step, math.ceil(self.steps / self.method.updates), self.recipe.data_seed)
        if data.drop_last and len(rows) < per_step:
            raise InputError(f"a step takes {per_step} rows, and there are only {len(rows)}")
        classes = self.tables["data.train"].classes(data.balance) if data.balance else None
        return RowOrder(rows, per_step, self.recipe.data_seed, data.shuffle, classes, data.drop_last)

    @property
    def steps_per_epoch(self) -> int:
        return self.order.steps_per_epoch * self.method.updates

    @property
    def steps(self) -> int:
        """Return the number of optimizer steps in the whole run."""
        run = self.recipe.run
        if self.is_endless and run.steps:
            return run.steps
        # Computed even when run.steps is set, so that rows which cannot be ordered are refused before the folder is
        # made.
        by_epochs = math.ceil(round((run.epochs or 1) * self.steps_per_epoch, 9))
        return run.steps or by_epochs

    def fresh_state(self) -> TrainerState:
        """Return the state of a run that has taken no step, with the recipe's intervals."""
        run = self.recipe.run
        return TrainerState(
            max_steps=self.steps,
            num_train_epochs=math.ceil(self.steps / self.steps_per_epoch),
            train_batch_size=run.prompts_per_step,
            save_steps=self.steps_per_epoch if run.save_every == "epoch" else run.save_every,
            eval_steps=self.steps_per_epoch if run.eval_every == "epoch" else run.eval_every or self.steps,
            logging_steps=run.log_every,
        )
