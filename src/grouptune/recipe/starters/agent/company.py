"""Make the database of an invented company, questions about it with their answers, and a few worked examples."""

import itertools
import random
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

from sql_agent import DATABASE, FOUND_NOTHING, QUERY_TOOL, opening

FIRST_NAMES = "Ada Ben Carla David Elena Frank Grace Hugo Iris Jack Kim Leo Maria Nina Omar Paul Rosa Sam Tom Vera"
LAST_NAMES = "Adams Baker Chen Diaz Evans Fox Garcia Hill Ito Jones Khan Lopez Miller Park Reed Silva Wood Young"
CITIES = ["Berlin", "Boston", "Cairo", "Delhi", "Lima", "London", "Madrid", "Paris", "Sydney", "Tokyo"]
TEAMS = ["design", "finance", "legal", "marketing", "research", "sales", "security", "support"]
ROLES = ["analyst", "assistant", "consultant", "engineer", "manager", "trainee"]
NUMBERS = {"age": range(20, 66), "salary": range(300, 1000), "hired": range(1995, 2026)}

# The ways to ask for each piece of SQL. Most do not name the column.
FACTS = {
    "city": ["Where does {} work?", "Which office is {} in?", "Where is {} based?"],
    "team": ["Which department is {} in?", "What group does {} belong to?", "Which team has {}?"],
    "role": ["What does {} do?", "What is the job of {}?", "What position does {} hold?"],
    "age": ["How old is {}?", "What age is {}?"],
    "salary": ["How much does {} earn?", "What is {} paid?", "What does {} make a week?"],
    "hired": ["When did {} join?", "In what year did {} start?", "Since when has {} worked here?"],
}
RANKINGS = {
    "age DESC": ["is the oldest", "was born first"],
    "age ASC": ["is the youngest", "was born last"],
    "salary DESC": ["earns the most", "is the best paid"],
    "salary ASC": ["earns the least", "is the worst paid"],
    "hired DESC": ["joined last", "is the newest"],
    "hired ASC": ["joined first", "has been here longest"],
}
COMPARISONS = {
    "age >": ["are older than", "are over"],
    "age <": ["are younger than", "are under"],
    "salary >": ["earn more than", "make over"],
    "salary <": ["earn less than", "make under"],
    "hired >": ["joined after", "started later than"],
    "hired <": ["joined before", "started earlier than"],
}
TOTALS = {
    "MAX(salary)": ["What is the top pay of {}?", "What is the most that {} earn?"],
    "MIN(salary)": ["What is the lowest pay of {}?", "What is the least that {} earn?"],
    "SUM(salary)": ["What do {} earn together?", "What is the payroll for {}?"],
    "MAX(age)": ["How old is the oldest of {}?"],
    "MIN(age)": ["How old is the youngest of {}?"],
    "MAX(hired)": ["When did the last of {} join?"],
    "MIN(hired)": ["When did the first of {} join?"],
}
QUESTIONS_OF_EACH_KIND = 500
TEST, VALIDATION, TRAIN = slice(400), slice(400, 600), slice(600, None)

Row = dict[str, Any]


def train() -> list[Row]:
    return [{"question": question, "answer": answer} for question, _, answer in questions()[TRAIN]]


def validation() -> list[Row]:
    return [{"question": question, "answer": answer} for question, _, answer in questions()[VALIDATION]]


def test() -> list[Row]:
    return [{"question": question, "answer": answer} for question, _, answer in questions()[TEST]]


def worked_examples(count: int = 32) -> list[Row]:
    """Return conversations in which training questions get the right query. Every fourth follows a failed attempt."""
    rows = []
    for number, (question, sql, answer) in enumerate(questions()[TRAIN][:count]):
        call = {"type": "function", "function": {"name": "query", "arguments": {"sql": sql}}}
        messages = [
            *opening(question, "" if number % 4 else FOUND_NOTHING),
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": answer},
            {"role": "assistant", "content": answer},
        ]
        rows.append({"messages": messages, "tools": [QUERY_TOOL]})
    return rows


