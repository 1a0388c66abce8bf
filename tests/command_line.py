"""Runs the command line in this process, and reads what it wrote."""

import json

from typer.testing import CliRunner

from grouptune.commands import app


def run(*arguments, status=0, **options):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return result


def refusal(*arguments):
    """The last line that a command prints when it refuses its input."""
    return run(*arguments, status=2).stderr.splitlines()[-1]


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def log_of(folder):
    return json.loads((folder / "trainer_state.json").read_text())["log_history"]
