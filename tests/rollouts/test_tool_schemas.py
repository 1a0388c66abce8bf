"""Which schema of a tool the model sees, and the calls of the last turn."""

import json

import pytest
from tiny_agents import Stage, recipe, script

from grouptune.core.errors import InputError
from tests.rollouts.test_tools import ADD, QUESTION, add, size, stage, tool_model  # noqa: F401

OWN = {"name": "add", "description": "Mine.", "parameters": {"type": "object", "properties": {"a": {"enum": [2]}}}}


def undocumented(a, b):
    return a + b


@pytest.mark.parametrize(
    ("tool", "row_tools", "shown"),
    [
        (add, None, "Adds."),
        (add, [OWN], "Mine."),
        (type("Add", (), {"__name__": "add", "__call__": staticmethod(undocumented)})(), [OWN], "Mine."),
        ({"use": undocumented, "schema": OWN}, None, "Mine."),
        ({"use": undocumented, "schema": "add.json"}, None, "Mine."),
    ],
    ids=["docstring", "row", "row and no docstring", "own", "own in a file"],
)
def test_the_users_schema_is_what_the_model_sees(tmp_path, tool_model, monkeypatch, tool, row_tools, shown):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    (tmp_path / "add.json").write_text(json.dumps({"type": "function", "function": OWN}))
    script(monkeypatch, ADD, "5")
    sections = {"data": {"train": [{"prompt": QUESTION, "tools": row_tools}]}, "rewards": [{"use": size}]}
    run = Stage(recipe(tmp_path, tool_model, {"tools": [tool]}, **sections), "sampling.max_tokens=70")
    text = run.show(run.collect().episodes[0])
    schema = json.loads(text.split("system\n")[1].split("<|im_end|>")[0])
    schema = schema.get("function", schema)
    assert (schema["description"], schema.keys()) == (shown, {"name", "description", "parameters"})
    assert "<|im_start|>tool\n5" in text


def test_a_schema_without_a_name_is_refused(tmp_path, tool_model):  # noqa: F811
    with pytest.raises(InputError, match="schema of the tool add needs 'name'"):
        stage(tmp_path, tool_model, tools=[{"use": add, "schema": {"type": "object"}}])


@pytest.mark.parametrize(("keys", "roles"), [({}, ["assistant", "tool"]), ({"trl_tools": True}, ["assistant"])])
def test_the_calls_of_the_last_turn_are_run(tmp_path, tool_model, monkeypatch, keys, roles):  # noqa: F811
    script(monkeypatch, ADD)
    answer = stage(tmp_path, tool_model, max_turns=1, **keys).collect().samples[0].answers[0]
    assert ([message["role"] for message in answer.messages], answer.stop) == (roles, "max_turns")
