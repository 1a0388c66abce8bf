"""Each package imports only those below it. docs/internals.md has the same table."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import grouptune

SOURCE = Path(grouptune.__file__).parent
HELPERS = {"boxes", "errors", "interrupts", "redaction", "usercode"}  # small, and free of torch
MAY_IMPORT = {
    **dict.fromkeys(("episodes", "recipe", "objectives", "runlog", *HELPERS), ()),
    "tree": ("episodes",),
    "backends": ("tree",),
    "models": ("backends", "recipe"),
    "sampling": ("models",),
    **dict.fromkeys(("data", "rewards"), ("episodes", "recipe")),
    "envs": ("sampling", "data"),
    "methods": ("envs", "rewards", "objectives", "runlog"),
    "distributed": ("models",),
    "doctor": ("runlog",),
    "report": ("doctor",),
    "runs": ("distributed", "runlog"),
    "shipping": ("runs", "data"),
    "training": ("methods", "shipping", "report"),
    **dict.fromkeys(("cli", "trl", "__init__"), ("training",)),
    "__main__": ("cli",),
}


def below(package):
    return {package}.union(*map(below, MAY_IMPORT[package]))


def imported(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


@pytest.mark.parametrize(
    "path", [path for path in SOURCE.iterdir() if path.stem not in ("__pycache__", "py")], ids=lambda path: path.stem
)
def test_a_package_imports_only_what_it_may(path):
    files = [path] if path.is_file() else path.rglob("*.py")
    names = [name for file in files if "starters" not in file.parts for name in imported(file)]  # those are users' code
    own = {name.split(".")[1] for name in names if name.startswith("grouptune.")}
    assert own - below(path.stem) - HELPERS == set()
    assert not [name for name in names if name.partition(".")[0] == "trl"]


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("commands", {"torch", "numpy", "pydantic"}),
        ("report.command", {"torch", "transformers"}),
        ("tree.packing", {"torch"}),
    ],
)
def test_the_help_the_doctor_and_the_tree_load_nothing_heavy(module, heavy):
    script = f"import sys, grouptune.{module}; print(*sys.modules)"
    assert heavy & set(subprocess.check_output([sys.executable, "-c", script], text=True).split()) == set()
