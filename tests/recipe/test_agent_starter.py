"""The database, the questions and the agent that `grouptune init agent` writes."""

import importlib
import json
import runpy
import sqlite3
import sys
from collections import Counter

import pytest
from openai.resources.chat import Completions
from openai.types.chat import ChatCompletion

from grouptune.recipe.starter import STARTERS, write_starter


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    write_starter("agent", folder := tmp_path_factory.mktemp("agent #1?"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        for name in ("sql_agent", "company"):
            patch.delitem(sys.modules, name, raising=False)
        company = importlib.import_module("company")
        company.questions()
        yield sys.modules.pop("sql_agent"), sys.modules.pop("company")


def test_held_out_questions_are_new_and_need_their_query(modules):
    agent, company = modules
    questions, queries, _ = zip(*company.questions(), strict=True)
    assert len(set(questions)) == len(set(queries)) == len(company.train() + company.validation() + company.test())
    trained = {row["question"] for row in company.train()}
    assert trained.isdisjoint(row["question"] for row in company.validation() + company.test())
    assert {row["messages"][1]["content"].split("\n")[0] for row in company.worked_examples()} <= trained
    assert all(agent.query(sql) == answer for _, sql, answer in company.questions()[:100])
    assert max(Counter(row["answer"] for row in company.test()).values()) < 0.05 * len(company.test())


@pytest.mark.parametrize(
    ("sql", "error"),
    [
        ("DELETE FROM staff", "not authorized"),
        ("CREATE TEMP TABLE t(a)", "not authorized"),
        ("ATTACH 'other.db' AS other", "not authorized"),
        ("VACUUM INTO 'other.db'", "authoriz"),
        ("PRAGMA writable_schema = 1", "not authorized"),
        ("SELECT load_extension('other')", "not authorized"),
        ("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT COUNT(*) FROM n", "not authorized"),
        ("SELECT 1; DROP TABLE staff", "one statement"),
        ("SELECT COUNT(*) FROM staff a, staff b, staff c, staff d", "interrupted"),
        ("SELECT zeroblob(100000000)", "too big"),
    ],
)
def test_a_query_can_only_read_and_its_work_is_limited(modules, sql, error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(sqlite3.Error, match=error):
        modules[0].query(sql)
    assert modules[0].query("SELECT COUNT(*) FROM staff") == "360"
    assert not list(tmp_path.iterdir())


def test_the_script_scores_the_test_questions_on_the_given_server(modules, monkeypatch, capsys):
    agent, company = modules
    known = {(row["question"], "http://127.0.0.1/v1", "key"): row["answer"] for row in company.test()[:100]}
    monkeypatch.setattr(agent, "solve", lambda row, *server: known.get((row["question"], *server), ""))
    monkeypatch.setitem(sys.modules, "sql_agent", agent)
    monkeypatch.setitem(sys.modules, "company", company)
    monkeypatch.setattr(sys, "argv", ["score.py", "http://127.0.0.1/v1", "--api-key=key"])
    runpy.run_path(STARTERS["agent"] / "score.py", run_name="__main__")
    assert capsys.readouterr().out == "accuracy 25.0% ± 2.2 on 400 questions\n"


def test_a_result_is_short(modules):
    assert modules[0].query("SELECT age FROM staff").count("\n") == 2
    assert len(modules[0].query("SELECT group_concat(name) FROM staff")) == 200


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"sql": "SELECT person FROM staff"}, "no such column: person"),
        ({"sql": "SELECT MAX(age) FROM staff WHERE city = 'Atlantis'"}, "it found nothing"),
        ({"sql": 1}, "the only tool is query(sql)"),
    ],
)
def test_a_failed_query_is_dropped_and_only_its_error_is_kept(modules, monkeypatch, arguments, error):
    def call(arguments):
        function = {"name": "query", "arguments": json.dumps(arguments)}
        return {"tool_calls": [{"id": "1", "type": "function", "function": function}]}

    sent, replies = [], iter([call(arguments), call({"sql": "SELECT 7"}), {"content": "7"}])

    def create(self, messages, **_):
        sent.append(list(messages))
        return ChatCompletion.construct(choices=[{"message": {"role": "assistant", **next(replies)}}])

    monkeypatch.setattr(Completions, "create", create)
    assert modules[0].solve({"question": "How many?"}, "http://127.0.0.1/v1", "none") == "7"
    assert [message["content"] for message in sent[1][1:]] == [f"How many?\nAn earlier query failed: {error}"]
    assert sent[2][:2] == sent[1]
    assert sent[2][-1] == {"role": "tool", "tool_call_id": "1", "content": "7"}
