"""Name the columns of the known layouts, and tell the user when rows were meant for another method."""

from collections.abc import Iterable

from grouptune.core.errors import InputError
from grouptune.core.image_settings import ImageSettings
from grouptune.data.settings import RowKind
from grouptune.data.sources.table import Table

# In each tuple the standard name comes first, and an earlier name is preferred to a later one.
CHATS = ("messages", "conversations", "conversation")
QUESTIONS = ("instruction", "question", "problem", "query", "input")
INSTRUCTION_INPUTS = ("input", "context")  # Alpaca's and Dolly's, which follow the instruction
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "systemInstruction")
COMPLETIONS = ("completion", "output", "response", "answer", "solution", "target")
CHOSEN = ("chosen", "preferred_output", "chosen_response")
REJECTED = ("rejected", "non_preferred_output", "rejected_response")
LABELS = ("label", "kto_tag")
TOOLS = ("tools", "functions")
IMAGE_COLUMNS = ("images", "image")
RANKED = "ranked"
PAIR = (CHOSEN[0], REJECTED[0])
TOKENIZED_PAIR = ("chosen_ids", "rejected_ids")

ADVICE: dict[RowKind, str] = {
    "rankings": 'rank answers. They are for method = "dpo" or "reward" (DPOTrainer, RewardTrainer)',
    "labels": 'mark each answer as good or bad. They are for method = "kto" (KTOTrainer)',
    "answers": 'have one answer each. They are for method = "sft" (SFTTrainer)',
    "prompts": 'have no answers. They are for method = "grpo" or "distill" (GRPOTrainer, DistillationTrainer)',
}


def image_columns(columns: Iterable[str], settings: ImageSettings) -> list[str]:
    """Return the columns that hold a row's pictures: the one in `images.column`, or else those with a usual name."""
    if settings.column is not None:
        return [settings.column] if settings.column else []
    return [column for column in columns if str(column).lower() in IMAGE_COLUMNS]


def require_column(table: Table, kind: RowKind, column: str, purpose: str) -> None:
    """Raise InputError if the table lacks the column, and name the right method if the rows are meant for another."""
    if column not in table.columns and (actual := _kind_of_rows({*table.columns})) not in (None, kind):
        found = f"These rows ({', '.join(map(repr, table.columns[:6]))}) {ADVICE[actual or kind]}."
        raise InputError(f"{table.name}: there is no column {column!r}, which {purpose} needs. {found}")
    table.require(column, purpose)


def _kind_of_rows(names: set[str]) -> RowKind | None:
    """Guess the kind of rows from their column names. Return None if unsure, since a name may just be misspelt."""
    if RANKED in names or names >= {*PAIR} or names >= {*TOKENIZED_PAIR}:
        return "rankings"
    if names & {"completion", "input_ids", *CHATS} and not names & {*PAIR}:
        return "labels" if "label" in names else "answers"
    return "prompts" if names == {"prompt"} else None
