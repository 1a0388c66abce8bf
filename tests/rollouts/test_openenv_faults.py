"""OpenEnv servers that are slow, have bugs, or need a token."""

import json
import socket
import threading
import time
from typing import Literal

import pytest
import uvicorn
from openenv.core.env_client import EnvClient
from openenv.core.env_server.http_server import create_fastapi_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.types import Action, Observation, State
from pydantic import Field, field_validator
from pydantic_core import PydanticCustomError
from tiny_agents import Stage, recipe, script

import grouptune
from grouptune.core.errors import InputError, TrainingError

TOKEN = "made-up-for-this-test"


class Move(Action):
    do: Literal["win", "pay", "wait", "wrong type", "echo", "blame"]
    steps: list[int] = Field([], max_length=2)
    name: str = ""

    @field_validator("name")
    @classmethod
    def known(cls, name):
        if name:
            raise PydanticCustomError("no_such_name", "no such name")
        return name


class Seen(Observation):
    text: str = ""


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, **_):
        return Seen(text="Go.")

    def step(self, action, **_):
        raise NotImplementedError

    async def step_async(self, action, **_):
        time.sleep(0.4 if action.do == "wait" else 0)  # which blocks the server's loop, so it answers no ping
        if action.do == "blame":
            raise OSError(f"no credit for {TOKEN}")
        if action.do == "pay":
            return Seen(reward=-2)
        fields = {"wrong type": {"text": 7}, "echo": {"do": action.do}}.get(action.do, {})
        return Seen(**fields, reward=1, done=True)


@pytest.fixture(scope="module")
def address():
    """Of a server that needs the token under /private."""
    app = create_fastapi_app(Game, Move, Seen, max_concurrent_envs=16)

    async def guarded(scope, receive, send):
        if scope["path"].startswith("/private"):
            if dict(scope["headers"]).get(b"authorization") != f"Bearer {TOKEN}".encode():
                return await send({"type": "websocket.close"})
            scope["path"] = scope["path"].removeprefix("/private")
        await app(scope, receive, send)

    server = uvicorn.Server(uvicorn.Config(guarded, lifespan="off", log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


def small(folder, model, address, **environment):
    sizes = {"sampling": {"group_size": 2, "max_tokens": 50}, "run": {"steps": 1, "prompts_per_step": 1}}
    return recipe(folder, model, {"use": address, "max_turns": 1, **environment}, **sizes)


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ({"do": "wrong type"}, "text: Input should be a valid string"),
        ({"do": "wrong type", "steps": ["3"]}, "text: Input should be a valid string"),  # only the schema objects
        ({"do": "echo"}, "do: Extra inputs"),  # which looks like a complaint about the action
    ],
)
def test_a_servers_own_validation_error_is_its_failure(tmp_path, model_folder, address, monkeypatch, action, cause):
    script(monkeypatch, json.dumps(action))
    with pytest.raises(TrainingError, match=f"failed on every episode.*{cause}"):
        Stage(small(tmp_path, model_folder, address)).collect()


@pytest.mark.parametrize(
    "action",
    [
        "{}",
        '{"do": "lose"}',
        '{"do": "win", "steps": [1, "x"]}',
        '{"do": "win", "steps": [1, 2, 3]}',
        '{"do": "win", "name": "Ann"}',
        '{"do": "win", "steps": [NaN]}',
        r'{"do": "\ud800"}',
    ],
)
def test_an_invalid_action_is_scored(tmp_path, model_folder, address, monkeypatch, action):
    script(monkeypatch, action)
    metrics = Stage(small(tmp_path, model_folder, address)).collect().metrics
    assert (metrics["environment/errors"], metrics["reward"]) == (0, 0)


def test_an_invalid_action_is_no_way_to_avoid_a_cost(tmp_path, model_folder, address, monkeypatch):
    script(monkeypatch, '{"do": "pay"}', "oops", '{"do": "fly"}')
    assert Stage(small(tmp_path, model_folder, address, max_turns=3)).collect().metrics["reward"] == -6


def test_a_step_may_outlast_the_keep_alive(tmp_path, model_folder, address, monkeypatch):
    quick = tuple(0.05 if default == 20 else default for default in EnvClient.__init__.__defaults__)
    assert quick.count(0.05) == 2  # the interval of pings, and the wait for an answer
    monkeypatch.setattr(EnvClient.__init__, "__defaults__", quick)
    script(monkeypatch, '{"do": "wait"}')
    metrics = Stage(small(tmp_path, model_folder, address)).collect().metrics
    assert (metrics["environment/errors"], metrics["reward"]) == (0, 1)


@pytest.mark.parametrize("value", [f"Bearer {TOKEN}", "Bearer ${GAME_PASS}"])
def test_a_token_is_sent_and_never_stored(tmp_path, model_folder, address, monkeypatch, caplog, value):
    monkeypatch.setenv("GAME_PASS", f"{TOKEN}\n")
    source = small(
        tmp_path, model_folder, f"{address}/private", headers={"Authorization": value, "X-Key": "not-a-variable"}
    )
    with monkeypatch.context() as patch:
        script(patch, '{"do": "blame"}')
        with pytest.raises(TrainingError, match=r"no credit for \*\*\*"):
            grouptune.train(source)
    script(monkeypatch, '{"do": "win"}')
    assert grouptune.train(source).log_history[0]["reward"] == 1
    grouptune.train(source, "run.steps=2", "environment.headers.X-Key=${GAME_PASS}")  # a resumed run may change them
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*.*") if file.is_file()) + caplog.text.encode()
    assert TOKEN.encode() not in stored
    assert b"not-a-variable" not in stored
    assert '"X-Key": "${GAME_PASS}"' in (tmp_path / "run" / "recipe.json").read_text()


@pytest.mark.parametrize("headers", [TOKEN, [f"X-Key: {TOKEN}"], {f"X-Key: {TOKEN}": ""}, {"X-Key": [TOKEN]}], ids=str)
def test_a_mistake_in_the_headers_does_not_quote_them(tmp_path, headers):
    with pytest.raises(InputError, match=r"environment\.headers: give a table") as caught:
        grouptune.train(small(tmp_path, "unused", "http://127.0.0.1", headers=headers))
    assert TOKEN not in str(caught.value)


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        ({}, r"HTTP 403. If the server needs a token, set environment\.headers"),
        ({"Authorization": "Bearer ${NOT_SET_HERE}"}, "variable NOT_SET_HERE, which is not set"),
        ({"Authorization": "***"}, "is not saved with a run"),
        ({"Authorization": "a\nb"}, "one line of ASCII"),
    ],
)
def test_a_missing_token_is_named_at_once(tmp_path, model_folder, address, headers, message):
    with pytest.raises(InputError, match=message):
        Stage(
            small(tmp_path, model_folder, f"{address}/private", **({"headers": headers} if headers else {}))
        ).collect()
