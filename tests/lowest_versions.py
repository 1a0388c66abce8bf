"""Run a short set of tests with every dependency at the lowest version that pyproject.toml declares.

    .venv/bin/python tests/lowest_versions.py FOLDER [pytest's arguments]

FOLDER becomes a second environment. It holds the older packages, and takes all others, torch among them, from this one.
"""

import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import version
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement

# Between them, these use every dependency.
TESTS = [
    "test_seeded_curves",
    "test_cli",
    "test_recipe",
    "test_user_files",
    "test_tables",
    "test_photos",
    "test_call_formats",
    "test_loading",
    "test_adapters",
    "test_gguf",
    "test_hub",
    "test_exported_behaviour",
    "test_json_reward",
    "test_judge_reward",
    "test_report",
    "test_chat_protocol",
    "test_served_model",
    "test_log_forms",
]


def lowest_pins():
    """Return a pin for each declared lower bound, unless that version is the one installed here."""
    project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())["project"]
    declared = map(Requirement, chain(project["dependencies"], *project["optional-dependencies"].values()))
    pins = [
        Requirement(f"{needed.name}=={bound.version}")
        for needed in declared
        for bound in needed.specifier
        if bound.operator == ">="
    ]
    return [str(pin) for pin in pins if version(pin.name) not in pin.specifier]


def main(folder, *arguments):
    venv.create(folder, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (packages / "development.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    python, pins = str(Path(folder, "bin", "python")), lowest_pins()
    print(*pins, flush=True)
    # Development tools, such as TRL, may ask for newer versions than a user needs.
    subprocess.run([python, "-m", "pip", "install", "-q", "--no-compile", "--no-warn-conflicts", *pins], check=True)
    # The newer packages declare pytest plugins that the older ones, which hide them, do not have.
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    files = {file.stem: file for file in Path(__file__).parent.rglob("test_*.py")}
    command = [python, "-m", "pytest", "-p", "xdist.plugin", "-m", "not slow", *(files[name] for name in TESTS)]
    sys.exit(subprocess.run([*command, *arguments], env=env).returncode)


if __name__ == "__main__":
    main(*sys.argv[1:])
