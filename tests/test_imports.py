"""Each package imports only what the table in docs/internals.md allows."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import interface
import pytest

import grouptune

SOURCE = Path(grouptune.__file__).parent
PAGE = (Path(__file__).parents[1] / "docs" / "internals.md").read_text(encoding="utf-8")
TABLE = PAGE[PAGE.index("## Packages") :].split("\n## ")[0]
MAY_IMPORT = {name: re.findall(r"`(\w+)`", rest) for name, rest in re.findall(r"(?m)^\| `(\w+)` \|.*\|(.*)\|$", TABLE)}


def below(package):
    return {package}.union(*map(below, MAY_IMPORT[package]))


def imported(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


@pytest.mark.parametrize("package", sorted(file.parent.name for file in SOURCE.glob("*/__init__.py")))
def test_a_package_imports_only_what_it_may(package):
    files = [file for file in (SOURCE / package).rglob("*.py") if "starters" not in file.parts]  # those are users' code
    names = [name for file in files for name in imported(file)]
    assert not [name for name in names if name.partition(".")[0] == "trl"]
    own = [
        name for name in names if name.startswith("grouptune.") and not (package == "recipe" and "settings." in name)
    ]
    assert [name for name in own if name.split(".")[1] not in below(package)] == []


def test_the_code_that_users_copy_imports_only_public_names():
    """`init` writes a starter into a user's folder, where it must keep working with every later release."""
    files = [*(SOURCE / "recipe" / "starters").rglob("*.py"), *(Path(__file__).parents[1] / "examples").rglob("*.py")]
    own = {name for file in files for name in imported(file) if name.startswith("grouptune.")}
    assert "grouptune.envs.baselines.play" in own
    assert own - set(interface.PINNED.read_text().splitlines()) == set()


def test_the_table_keeps_recipes_out_of_the_engine_and_the_methods():
    assert below("engine") == {"engine", "models", "backends", "tree", "core"}
    assert {name for name in MAY_IMPORT if "recipe" in below(name)} == {"recipe", "training", "commands", "trl"}


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("commands", {"torch", "numpy", "pydantic"}),
        ("report.command", {"torch", "transformers"}),
        ("tree.packing", {"torch"}),
        ("recipe.loading", {"torch"}),
        ("loops.engine", {"grouptune.recipe", "grouptune.training", "grouptune.methods"}),
    ],
)
def test_a_module_loads_nothing_that_it_does_not_need(module, heavy):
    script = f"import sys, grouptune.{module}; print(*sys.modules)"
    assert heavy & set(subprocess.check_output([sys.executable, "-c", script], text=True).split()) == set()
