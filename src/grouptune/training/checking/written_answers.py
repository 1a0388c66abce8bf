"""Scores answers that the user wrote with a recipe's rewards, for `check --answers`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from grouptune.backends.choice import choose_device
from grouptune.core.episodes import Answer, Episode, Row, Stop
from grouptune.core.errors import InputError
from grouptune.core.samples import SavedAnswer
from grouptune.core.state import TrainerState
from grouptune.data.layouts.columns import IMAGE_COLUMNS
from grouptune.data.layouts.examples import Examples
from grouptune.data.layouts.layout import require_text
from grouptune.data.sources.files import load_table
from grouptune.data.sources.loading import check_cells, load_source
from grouptune.data.sources.table import Table
from grouptune.models.reward_model import RewardModel
from grouptune.recipe.settings import Recipe
from grouptune.rewards.registry import build_rewards
from grouptune.rewards.runner import RewardRunner
from grouptune.training.context import running
from grouptune.training.job import make_codec, model_info

log = logging.getLogger(__name__)


@running()
def score_answers(recipe: Recipe, file: Path) -> dict[str, SavedAnswer]:
    """Score the answers in a file with a recipe's rewards, and return them by their lines. No weights are loaded."""
    recipe = recipe.only_task()
    if not recipe.rewards or recipe.environment or recipe.agent:
        raise InputError("--answers needs a recipe with rewards, and without an environment or an agent")
    data, codec = recipe.data, make_codec(recipe, model_info(recipe))
    train = load_source(recipe.data_request, "train")
    column = "text" if file.suffix.lower() == ".txt" else "completion"
    wanted = [*train.wanted, column]
    written = load_table(str(file.absolute()), settings=data, wanted=wanted)
    written.require(column, "--answers")
    check_cells(written, recipe.data_request)
    borrowed = [name for name in train.columns if name not in written.columns or name == column]
    golds = {name for reward in recipe.rewards for name in (reward.gold_column, *reward.field_columns)}
    rows = _with_borrowed_columns(written, train, borrowed, needs_own_row=bool(golds & set(borrowed)))
    borrows_image = {recipe.images.column, *IMAGE_COLUMNS} & set(borrowed)
    table = replace(written.with_rows(rows), folder=(train if borrows_image else written).folder_of(0))
    examples, answers = Examples(table, data, codec, recipe.images), []
    for index, row in enumerate(written):
        text = row.get(column) and require_text(row[column], f"{table.place(index)}: {column!r}")
        prompt = examples.prompt(index)
        ids = (*codec.tokenizer.encode(text or "", add_special_tokens=False), *sorted(codec.stop_ids)[:1])
        chosen = tuple(range(len(prompt.tokens), len(prompt.tokens) + len(ids)))
        answers.append(Answer(prompt, Episode(prompt.tokens + ids, chosen, Stop.TOKEN), text or ""))

    load = partial(RewardModel, device=choose_device(recipe.model.device))
    rewards = build_rewards(recipe.rewards, [train, table], table.columns, recipe.sampling.max_tokens, load_model=load)
    for reward, answer in product(rewards.values(), answers):
        reward.check(answer.prompt)
    scores = RewardRunner(rewards).score(answers, TrainerState())
    named = [dict(zip(rewards, values, strict=True)) for values in scores.values.tolist()]
    return {
        table.place(index): SavedAnswer(answer.text, len(answer.episode.loss_positions), Stop.TOKEN, total, own, {})
        for index, (answer, total, own) in enumerate(zip(answers, scores.totals.tolist(), named, strict=True))
    }


def _with_borrowed_columns(written: Table, train: Table, borrowed: Sequence[str], needs_own_row: bool) -> list[Row]:
    """Fill in the columns that the user's answers lack, from the first training row or the one that each answers."""
    shared = [name for name in train.columns if name not in borrowed] if needs_own_row else []
    keys = [tuple(str(row.get(name)).strip() for name in shared) for row in written]
    lenders: dict[tuple[str, ...], Row] = {}
    for row in train if shared else [train[0]]:
        lenders.setdefault(tuple(str(row.get(name)).strip() for name in shared), row)
    if lacking := [index for index, key in enumerate(keys) if key not in lenders]:
        raise InputError(
            f"{written.place(lacking[0])}: no training row has this {' and '.join(shared)}, so its gold value is "
            f"unknown. Give it in the file, which lacks the columns {', '.join(borrowed)}"
        )
    if borrowed:
        log.info(f"{', '.join(borrowed)}: taken from {'the matching training rows' if shared else train.place(0)}")
    return [{**row, **{n: lenders[key].get(n) for n in borrowed}} for row, key in zip(written, keys, strict=True)]
