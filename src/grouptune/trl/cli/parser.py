"""Defines `TrlParser`, which fills a script's dataclasses from the command line and from a YAML file."""

import argparse
import copy
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import Field, field, fields, is_dataclass, make_dataclass
from pathlib import Path
from typing import Any, get_args

import yaml
from transformers import HfArgumentParser

from grouptune.core.errors import InputError, first_line, suggestion
from grouptune.trl.cli.arguments import ModelConfig
from grouptune.trl.configs.classes import Config

log = logging.getLogger(__name__)


class TrlParser(HfArgumentParser):
    """Parses a script's options as `HfArgumentParser` does, with defaults from the YAML file of `--config`."""

    def __init__(self, dataclass_types: Any = None, **kwargs: Any) -> None:
        kinds: list[Any] = [dataclass_types] if is_dataclass(dataclass_types) else list(dataclass_types or ())
        if owner := next((kind for kind in kinds if "config" in _options(kind)), None):
            raise InputError(f"{owner.__name__} has a field named 'config', which is kept for the YAML file's path")
        super().__init__([_without_clashes(kind, kinds) for kind in kinds], **kwargs)

    def parse_args_and_config(
        self,
        args: Iterable[str] | None = None,
        return_remaining_strings: bool = False,
        fail_with_unknown_args: bool = True,
        separate_remaining_strings: bool = False,
    ) -> tuple[Any, ...]:
        """Return an instance of each dataclass, and put the YAML file's `env` table into the environment.

        With `return_remaining_strings` the unknown options follow, as one list or as the file's and the command line's.
        """
        finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        finder.add_argument("--config")
        found, words = finder.parse_known_args(sys.argv[1:] if args is None else list(args))
        unknown = self.set_defaults_with_config(**_read_config(Path(found.config))) if found.config else []
        if unknown and not return_remaining_strings:
            keys = [word.removeprefix("--") for word in unknown[::2]]
            hint = suggestion(keys[0], (action.dest for action in _actions(self)))
            problem = f"Unknown arguments from config file {found.config}: {', '.join(keys)}. {hint}"
            if fail_with_unknown_args:
                raise InputError(problem)
            log.warning(problem)
        parsed = self.parse_args_into_dataclasses(words, return_remaining_strings)
        if not return_remaining_strings:
            return parsed
        return (*parsed[:-1], *([unknown, parsed[-1]] if separate_remaining_strings else [unknown + parsed[-1]]))

    def parse_args_into_dataclasses(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        parsed = super().parse_args_into_dataclasses(*args, **kwargs)
        trusts = any(isinstance(item, Config) and item.trust_remote_code for item in parsed)
        for item in parsed:
            if isinstance(item, ModelConfig):  # where scripts for earlier versions of TRL look for it
                item.trust_remote_code |= trusts
        return parsed

    def set_defaults_with_config(self, **kwargs: Any) -> list[str]:
        """Make these values the defaults, in subcommands too, and return the unknown ones as command-line words."""
        known = [action for action in _actions(self) if action.dest in kwargs]
        for action in known:
            action.default, action.required = kwargs[action.dest], False
        used = {action.dest for action in known}
        return [word for key, value in kwargs.items() if key not in used for word in (f"--{key}", str(value))]

    @staticmethod
    def _parse_dataclass_field(parser: argparse.ArgumentParser, field: Field[Any]) -> None:
        """Add a field's option to the parser. An optional number also takes "none", and a flag needs no value."""
        kinds, known = get_args(field.type), len(parser._actions)
        HfArgumentParser._parse_dataclass_field(parser, copy.copy(field))  # it rewrites the field's type
        action = parser._actions[known]
        if set(kinds) == {bool, type(None)}:
            action.nargs, action.const = "?", True
        elif type(None) in kinds and str not in kinds and action.type in (int, float):
            convert = action.type
            action.type = lambda text: None if text.lower() in ("none", "null") else convert(text)


def _options(kind: Any) -> set[str]:
    return {item.name for item in fields(kind) if item.init}


def _without_clashes(kind: type, kinds: list[type]) -> type:
    """Return the config class `kind`, without any options that one of the script's own dataclasses also has.

    Our configs keep names from earlier versions, such as `max_seq_length`, which a newer script is free to use.
    """
    own = {name for other in kinds if not issubclass(other, Config | ModelConfig) for name in _options(other)}
    if not issubclass(kind, Config | ModelConfig) or not (clashes := own & _options(kind)):
        return kind
    hidden = [
        (item.name, Any, field(default=item.default, init=False)) for item in fields(kind) if item.name in clashes
    ]
    subclass = make_dataclass(kind.__name__, hidden, bases=(kind,))
    subclass.__module__ = __name__
    return subclass


def _actions(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from (inner for subcommand in action.choices.values() for inner in _actions(subcommand))
        else:
            yield action


def _read_config(file: Path) -> dict[str, Any]:
    """Read the options in a YAML file, and put its `env` table into the environment."""
    try:
        config = yaml.safe_load(file.read_text(encoding="utf-8"))
    except (OSError, ValueError, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)  # the parser's own message quotes the line, which may be a secret
        cause = f"it is not valid YAML at line {mark.line + 1}" if mark else first_line(error)
        raise InputError(f"--config {file}: {cause}") from None
    if not isinstance(config, dict) or not isinstance(variables := config.pop("env", {}), dict):
        raise InputError(f"--config {file} must contain a YAML mapping, and so must its `env`")
    os.environ.update({str(name): str(value) for name, value in variables.items()})
    return {str(key): value for key, value in config.items()}
