"""Build a recipe's method from its declaration, and hand it the rows and the tables that it reads."""

import logging
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

from grouptune.backends.choice import choose_device
from grouptune.core.errors import InputError
from grouptune.core.tasks import SOLE_TASK
from grouptune.data.chat.codec import Codec
from grouptune.data.layouts.examples import Examples
from grouptune.data.layouts.layout import with_chats_split
from grouptune.data.layouts.preferences import MarkedExamples, RankedExamples, RewardExamples
from grouptune.data.layouts.supervised import SupervisedExamples
from grouptune.data.sources.generated import EndlessTable
from grouptune.data.sources.table import Table
from grouptune.engine.parallel.workers import Workers
from grouptune.methods.protocol import Method, Setup, TaskSetup
from grouptune.models.loading.pretrained import ModelInfo
from grouptune.recipe.settings import Recipe
from grouptune.rollouts.sampled import Rollouts
from grouptune.rollouts.tasks import Task
from grouptune.usercode.calling import Importer

log = logging.getLogger(__name__)

READERS = {"prompts": Examples, "answers": SupervisedExamples, "rankings": RankedExamples, "labels": MarkedExamples}


def build_method(
    recipe: Recipe, codec: Codec, info: ModelInfo, tables: Sequence[Table | None], workers: Workers
) -> Method[Any]:
    """Make the recipe's method for `tables`, which are the training and the held-out rows. Every row is checked."""
    spec, data = recipe.method_spec, recipe.data
    reader = RewardExamples if spec.head == "score" else READERS[spec.rows]
    train, held_out = (reader(table, data, codec, recipe.images) if table else None for table in tables)
    prompts = (train, held_out) if spec.samples else (None, _questions(recipe, codec, tables[1]))
    sampled = None
    if any(prompts):
        sampled = Task(
            *prompts,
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
            importer=Importer(),
        )
    task = TaskSetup(
        name=SOLE_TASK,
        share=1.0,
        train=train,
        held_out=held_out,
        sampled=sampled,
        rows_recur=data.train is not None and not isinstance(tables[0], EndlessTable),
        max_length=min(filter(None, (data.max_length, info.context_length)), default=None),
        pack_length=data.max_length if data.packing else None,
    )
    setup = Setup(
        tasks={task.name: task},
        rollouts=Rollouts([sampled]) if sampled else None,
        workers=workers,
        rows_per_step=recipe.run.prompts_per_step,
        temperature=recipe.sampling.temperature,
        tokenizer_size=max(codec.tokenizer.get_vocab().values()) + 1,
        diagnostics=recipe.run.diagnostics,
        baselines=recipe.run.baselines,
    )
    method: Method[Any] = resolve_name(spec.implementation)(setup, getattr(recipe, spec.table))
    if recipe.objective.reference_sync_every and not method.uses_reference:
        raise InputError(
            "objective.reference_sync_every (sync_ref_model) moves a copy of the starting model, and this run keeps "
            "none. Set a beta above 0, and leave out ref_model or preference.reference"
        )
    return method


def _questions(recipe: Recipe, codec: Codec, held_out: Table | None) -> Examples | None:
    """Return the held-out rows as prompts to sample answers for, or None if there are no rewards or no such rows."""
    if recipe.rewards and not recipe.has_held_out:
        log.warning("The recipe's rewards will score nothing, because there are no held-out rows.")
    if not (recipe.rewards and held_out):
        return None
    data = recipe.data.changed(max_length=None, cut_prompts=False)  # a prompt is read whole
    return Examples(with_chats_split(held_out, data), data, codec, recipe.images)
