"""Play episodes on an OpenEnv server, each over a WebSocket of its own."""

import asyncio
import importlib.util
import json
import math
import re
from base64 import b64decode
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import PIL.Image

from grouptune.core.episodes import Row
from grouptune.core.errors import InputError, causes, suggestion
from grouptune.core.redaction import HIDDEN
from grouptune.data.layouts.template import Template
from grouptune.rollouts.environments.content import DATA_URL, Content
from grouptune.rollouts.environments.openenv_rejections import describe_problems, is_actions_fault
from grouptune.rollouts.environments.protocol import Unavailable
from grouptune.rollouts.environments.settings import EnvironmentSettings

PARTS_KEY = "reward_parts"  # in an observation's metadata
IMAGES_KEY = "images"  # the field in which `grouptune serve` sends pictures. The protocol has none for them
CONNECT_TIMEOUT = 10.0
SHORTEST_TOKEN = 8  # characters. A shorter word of a header would be found in innocent text


def require_openenv() -> None:
    """Import the package openenv, or raise InputError if it is not installed."""
    if importlib.util.find_spec("openenv") is None:
        raise InputError("an OpenEnv server needs the openenv package: install grouptune with the extra 'openenv'")
    _client_class()  # now, because the import takes seconds that would count against the first episodes


class ServerError(RuntimeError):
    """An error that an OpenEnv server replied with, including the code and details that its own client drops."""

    def __init__(self, data: dict[str, Any], headers: dict[str, str]) -> None:
        self.code, self.problems = data.get("code"), data.get("errors") or []
        details = f": {describe_problems(self.problems)}" if self.problems else ""
        text = f"Server error: {data.get('message')}{details} (code: {self.code})"
        for word in " ".join(headers.values()).split():  # the message is logged and saved, and may quote a token
            text = text.replace(word, HIDDEN) if len(word) >= SHORTEST_TOKEN else text
        super().__init__(text)


@cache
def _client_class() -> Any:
    from openenv.core.generic_client import GenericEnvClient

    class OneConnection(GenericEnvClient):
        async def _ensure_connected(self) -> None:
            """Never reconnect: a new socket would continue in a new environment that was never reset."""

        async def _receive(self) -> Any:
            if (reply := await super()._receive()).get("type") == "error":
                raise ServerError(reply.get("data", {}), self._headers)
            return reply

    return OneConnection


class Server:
    """An OpenEnv server's settings and action schema, which all episodes on it share."""

    def __init__(self, settings: EnvironmentSettings, warn_once: Callable[[str], None]) -> None:
        self.settings, self.warn_once, self._headers = settings, warn_once, settings.filled_headers()
        self.template = Template(settings.observation, "environment.observation") if settings.observation else None
        self.has_admitted = False  # whether any episode has connected
        self.worst_reward = 0.0  # of any step so far. An invalid action gets it, so that it cannot dodge a cost
        self._connect_timeout = min(CONNECT_TIMEOUT, settings.timeout / 2)
        self._schema: asyncio.Task[dict[str, Any] | None] | None = None

    def new_episode(self) -> "OpenEnv":
        # A server answers no ping while a step blocks its event loop, so only environment.timeout may end the wait.
        # Pings are still sent, to keep the connection open in proxies.
        client = _client_class()(
            self.settings.use,
            self._connect_timeout,
            message_timeout_s=2 * self.settings.timeout,
            websocket_ping_timeout_s=None,
            headers=self._headers,
        )
        return OpenEnv(self, client)

    async def action_schema(self) -> dict[str, Any] | None:
        """Return the JSON schema of the server's actions, or None if it gives none. It is fetched only once."""
        self._schema = self._schema or asyncio.create_task(self._fetch_schema())
        return await asyncio.shield(self._schema)

    async def _fetch_schema(self) -> dict[str, Any] | None:
        import httpx

        address = re.sub("^ws", "http", str(self.settings.use)).rstrip("/")
        with suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
            async with httpx.AsyncClient(headers=self._headers, timeout=self._connect_timeout) as client:
                return dict((await client.get(f"{address}/schema")).json()["action"])
        return None


