"""Reads and checks a recipe's rows and builds its method, before any weights are loaded."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from operator import attrgetter
from typing import Any

from grouptune.core.episodes import Image
from grouptune.core.errors import InputError, suggestion
from grouptune.core.state import TrainerState
from grouptune.core.tasks import SOLE_TASK, TaskRow, naming_task, task_setting
from grouptune.data.chat.codec import Codec
from grouptune.data.order import MixedOrder, TaskOrder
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
from grouptune.training.task_job import TaskJob, load_task_tables
from grouptune.training.trained_rows import earlier_trained_rows
from grouptune.usercode.calling import Importer

log = logging.getLogger(__name__)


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
    for name, task in recipe.by_task.items():
        with naming_task(name):
            for reward in task.rewards:
                check_reward(reward)
    if unknown := [code for code in recipe.run.stop_on if code not in CODES]:
        raise InputError(f"run.stop_on: there is no finding {unknown[0]!r}. {suggestion(unknown[0], CODES)}")


class Job:
    """Holds a recipe with its rows read, its tokenizer loaded and its method built, ready to be given an engine.

    Recipes, `check` and TRL scripts all set a run up by making one and calling `start_engine`. Making one refuses bad
    input early, since it needs no weights. With `for_training` off, only held-out rows and their tasks are kept.
    Rows that the model or one of its `rivals` in a comparison was trained on are not held out.
    """

    def __init__(
        self,
        recipe: Recipe,
        info: ModelInfo | None = None,
        for_training: bool = True,
        workers: Workers = ALONE,
        rivals: Sequence[str] = (),
    ) -> None:
        check_names(recipe)
        self.workers, info = workers, info or model_info(recipe)
        self.recipe, self._info = recipe, info
        self.tasks = self._read_tasks(for_training, rivals)
        # Under "data.train" and "data.eval" or, in a mixture, "tasks.NAME.data.train" and so on.
        self.tables = {
            task_setting(name, key): rows for name, task in self.tasks.items() for key, rows in task.tables.items()
        }
        self.has_held_out = any(task.held_out for task in self.tasks.values())
        if recipe.run.keep_best and not self.has_held_out:
            raise InputError("run.keep_best needs held-out rows that the model is not trained on, and there are none")
        self.codec = next(iter(self.tasks.values())).codec  # the others differ only in the chat template's variables
        self.method = build_method(recipe, [task.setup for task in self.tasks.values()], self.codec, workers)
        if for_training:
            check_staleness(recipe, self.method)
        for line in (line for task in self.tasks.values() for line in task.left_out()):
            log.warning(line)
        self.has_images = any(task.has_images for task in self.tasks.values())  # all rows are read
        require_same_tokens(*second_model(recipe), recipe.model, info, self.has_images)
        if info.placeholders and all(task.may_have_missed_images for task in self.tasks.values()):
            log.warning('No row has an image. Name their column in images.column, or set that to "" for text alone.')

    def _read_tasks(self, for_training: bool, rivals: Sequence[str]) -> dict[str, TaskJob]:
        recipe, info, importer, tasks = self.recipe, self._info, Importer(), {}
        recipes = {name: own for name, own in recipe.by_task.items() if for_training or own.has_held_out}
        models = [*rivals, info.tokenizer.name_or_path] if recipe.has_held_out else []
        earlier = {run: rows for model in models for run, rows in earlier_trained_rows(model).items()}
        weights = {task.name: task.weight for task in recipe.tasks} or {SOLE_TASK: 1.0}
        for name, tables in load_task_tables(recipes, for_training, earlier).items():
            with naming_task(name):
                own, share = recipes[name], weights[name] / sum(weights.values())
                tasks[name] = TaskJob(name, share, own, tables, make_codec(own, info), info, self.workers, importer)
        return tasks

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
        for name, task in self.tasks.items() if self.has_images else ():
            for key, table in task.tables.items():
                digests[PICTURES + task_setting(name, key)] = pictures_digest(table, task.recipe.data_request)
        return digests

    def describe_rows(self) -> str:
        """Say in a few words what the run trains on, such as "1,000 rows"."""
        counts = {name: f"{len(self.method.rows[name]):,} rows" for name in self.tasks}
        for name, task in self.tasks.items():
            if not task.setup.rows_recur:
                counts[name] = "generated rows" if task.is_endless else "an environment"
        shares = (f"{name} ({task.setup.share:.0%}, {counts[name]})" for name, task in self.tasks.items())
        return counts.get(SOLE_TASK) or ", ".join(shares)

    def has_plain_prompts(self) -> bool:
        """Return True if all training prompts are bare text, without the chat template or a copy of its tokens."""
        return all(task.has_plain_prompts() for task in self.tasks.values())

    def shared_tools(self) -> list[dict[str, Any]]:
        """Return the schemas of the tools that a sample of the training rows all offer, leaving out rows with none."""
        offers = [offer for task in self.tasks.values() for offer in task.offered_tools()]
        return [tool for tool in offers[0] if all(tool in offer for offer in offers)] if offers else []

    def draws(self, steps_taken: int) -> Iterator[list[TaskRow]]:
        """Yield the next step's rows and then lists of spare ones, and switch to that step's image augmentation."""
        return self.order.draws(self._start_draw(steps_taken))

    def looking_ahead(self, trades: Trades) -> AbstractContextManager[None]:
        """Let sampling run ahead of the steps in this block, if the recipe allows any staleness."""
        rollouts, updates = self.method.setup.rollouts, self.method.updates
        if not (rollouts and self.recipe.sampling.max_staleness):
            return nullcontext()
        count = math.ceil(self.steps / updates)
        has_epochs = all(task.setup.rows_recur for task in self.tasks.values())
        draws = Draws(self.order.rows, count, self.order.steps_per_epoch if has_epochs else count, updates)
        return rollouts.looking_ahead(draws, trades)

    def _start_draw(self, steps_taken: int) -> int:
        number = steps_taken // self.method.updates + 1  # the updates on one set of answers share it
        for task in self.tasks.values():
            assert task.train is not None
            task.train.augment_for(task.recipe.data_seed, number)
        return number

    def images_of(self, steps_taken: int, task: str, row: int) -> tuple[Image, ...]:
        """Return a training row's images, augmented as the next step will show them."""
        self._start_draw(steps_taken)
        return self.tasks[task].images_of(row)

    @cached_property
    def order(self) -> TaskOrder:
        """Return the order in which the steps take the training rows.

        A mixture's epoch has as many rows as its tasks together. If the rows of any task have no end, it is the run.
        """
        rows, per_step = self.method.rows, self.recipe.run.prompts_per_step
        draws = math.ceil((self.recipe.run.steps or 0) / self.method.updates)
        orders = {name: task.order(rows[name], draws) for name, task in self.tasks.items()}
        if SOLE_TASK in orders:
            return TaskOrder(orders, orders[SOLE_TASK].steps_per_epoch)
        if all(task.setup.rows_recur for task in self.tasks.values()):
            draws = math.ceil(sum(map(len, rows.values())) / per_step)
        weights = {task.name: task.weight for task in self.recipe.tasks}
        seeds = (task.data.seed for task in self.recipe.tasks if task.data.seed is not None)
        return MixedOrder(orders, weights, per_step, draws, next(seeds, self.recipe.seed))

    def steps_per_pass(self, task: TaskJob) -> int:
        """Return the number of optimizer steps in which a task's rows are all drawn once."""
        if len(self.tasks) == 1 or task.is_endless:
            return self.steps_per_epoch
        per_step = task.setup.share * self.recipe.run.prompts_per_step
        return math.ceil(len(self.method.rows[task.setup.name]) / per_step) * self.method.updates

    @property
    def steps_per_epoch(self) -> int:
        return self.order.steps_per_epoch * self.method.updates

    @property
    def steps(self) -> int:
        """Return the number of optimizer steps in the whole run."""
        run = self.recipe.run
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
