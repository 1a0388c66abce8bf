"""Import the tools and the environment that a recipe names."""

import inspect
from collections.abc import Callable
from typing import Any

from grouptune.core.errors import InputError, suggestion
from grouptune.core.fields import callable_name, is_address
from grouptune.rewards.builtin.json_schemas import read_json_file
from grouptune.rollouts.environments.consulting import Consulting
from grouptune.rollouts.environments.openenv_client import Server, require_openenv
from grouptune.rollouts.environments.settings import EnvironmentSettings, ToolSettings
from grouptune.rollouts.environments.tools import Tool
from grouptune.usercode.calling import Importer

BUILT_IN = {"consulting": Consulting}


def find_tools(settings: EnvironmentSettings, importer: Importer) -> list[Tool]:
    """Import the recipe's tools. One that has a schema of its own is returned as a dict of `use` and `schema`."""

    def find(tool: Any) -> Any:
        if not isinstance(tool, ToolSettings):
            return importer.find(tool) if isinstance(tool, str) else tool
        schema = read_json_file(tool.given_schema) if isinstance(tool.given_schema, str) else tool.given_schema
        return {"use": find(tool.use), "schema": schema}

    return list(map(find, settings.tools))


def environment_factory(
    settings: EnvironmentSettings, importer: Importer, warn_once: Callable[[str], None]
) -> Callable[[], Any] | None:
    """Return a function that makes a new environment for each episode, or None if the recipe has only tools."""
    if (use := settings.use) is None:
        return None
    if is_address(use):
        require_openenv()
        return Server(settings, warn_once).new_episode
    make = _find_class(use, importer) if isinstance(use, str) else use
    signature = inspect.signature(make)
    try:
        signature.bind_partial(**settings.kwargs)  # first, because a misspelt name also makes the right one missing
        signature.bind(**settings.kwargs)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "no arguments"
        raise InputError(f"environment.kwargs: {error}. {callable_name(make)} takes {takes}") from None
    return (lambda: make(**_own_copy(settings.kwargs))) if settings.kwargs else make


def _own_copy(value: Any) -> Any:
    """Copy nested lists and dicts, so that no episode changes another's. Objects such as clients stay shared."""
    if type(value) is dict:
        return {key: _own_copy(item) for key, item in value.items()}
    return [_own_copy(item) for item in value] if type(value) is list else value


def _find_class(use: str, importer: Importer) -> Callable[..., Any]:
    if ".py:" in use:
        make = importer.find(use, "class")
        if isinstance(make, type) and not hasattr(make, "reset"):
            raise InputError(f"{use}: an environment needs the methods reset(seed, row) and step(text)")
        return make
    if use not in BUILT_IN:
        raise InputError(
            f"{use!r} is not a built-in environment. {suggestion(use, BUILT_IN)} "
            'Name a class of your own as "file.py:Class", or an OpenEnv server as "http://host:port".'
        )
    return BUILT_IN[use]
