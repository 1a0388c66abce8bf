"""Tells from a table's columns which method its rows are for, so that another method can say so."""

import logging
from collections.abc import Collection

from grouptune.core.errors import InputError
from grouptune.data.sources.table import Table
from grouptune.recipe.settings import Recipe

log = logging.getLogger(__name__)

RANKED = "ranked"
PAIR = ("chosen", "rejected")
TOKENIZED_PAIR = ("chosen_ids", "rejected_ids")
SUPERVISED = ("completion", "messages", "conversations", "input_ids")
ADVICE = {
    "ranked": 'rank answers. They are for method = "dpo" or "reward" (DPOTrainer, RewardTrainer)',
    "marked": 'mark each answer as good or bad. They are for method = "kto" (KTOTrainer)',
    "supervised": 'have one answer each. They are for method = "sft" (SFTTrainer)',
    "prompts": 'have no answers. They are for method = "grpo" or "distill" (GRPOTrainer, DistillationTrainer)',
}


def kind_of_rows(columns: Collection[str]) -> str | None:
    """A key of ADVICE, or None if the columns have none of the usual names."""
    if RANKED in columns or {*PAIR} <= {*columns} or {*TOKENIZED_PAIR} <= {*columns}:
        return "ranked"
    if {*PAIR} & {*columns}:  # the other one is misspelt, which the reader will say
        return None
    if {"completion", "label"} <= {*columns}:
        return "marked"
    if {*SUPERVISED} & {*columns}:
        return "supervised"
    return "prompts" if "prompt" in columns else None


def refuse_rows(table: Table, method: str, kinds: Collection[str]) -> None:
    """Raise InputError, naming the right method, if the rows are of one of these kinds."""
    if (kind := kind_of_rows(table.columns)) and kind in kinds:
        found = ", ".join(map(repr, table.columns[:6]))
        raise InputError(f"{table.name}: the method {method} cannot use these rows ({found}), which {ADVICE[kind]}.")


def require_rows_for_method(table: Table, recipe: Recipe) -> None:
    """Refuse rows that the recipe cannot read and another method could."""
    data, method, columns = recipe.data, recipe.method, table.columns
    if method in ("dpo", "reward"):
        refuse_rows(table, method, ["marked", "supervised", *["prompts"] * (len(columns) == 1)])
    elif method == "kto":
        has_answer = data.completion or "completion" in columns
        unlabelled = ["supervised"] * (not has_answer or len(columns) <= 2)  # or the label has another name
        refuse_rows(table, method, [] if has_answer and "label" in columns else ["ranked", *unlabelled])
    elif recipe.samples_answers:
        if not data.prompt and "prompt" not in columns and not recipe.environment:
            refuse_rows(table, method, ["ranked", "supervised"])
    elif not data.completion and not {*SUPERVISED, data.text_column} & {*columns}:
        refuse_rows(table, method, ["ranked", *["prompts"] * (len(columns) == 1)])
    elif not data.completion:
        warn_of_bad_answers(table)


def warn_of_bad_answers(table: Table) -> None:
    """For a method that imitates every answer."""
    if kind_of_rows(table.columns) == "marked" and any(row.get("label") is False for row in table):
        log.warning(f"{table.name}: the answers whose 'label' is false are learned too. The rows {ADVICE['marked']}.")
