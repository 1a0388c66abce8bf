"""Serve an environment over the OpenEnv protocol, for `grouptune serve`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvicorn
from openenv.core.env_server.http_server import create_fastapi_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.types import Action, Observation, State

from grouptune.core.samples import content_text
from grouptune.data.chat.messages import images_in
from grouptune.data.images.photos import as_png, open_photo
from grouptune.rollouts.environments.openenv_client import PARTS_KEY
from grouptune.rollouts.environments.protocol import TOTAL_REWARD, read_observation, read_step
from grouptune.usercode.threads import finished


class TextAction(Action):
    """A turn of the policy, as the server receives it."""

    text: str


class TextObservation(Observation):
    """An observation, as the server sends it."""

    text: str


class ImageObservation(TextObservation):
    """An observation with pictures, each a data URL."""

    images: list[str]


def serve(make: Callable[[], Any], host: str, port: int, sessions: int) -> None:
    """Run an OpenEnv server until it is stopped, with a new environment from `make` for each connection."""

    class Served(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True

        def __init__(self) -> None:
            super().__init__()
            self._inner, self._state = make(), State()

        def reset(self, seed: int | None = None, episode_id: str | None = None, **row: Any) -> TextObservation:
            self._state = State(episode_id=episode_id)
            observation = finished(self._inner.reset(seed or 0, row))
            if getattr(self._inner, "tools", None):
                raise TypeError("an environment with tools cannot be served; name its class in the recipe")
            return _to_send(row.get("prompt") if observation is None else observation)

        def step(self, action: TextAction, timeout_s: float | None = None, **_: Any) -> TextObservation:
            step = read_step(finished(self._inner.step(action.text)))
            self._state.step_count += 1
            metadata = {} if TOTAL_REWARD in step.reward else {PARTS_KEY: step.reward}
            reward = sum(step.reward.values())
            return _to_send(step.observation, reward=reward, done=step.done, metadata=metadata)

        @property
        def state(self) -> State:
            return self._state

        def close(self) -> None:
            if hasattr(self._inner, "close"):
                finished(self._inner.close())

    app = create_fastapi_app(Served, TextAction, TextObservation, max_concurrent_envs=sessions)
    # A trainer can be too busy to answer a ping in time.
    uvicorn.run(app, host=host, port=port, log_level="warning", ws_ping_timeout=None)


def _to_send(observation: Any, **fields: Any) -> TextObservation:
    messages = read_observation(observation or "")
    text = "\n\n".join(content_text(message["content"], image="") for message in messages)
    images = [f"data:image/png;base64,{as_png(open_photo(picture, Path()))}" for picture in images_in(messages)]
    return ImageObservation(text=text, images=images, **fields) if images else TextObservation(text=text, **fields)
