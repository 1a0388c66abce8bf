"""The interface of an environment, and the checks on what it returns."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from grouptune.core.episodes import Answer, Chat, Row
from grouptune.rewards.protocol import Context, Reward
from grouptune.rewards.settings import OnFailure

TOTAL_REWARD = "environment"  # the name of the summed reward in the log
FIRST_TRAINING_SEED = 1_000_000  # those below are kept for evaluation

Observation = str | Chat | None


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

    def __call__(self, answers: Sequence[Answer], context: Context) -> list[float]:
        return list(map(self.earned_before_failure, answers))

    def earned_before_failure(self, answer: Answer) -> float:
        return math.fsum(answer.conversation.parts.values()) if answer.conversation else 0.0


@dataclass(frozen=True)
class Step:
    """An environment's reply to one turn of the policy."""

    observation: Observation
    reward: Mapping[str, float]  # by part; a bare number is under TOTAL_REWARD
    done: bool


def read_step(result: Any) -> Step:
    """Check what an environment's `step` returned, and raise TypeError if it is malformed."""
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise TypeError(f"step must return (observation, reward, done), not {result!r:.80}")
    observation, reward, done = result
    if done not in (True, False):
        raise TypeError(f"step must return (observation, reward, done), and its done is {done!r:.40}")
    parts = reward if isinstance(reward, Mapping) else {} if reward is None else {TOTAL_REWARD: reward}
    if any(isinstance(value, str) or not math.isfinite(value) for value in parts.values()):
        raise TypeError(f"a step's reward must be a finite number or a dict of such, not {reward!r:.80}")
    return Step(observation, {str(name): float(value) for name, value in parts.items()}, bool(done))


def read_observation(observation: Any) -> Chat:
    """Convert an environment's observation to chat messages, or raise TypeError if it is malformed."""
    if isinstance(observation, str):
        observation = {"role": "user", "content": observation}
    messages = [observation] if isinstance(observation, Mapping) else observation
    if not isinstance(messages, list | tuple) or not messages or not all(map(_is_message, messages)):
        raise TypeError(
            f"an observation must be text, or messages whose 'role' and 'content' are text, not {observation!r:.80}"
        )
    return [{**message, "content": replace_surrogates(message["content"])} for message in messages]


def final_observation(observation: Any) -> Chat:
    """Convert an episode's last observation to messages. A malformed one is dropped, as the policy never reads it."""
    with suppress(TypeError, ValueError):
        return read_observation(observation or None)
    return []


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate with "?". Cut or wrongly decoded output has them, and they cannot be tokenized."""
    return text.encode(errors="replace").decode()


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(value.get(key), str) for key in ("role", "content"))
