"""An episode on an OpenEnv server, over one WebSocket of its own."""

import importlib.util
import json
import math
from collections.abc import Callable
from functools import cache
from typing import Any

from grouptune.data.template import Template
from grouptune.envs.protocol import Unavailable
from grouptune.episodes import Row
from grouptune.errors import InputError, suggestion
from grouptune.recipe.environment_settings import EnvironmentSettings

PARTS_KEY = "reward_parts"  # in an observation's metadata
CONNECT_TIMEOUT = 10.0


def require_openenv() -> None:
    if importlib.util.find_spec("openenv") is None:
        raise InputError("an OpenEnv server needs the openenv package: install grouptune with the extra 'openenv'")
    _client_class()  # now, because the import takes seconds that would count against the first episodes


@cache
def _client_class() -> Any:
    from openenv.core.generic_client import GenericEnvClient

    class OneConnection(GenericEnvClient):
        async def _ensure_connected(self) -> None:
            """Never reconnect: a new socket would continue in a new environment that was never reset."""

    return OneConnection


class OpenEnv:
    def __init__(self, address: str, settings: EnvironmentSettings, warn_once: Callable[[str], None]) -> None:
        self._field, self._warn_once = settings.action_field, warn_once
        self._template = Template(settings.observation, "environment.observation") if settings.observation else None
        connect_timeout = min(CONNECT_TIMEOUT, settings.timeout / 2)
        self._client = _client_class()(address, connect_timeout, message_timeout_s=2 * settings.timeout)

    async def reset(self, seed: int, row: Row) -> str:
        from websockets.exceptions import ConnectionClosed

        try:
            await self._client.connect()
            result = await self._client.reset(**{**_as_json(row), "seed": seed})
        except (ConnectionError, ConnectionClosed) as error:
            raise Unavailable(str(error)) from error
        except RuntimeError as error:
            if _has_code(error, "CAPACITY_REACHED"):
                raise Unavailable(str(error), is_full=True) from error
            raise
        return self._text(result.observation)

    async def step(self, text: str) -> tuple[str, Any, bool]:
        try:
            action = {self._field: text} if self._field else json.loads(text)
        except (ValueError, RecursionError):
            action = None
        if not isinstance(action, dict):
            return "The action must be one JSON object.", 0.0, False
        try:
            result = await self._client.step(action)
        except RuntimeError as error:
            if _has_code(error, "VALIDATION_ERROR", "INVALID_JSON"):
                if self._field:  # then the policy is not to blame for the action's form
                    self._warn_once(
                        f"The server rejected an action. Is environment.action_field, {self._field!r}, the only "
                        "field that its actions need?"
                    )
                return "The action was rejected as invalid.", 0.0, False
            raise
        parts = (result.metadata or {}).get(PARTS_KEY)
        is_split = isinstance(parts, dict) and math.isclose(sum(parts.values()), result.reward or 0, abs_tol=1e-9)
        return self._text(result.observation), parts if is_split else result.reward, result.done

    async def close(self) -> None:
        await self._client.close()

    def _text(self, observation: dict[str, Any]) -> str:
        if self._template is None:  # the metadata is for the trainer, and may give the answer away
            return json.dumps(
                {key: value for key, value in observation.items() if key != "metadata"}, ensure_ascii=False
            )
        for name in self._template.columns:
            if name not in observation:
                hint = suggestion(name, observation)
                raise InputError(f"environment.observation names {name!r}, which the server does not send. {hint}")
        return self._template.fill({key: "" if value is None else value for key, value in observation.items()})


def _has_code(error: RuntimeError, *codes: str) -> bool:
    """True if `error` has one of the server's error `codes`, which the client keeps only in its message."""
    return str(error).endswith(tuple(f"(code: {code})" for code in codes))


def _as_json(row: Row) -> dict[str, Any]:
    """The row as JSON values: a non-finite number becomes null, and a type that JSON lacks becomes text."""
    return json.loads(json.dumps(dict(row), default=str), parse_constant=lambda _: None)
