"""The interface of an environment, and the checks on what it returns."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import PIL.Image

from grouptune.core.episodes import Answer, Chat, Row
from grouptune.data.chat.messages import without_images
from grouptune.rewards.protocol import Context, Reward
from grouptune.rewards.settings import OnFailure
from grouptune.rollouts.environments.content import read_content

TOTAL_REWARD = "environment"  # the name of the summed reward in the log
FIRST_TRAINING_SEED = 1_000_000  # those below are kept for evaluation

Observation = str | PIL.Image.Image | Sequence[Any] | None  # a sequence has messages, or the parts of one


class Environment(Protocol):
    """A multi-turn environment. Each method may be async. It may also have `close()` and a list of `tools`."""

    def reset(self, seed: int, row: Row) -> Observation: ...

    def step(self, text: str) -> tuple[Observation, float | Mapping[str, float], bool]: ...


class Unavailable(ConnectionError):
    """An environment's server is full or down at `reset`. The episode has not begun, so it can wait and retry."""

    def __init__(self, message: str, is_full: bool = False) -> None:
        super().__init__(message)
        self.is_full = is_full


class EnvironmentReward(Reward):
    """Pay each episode the sum of the rewards that its environment gave it, step by step."""

    def __init__(self, on_failure: OnFailure) -> None:
        self.on_failure = on_failure

    def score(self, answer: Answer, context: Context) -> float | None:
        return self.earned_before_failure(answer)

    def earned_before_failure(self, answer: Answer) -> float:
        return math.fsum(answer.conversation.parts.values()) if answer.conversation else 0.0


@dataclass(frozen=True)
class Step:
    """An environment's reply to one turn of the policy."""

    observation: Observation
    reward: Mapping[str, float]  # by part; a bare number is under TOTAL_REWARD
    done: bool


def read_step(result: Any, taken: Collection[str] = ()) -> Step:
    """Check what an environment's `step` returned, and raise TypeError if it is malformed."""
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise TypeError(f"step must return (observation, reward, done), not {result!r:.80}")
    observation, reward, done = result
    if done not in (True, False):
        raise TypeError(f"step must return (observation, reward, done), and its done is {done!r:.40}")
    return Step(observation, {} if reward is None else read_reward(reward, TOTAL_REWARD, taken), bool(done))


def read_reward(reward: Any, total: str, taken: Collection[str]) -> dict[str, float]:
    """Return a reward by its parts, or raise TypeError. A bare number is under `total`, which prefixes a taken name."""
    parts = reward if isinstance(reward, Mapping) else {total: reward}
    if not all(hasattr(value, "__float__") and math.isfinite(value) for value in parts.values()):
        raise TypeError(f"the {total}'s reward must be a finite number or a dict of such, not {reward!r:.80}")
    return {f"{total}_{name}" if name in taken else str(name): float(value) for name, value in parts.items()}


def read_observation(observation: Any) -> Chat:
    """Convert an environment's observation to chat messages, or raise TypeError if it is malformed."""
    items = observation if isinstance(observation, list | tuple) else [observation]
    if not items or not all(isinstance(item, Mapping) and isinstance(item.get("role"), str) for item in items):
        items = [{"role": "user", "content": observation}]
    messages = [{**message, "content": read_content(message.get("content"))} for message in items]
    if any(message["content"] is None for message in messages):
        raise TypeError(
            "an observation must be text, a PIL image, a list of images and texts, or messages with a 'role' and such "
            f"a 'content', not {observation!r:.80}"
        )
    return messages


def final_observation(observation: Any) -> Chat:
    """Convert an episode's last observation to messages, without its pictures. A malformed one is dropped.

    The policy never reads it.
    """
    with suppress(TypeError, ValueError):
        return without_images(read_observation(observation or None))
    return []
