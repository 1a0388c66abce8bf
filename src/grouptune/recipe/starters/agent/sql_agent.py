"""An agent that answers questions by querying a SQLite database. It works with any OpenAI-compatible server."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

import openai

DATABASE = Path(__file__).resolve().with_name("company.db")
SYSTEM = (
    "Query the table staff(name, city, team, role, age, salary, hired) to answer the question. "
    "Then reply with the value alone."
)
QUERY_TOOL: Any = {
    "type": "function",
    "function": {
        "name": "query",
        "description": "Run a SQLite query.",
        "parameters": {"type": "object", "properties": {"sql": {"type": "string"}}, "required": ["sql"]},
    },
}
FOUND_NOTHING = "it found nothing"
MAX_CALLS = 3
MAX_STEPS = 1_000_000  # of SQLite's virtual machine, in one query
MAX_VALUE_BYTES = 10_000
MAX_ROWS, MAX_CHARACTERS = 3, 200  # of a result
READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)

http_client = openai.DefaultHttpxClient()  # shared, because making one takes longer than a model's call


def solve(row: dict[str, Any], base_url: str, api_key: str) -> str:
    """Return the answer to the row's question, or "" if the model gives none within MAX_CALLS calls."""
    client = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=http_client)
    messages = opening(row["question"])
    for _ in range(MAX_CALLS):
        completion = client.chat.completions.create(
            model="any", messages=messages, tools=[QUERY_TOOL], temperature=0, max_tokens=64
        )
        reply = completion.choices[0].message
        if not reply.tool_calls:
            return reply.content or ""
        messages.append(reply)
        try:
            for call in reply.tool_calls:
                messages.append({"role": "tool", "tool_call_id": call.id, "content": run_tool(call)})
        except (sqlite3.Error, ValueError) as error:
            # Start again with only the error, so that the model cannot copy the failed query.
            messages = opening(row["question"], str(error))
    return ""


def opening(question: str, error: str = "") -> list[Any]:
    """Return the messages that start a conversation, with the error of an earlier attempt if there was one."""
    note = f"\nAn earlier query failed: {error:.{MAX_CHARACTERS}}" if error else ""
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question + note}]


def run_tool(call: Any) -> str:
    """Run the model's tool call, or raise ValueError if it is malformed."""
    match call.function.name, json.loads(call.function.arguments):
        case "query", {"sql": str(sql)}:
            return query(sql)
    raise ValueError("the only tool is query(sql)")


def query(sql: str) -> str:
    """Run SQL that a model wrote, and return the first rows as text. It can only read, and its work is limited."""
    with closing(sqlite3.connect(f"{DATABASE.as_uri()}?mode=ro", uri=True)) as database:
        database.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY)
        database.set_progress_handler(lambda: True, MAX_STEPS)  # True interrupts the query
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        rows = database.execute(sql).fetchmany(MAX_ROWS)
    if rows in ([], [(None,)]):
        raise ValueError(FOUND_NOTHING)
    return "\n".join(", ".join(map(str, row)) for row in rows)[:MAX_CHARACTERS]
