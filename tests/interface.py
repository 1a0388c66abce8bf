"""Lists the public interface. `python tests/interface.py` adds what is new to interface.txt, and removes nothing."""

import dataclasses
import inspect
from pathlib import Path

import typer

import grouptune
import grouptune.envs.baselines
import grouptune.envs.protocol
import grouptune.trl
import grouptune.trl.rewards
from grouptune.commands import app
from grouptune.core.validation import known_keys
from grouptune.recipe.settings import Recipe
from grouptune.training.api import Result

PINNED = Path(__file__).with_suffix(".txt")


def _parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        position = f"{place}: " if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({position}{parameter.name})"


def _python(module):
    for name in module.__all__:
        member, name = getattr(module, name), f"{module.__name__}.{name}"
        yield name
        if inspect.isfunction(member) or name.endswith(("Trainer", "Callback", "Engine")):
            yield from _parameters(name, member)
        public = [attribute for attribute in dir(member) if not attribute.startswith("_")]
        for attribute in public if name.endswith(("Trainer", "Engine")) else ():
            yield f"{name}.{attribute}"
            if name.endswith("Engine") and inspect.isfunction(method := getattr(member, attribute)):
                yield from (line for line in _parameters(f"{name}.{attribute}", method) if "self" not in line)


def present():
    """The options of the two configs are TRL's, and test_trl_options.py pins them."""
    modules = (grouptune, grouptune.trl, grouptune.trl.rewards, grouptune.envs.baselines, grouptune.envs.protocol)
    lines = [line for module in modules for line in _python(module)]
    lines += [f"grouptune.train().{field.name}" for field in dataclasses.fields(Result)]
    for name, command in typer.main.get_command(app).commands.items():
        flags = (flag for parameter in command.params for flag in parameter.opts if flag.startswith("-"))
        lines += [f"grouptune {name}", *(f"grouptune {name} {flag}" for flag in flags)]
    return {*lines, *(f"recipe {key}" for key in known_keys(Recipe))}


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*PINNED.read_text().splitlines(), *present()})))
