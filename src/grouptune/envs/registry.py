"""An environment's name in a recipe -> a factory for its instances."""

from collections.abc import Callable
from typing import Any

from grouptune.envs.consulting import Consulting
from grouptune.errors import InputError, suggestion
from grouptune.usercode import Importer

BUILT_IN = {"consulting": Consulting}


def find_environment(use: str, importer: Importer) -> Callable[[], Any]:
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
