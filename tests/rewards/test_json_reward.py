import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from tiny_rewards import answers, runner_on, score, scores

import grouptune
from grouptune.core.errors import InputError

TICKET = {"product": "Router", "urgency": "3"}
FIELDS = list(TICKET)
RIGHT = '{"product": "router", "urgency": 3}'
SCHEMA = {
    "type": "object",
    "required": FIELDS,
    "properties": {"urgency": {"$ref": "#/$defs/level"}},
    "$defs": {"level": {"type": "integer", "maximum": 5}},
}


@pytest.mark.parametrize(
    ("text", "plain", "with_schema"),
    [
        (RIGHT, 1, 1),
        (f"<think>{{}}</think>\n```json\n{RIGHT}\n```\n", 1, 1),
        (f"So: <answer>{RIGHT}</answer>", 1, 1),
        ('{"product": "router", "urgency": "3", "note": 1}', 1, 0),
        ('{"product": "modem", "urgency": 3}', 0.5, 0.5),
        ('{"product": "router"}', 0.5, 0),
        ('{"product": ["router", "modem"], "urgency": 3}', 0.5, 0.5),
        ('{"product": "router", "urgency": 1, "urgency": 3}', 0, 0),
        ('{"product": "router", "urgency": NaN}', 0, 0),
        ('{"product": "router", "urgency": 1e999}', 0, 0),
        (f"Here: {RIGHT}", 0, 0),
        (RIGHT + RIGHT, 0, 0),
        (f"[{RIGHT}]", 0, 0),
        (RIGHT[:-1], 0, 0),
        pytest.param("[" * 100_000, 0, 0, id="deep"),
        pytest.param('{"product": ' + "[" * 500 + "]" * 500 + ', "urgency": 3}', 0.5, 0.5, id="deep and valid"),
        ("", 0, 0),
    ],
)
def test_fields_of_a_spreadsheet(text, plain, with_schema):
    assert score(text, TICKET, "json", fields=FIELDS) == plain
    assert score(text, TICKET, "json", fields=FIELDS, schema=SCHEMA) == with_schema
    assert score(text, TICKET, "json", fields=FIELDS, exact=True) == (plain == 1)


@pytest.mark.parametrize(
    ("cell", "same", "other"),
    [
        ("1,234.50", 1234.5, 1.2345),
        ("12,50", 12.5, 1250),
        (0.00001, "0.00001", 0),
        ("007", "007", 7),
        ("TRUE", True, 1),
        (1, 1.0, True),
        ("", None, 0),
        (None, "", False),
        ("0", 0, None),
        ('["a", 2]', ["A", 2], [2, "a"]),
        ({"a": {"b": 1}}, {"a": {"b": 1}, "c": None}, {"a": {"b": 1, "c": 2}}),
    ],
)
def test_a_cell_agrees_with_its_value_and_no_other(cell, same, other):
    row = {"x": cell, "y": "y"}
    assert [score(json.dumps(row | {"x": x}), row, "json", fields=["x", "y"]) for x in (same, other)] == [1, 0.5]


@pytest.mark.parametrize("stored", [dict, json.dumps])
def test_a_gold_object_is_compared_value_by_value(stored):
    gold = {"name": "Ann", "address": {"city": "Oslo", "zip": "0150"}}
    found = [gold, gold | {"address": {"city": "Oslo"}}, gold | {"age": 3}, gold | {"address": "Oslo"}, [gold], {}]
    rewards, batch = runner_on([row := {"gold": stored(gold)}], "json", column="gold"), map(json.dumps, found)
    assert scores(rewards, answers(*batch, **row)) == [1, 2 / 3, 3 / 4, 1 / 4, 0, 0]
    assert score('{"name": "ann", "age": 3}', row, "json", column="gold", fields=["name"]) == 1


def test_without_gold_it_asks_for_an_object_or_array():
    assert scores(runner_on([{}], "json"), answers("{}", "[1]", "1", '"a"', "null", "{")) == [1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("lead_in", ["{", "Sure:\n{"])
def test_the_prompt_may_begin_the_answer(lead_in):
    assert score(RIGHT[1:], TICKET, "json", lead_in, fields=FIELDS) == 1


def test_the_log_says_what_is_wrong_and_an_empty_row_is_not_scored(caplog):
    rewards = runner_on([TICKET, empty := dict.fromkeys(FIELDS, " ")], "json", fields=FIELDS, schema=SCHEMA)
    assert "will not score 1 rows" in caplog.text
    assert scores(rewards, answers("{}", **empty)) == [None]
    assert rewards.score(answers(RIGHT, '{"product": "router"}', "no", **TICKET)).context.metrics == {
        "rewards/json/valid": [1, 1, 0],
        "rewards/json/fits_schema": [1, 0, 0],
        "rewards/json/accuracy/product": [1, 1, 0],
        "rewards/json/accuracy/urgency": [1, 0, 0],
    }


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"fields": ["product", "urgancy"]}, "no column 'urgancy'.*Did you mean 'urgency'"),
        ({"column": "product"}, "line 1: for the reward 'json', 'product' is not valid JSON"),
        ({"column": "urgency"}, "must hold a JSON object"),
        ({"schema": {"type": "objekt"}}, r"not a valid JSON Schema, at \$.type"),
        ({"schema": {"product": "string"}}, "demands nothing"),
        ({"schema": {"items": {"$ref": "#/$defs/missing"}}}, "points to nothing"),
        ({"schema": "missing.json"}, "missing.json: No such file"),
    ],
)
def test_mistakes_are_refused_at_the_start(keys, message):
    with pytest.raises(InputError, match=message):
        runner_on([TICKET], "json", **keys)


def test_a_reference_is_never_fetched():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)
            self.send_error(404)

    fetched = []
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        remote = {"$ref": f"http://127.0.0.1:{server.server_port}/level.json"}
        with pytest.raises(InputError, match="are not read"):
            runner_on([TICKET], "json", schema={"properties": {"urgency": remote}})
        with pytest.raises(InputError, match="are not read"):  # under a key that is no keyword
            runner_on([TICKET], "json", schema={"$ref": "#/parts/a", "parts": {"a": remote}})
        server.shutdown()
    assert fetched == []


def test_a_recipe_trains_on_a_spreadsheet_with_a_schema_file(project):
    project.with_name("tickets.csv").write_text("Support tickets\n\nText;Product ;URGENCY\nIt broke;Router;3\n")
    project.with_name("ticket.json").write_text(json.dumps(SCHEMA), encoding="utf-8-sig")
    reward = 'rewards.1={ use = "json", fields = ["product", "urgency"], schema = "ticket.json" }'
    row = grouptune.train(project, "data.train=tickets.csv", "data.eval=tickets.csv", reward).log_history[1]
    assert (row["rewards/json/mean"], row["rewards/json/accuracy/urgency"]) == (0, 0)


@pytest.mark.parametrize(
    ("gold", "value"), [("caf\u00e9", '"cafe\u0301"'), ("O'Neil", '"O\u2019Neil"'), ("1E-07", "1e-7")]
)
def test_another_spelling_of_a_value_agrees(gold, value):
    assert score(f'{{"a": {value}}}', {"a": gold}, "json", fields=["a"]) == 1
