"""Adapt environments written for TRL, which have `reset(**row)`, methods that are tools, and maybe `get_reward`."""

import inspect
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from grouptune.core.episodes import Row
from grouptune.core.errors import InputError, suggestion
from grouptune.usercode.threads import finished

Factory = Callable[[], Any]


class Pool:
    """Keep TRL environments for reuse. Each serves one episode until it is scored, and more are made as needed."""

    def __init__(self, factories: Factory | Mapping[str, Factory]) -> None:
        self._is_routed = isinstance(factories, Mapping)
        self._factories = dict(factories) if isinstance(factories, Mapping) else {"": factories}
        self._instances = {name: [factory()] for name, factory in self._factories.items()}
        self._taken, self._lock = set[int](), threading.Lock()  # the ids of the instances that are in use
        self._classes = list(dict.fromkeys(type(first) for [first] in self._instances.values()))
        if lacking := [kind for kind in self._classes if not callable(getattr(kind, "reset", None))]:
            raise InputError(f"the environment {lacking[0].__name__} needs a reset method")

    def __call__(self) -> "PooledEnvironment":
        return PooledEnvironment(self)

    def rewards(self) -> list[Callable[..., Any]]:
        """Return a reward function for each environment class that has `get_reward`, named after the class."""
        return [_reward_of(kind) for kind in self._classes if hasattr(kind, "get_reward")]

    def take(self, row: Row) -> tuple[Any, Row]:
        """Reserve an environment for a row, and return it with the keyword arguments for its `reset`."""
        name = str(row.get("environment")) if self._is_routed else ""
        if name not in self._factories:
            raise InputError(f"a row asks for the environment {name!r}. {suggestion(name, self._factories)}")
        with self._lock:
            instance = next((each for each in self._instances[name] if id(each) not in self._taken), None)
            if instance is None:
                self._instances[name].append(instance := self._factories[name]())
            self._taken.add(id(instance))
        arguments = {key: value for key, value in row.items() if key != "environment" or not self._is_routed}
        return instance, arguments

    def free(self, instances: Iterable[Any]) -> None:
        """Let later episodes have these environments."""
        with self._lock:
            self._taken -= set(map(id, instances))


def _reward_of(kind: Any) -> Callable[..., Any]:
    def reward(environments: list[Any]) -> list[Any]:
        return [finished(own.get_reward()) if type(own) is kind else None for own in environments]

    reward.__name__ = kind.__name__
    return reward


class PooledEnvironment:
    """Give one pooled TRL environment grouptune's interface. It has no `close`, which TRL would treat as a tool."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.instance: Any = None

    def reset(self, seed: int, row: Row) -> Any:
        self.instance, arguments = self._pool.take(row)
        names = (name for name, _ in inspect.getmembers(type(self.instance), inspect.isfunction))
        self.tools = [getattr(self.instance, n) for n in names if n[0] != "_" and n not in ("reset", "get_reward")]
        return self.instance.reset(**arguments)
