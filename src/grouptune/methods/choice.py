"""A recipe's method, with the reader that its rows need."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from grouptune.data.chat.codec import Codec
from grouptune.data.layouts.examples import Examples
from grouptune.data.layouts.preferences import MarkedExamples, RankedExamples, RewardExamples
from grouptune.data.layouts.supervised import SupervisedExamples
from grouptune.data.sources.table import Table
from grouptune.methods.distillation.method import GivenDistillation, SampledDistillation
from grouptune.methods.grpo.method import Grpo
from grouptune.methods.preference.dpo import Dpo
from grouptune.methods.preference.kto import Kto
from grouptune.methods.preference.reward import RewardModelling
from grouptune.methods.protocol import Method, Ranks
from grouptune.methods.rloo.method import Rloo
from grouptune.methods.sft.method import Sft
from grouptune.methods.sft.scored import ScoredSft
from grouptune.models.loading.pretrained import ModelInfo
from grouptune.recipe.settings import Recipe

log = logging.getLogger(__name__)

E = TypeVar("E", bound=Examples)


def build_method(
    recipe: Recipe, codec: Codec, info: ModelInfo, tables: Sequence[Table | None], workers: Ranks
) -> tuple[Method, Sequence[Examples | None]]:
    """`tables` are the training and the held-out rows. Each is checked, and comes back with its reader."""

    def read(reader: type[E]) -> tuple[E | None, E | None]:
        train, held_out = (reader(table, recipe.data, codec, recipe.images) if table else None for table in tables)
        return train, held_out

    if recipe.samples_answers:
        kinds: dict[str, Callable[..., Method]] = {"grpo": Grpo, "rloo": Rloo, "distill": SampledDistillation}
        prompts = read(Examples)
        return kinds[recipe.method](recipe, codec, info, *prompts, workers), prompts
    if recipe.method == "dpo":
        return Dpo(recipe, info.context_length, *(ranked := read(RankedExamples)), workers), ranked
    if recipe.method == "kto":
        return Kto(recipe, info.context_length, *(marked := read(MarkedExamples)), workers), marked
    if recipe.method == "reward":
        return RewardModelling(recipe, info.context_length, *(texts := read(RewardExamples)), workers), texts
    answers = read(SupervisedExamples)
    if recipe.method == "distill":
        return GivenDistillation(recipe, codec, info.context_length, *answers, workers), answers
    train, held_out = answers
    if recipe.rewards and held_out:
        return ScoredSft(recipe, codec, info, train, held_out, workers), answers
    return Sft(recipe, info.context_length, train, held_out, workers), answers