@cache
def questions() -> list[tuple[str, str, str]]:
    """Return each question with its query and its answer. No two have the same query, so held-out ones are new."""
    if not DATABASE.exists():
        create_database()
    rng, found = random.Random(0), list[tuple[str, str, str]]()
    with closing(sqlite3.connect(DATABASE)) as database:
        for kind in (facts(), rankings(), counts(rng), totals()):
            candidates = [(rng.choice(wordings), sql) for wordings, sql in kind]
            rng.shuffle(candidates)
            answered = ((question, sql, answer_of(database, sql)) for question, sql in candidates)
            found += itertools.islice((each for each in answered if each[2]), QUESTIONS_OF_EACH_KIND)
    rng.shuffle(found)
    return found


def answer_of(database: sqlite3.Connection, sql: str) -> str:
    """Return a query's value, or "" if it has none, counts nobody, or picks one of several people who are tied."""
    row = database.execute(sql).fetchone()
    is_tied = row != database.execute(sql.replace(" LIMIT", ", rowid DESC LIMIT")).fetchone()
    return str(row[0]) if row and row[0] and not is_tied else ""


def facts() -> Iterator[tuple[list[str], str]]:
    for name, (column, wordings) in itertools.product(names(), FACTS.items()):
        yield [text.format(name) for text in wordings], f"SELECT {column} FROM staff WHERE name = '{name}'"


def rankings() -> Iterator[tuple[list[str], str]]:
    for (people, where), (order, wordings) in itertools.product(groups(), RANKINGS.items()):
        sql = f"SELECT name FROM staff WHERE {where} ORDER BY {order} LIMIT 1"
        yield [f"Which of {people} {text}?" for text in wordings], sql


def counts(rng: random.Random) -> Iterator[tuple[list[str], str]]:
    for (people, where), (comparison, wordings) in itertools.product(groups(pairs=False), COMPARISONS.items()):
        for number in rng.sample(NUMBERS[comparison.split()[0]], 4):
            sql = f"SELECT COUNT(*) FROM staff WHERE {where} AND {comparison} {number}"
            yield [f"How many of {people} {text} {number}?" for text in wordings], sql


def totals() -> Iterator[tuple[list[str], str]]:
    for (people, where), (total, wordings) in itertools.product(groups(), TOTALS.items()):
        yield [text.format(people) for text in wordings], f"SELECT {total} FROM staff WHERE {where}"


def groups(pairs: bool = True) -> Iterator[tuple[str, str]]:
    """Yield groups of staff, in words and as SQL: those of one role, team or city, and those who match two of these."""
    for role, team, city in itertools.product(["", *ROLES], ["", *TEAMS], ["", *CITIES]):
        named = {"role": role, "team": team, "city": city}
        conditions = [f"{column} = '{value}'" for column, value in named.items() if value]
        if 1 <= len(conditions) <= 1 + pairs:
            words = [f"the {role}s" if role else "the people", *(f"in {place}" for place in (team, city) if place)]
            yield " ".join(words), " AND ".join(conditions)


def names() -> list[str]:
    return [f"{first} {last}" for first in FIRST_NAMES.split() for last in LAST_NAMES.split()]


def create_database() -> None:
    rng = random.Random(0)
    staff = [(name, *map(rng.choice, (CITIES, TEAMS, ROLES, *NUMBERS.values()))) for name in names()]
    with tempfile.TemporaryDirectory(dir=DATABASE.parent) as folder:  # several workers may each be making it
        draft = Path(folder, DATABASE.name)
        with closing(sqlite3.connect(draft)) as database, database:
            database.execute("CREATE TABLE staff(name, city, team, role, age INT, salary INT, hired INT)")
            database.executemany("INSERT INTO staff VALUES (?, ?, ?, ?, ?, ?, ?)", staff)
        draft.replace(DATABASE)
