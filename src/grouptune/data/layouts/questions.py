"""Whole chats -> the prompt that the last answer follows, so that a model can give that answer itself."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from grouptune.core.episodes import Row
from grouptune.data.chat.messages import ROLE_ALIASES
from grouptune.data.settings import DataSettings
from grouptune.data.sources.column_names import with_wanted_names
from grouptune.data.sources.table import Table

CHAT_COLUMNS = ("messages", "conversations")


def with_chats_split(table: Table, settings: DataSettings) -> Table:
    """If the rows are whole chats, each also gets its last answer as `completion`, and the rest as `prompt`."""
    column = next((name for name in CHAT_COLUMNS if name in table.columns), None)
    if column is None or settings.prompt or settings.completion or "completion" in table.columns:
        return table
    return replace(table, decode=lambda record: _split(with_wanted_names(table.decode(record), table.wanted), column))


def _split(row: Row, column: str) -> Row:
    chat = row.get(column)
    if not isinstance(chat, list) or not chat or not all(isinstance(message, Mapping) for message in chat):
        return {**row, "prompt": [chat]}  # which is refused when it is read
    answer = None
    if _role(chat[-1]) == "assistant":
        chat, answer = chat[:-1], chat[-1].get("content") or chat[-1].get("value")
    is_sharegpt = column == "conversations" or any(message.get("from") for message in chat)
    system = row.get("system")
    if is_sharegpt and isinstance(system, str) and system.strip() and "system" not in map(_role, chat):
        chat = [{"role": "system", "content": system}, *chat]
    if isinstance(answer, list):
        answer = "".join(part.get("text") or "" for part in answer)
    return {**row, "prompt": chat, "completion": answer}


def _role(message: Mapping[str, Any]) -> str | None:
    return ROLE_ALIASES.get(str(message.get("role") or message.get("from")).casefold())