class OpenEnv:
    """An environment that forwards one episode's `reset` and `step` to an OpenEnv server."""

    def __init__(self, server: Server, client: Any) -> None:
        self._server, self._client = server, client
        self._field, self._template = server.settings.action_field, server.template

    async def reset(self, seed: int, row: Row) -> Content:
        from websockets.exceptions import ConnectionClosed, InvalidStatus

        try:
            await self._client.connect()
            self._server.has_admitted = True
            result = await self._client.reset(**{**_as_json(row), "seed": seed})
        except (ConnectionError, ConnectionClosed) as error:
            statuses = {cause.response.status_code for cause in causes(error) if isinstance(cause, InvalidStatus)}
            if statuses & {401, 403} and not self._server.has_admitted:  # later, it may be a proxy during a restart
                raise InputError(
                    f"{error}. If the server needs a token, set "
                    'environment.headers = { Authorization = "Bearer ${NAME}" }, with the token in the variable NAME'
                ) from None
            raise Unavailable(str(error)) from error
        except ServerError as error:
            if error.code == "CAPACITY_REACHED":
                raise Unavailable(str(error), is_full=True) from error
            raise
        return self._content(result.observation)

    async def step(self, text: str) -> tuple[Content, Any, bool]:
        try:
            action = {self._field: text} if self._field else json.loads(text)
            json.dumps(action, allow_nan=False, ensure_ascii=False).encode()  # Python reads more than JSON allows
        except (ValueError, RecursionError):
            action = None
        if not isinstance(action, dict):
            return "The action must be one JSON object.", self._server.worst_reward, False
        try:
            result = await self._client.step(action)
        except ServerError as error:
            if error.code != "VALIDATION_ERROR":
                raise
            if not is_actions_fault(action, error.problems, await self._server.action_schema()):
                raise
            if self._field and any(problem.get("type") in ("missing", "extra_forbidden") for problem in error.problems):
                self._server.warn_once(
                    f"The server rejected an action. Is environment.action_field, {self._field!r}, the only "
                    "field that its actions need?"
                )
            return "The action was rejected as invalid.", self._server.worst_reward, False
        if self._server.settings.on_failure != "unscored" and math.isfinite(result.reward or 0):
            self._server.worst_reward = min(self._server.worst_reward, result.reward or 0)
        parts = (result.metadata or {}).get(PARTS_KEY)
        is_split = isinstance(parts, dict) and math.isclose(sum(parts.values()), result.reward or 0, abs_tol=1e-9)
        return self._content(result.observation), parts if is_split else result.reward, result.done

    async def close(self) -> None:
        await self._client.close()

    def _content(self, observation: dict[str, Any]) -> Content:
        """Return what the policy sees of an observation: the pictures in it, and then its text."""
        names, served = self._server.settings.image_fields, observation.get(IMAGES_KEY)
        if not names and isinstance(served, list) and served and str(served[0]).startswith(DATA_URL):
            names = [IMAGES_KEY]
        _require_fields(observation, names, "image_fields")
        parts = [{"type": "image", "image": picture} for name in names for picture in _pictures(observation[name])]
        text = self._text({key: value for key, value in observation.items() if key not in names})
        return [*parts, {"type": "text", "text": text}] if parts else text

    def _text(self, observation: dict[str, Any]) -> str:
        if self._template is None:  # the metadata is for the trainer, and may give the answer away
            return json.dumps(
                {key: value for key, value in observation.items() if key != "metadata"}, ensure_ascii=False
            )
        _require_fields(observation, self._template.columns, "observation")
        return self._template.fill({key: "" if value is None else value for key, value in observation.items()})


def _require_fields(observation: dict[str, Any], names: Iterable[str], key: str) -> None:
    for name in names:
        if name not in observation:
            hint = suggestion(name, observation)
            raise InputError(f"environment.{key} names {name!r}, which the server does not send. {hint}")


def _pictures(field: Any) -> list[bytes | PIL.Image.Image]:
    """Return the pictures in a field, which may be empty. Each is a file in base64, or rows of pixels from 0 to 255."""
    if not field:
        return []
    if isinstance(field, str):
        return [b64decode(field.rpartition(",")[2])]  # a data URL has a header before its comma
    if isinstance(field[0], str) or np.ndim(field[0]) == 3:
        return [picture for item in field for picture in _pictures(item)]
    return [PIL.Image.fromarray(np.array(field, dtype=np.uint8))]


def _as_json(row: Row) -> dict[str, Any]:
    """Convert a row to JSON values: a non-finite number becomes null, and any other type text."""
    return json.loads(json.dumps(dict(row), default=str), parse_constant=lambda _: None)
