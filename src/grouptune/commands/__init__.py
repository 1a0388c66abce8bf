"""Assembles the command line. Each command imports torch only when it runs, so that --help is quick."""

import os
import threading
from typing import Any

import typer
from typer.core import TyperGroup

from grouptune.commands import environments, results, serving, training
from grouptune.commands.console import report_errors
from grouptune.core.interrupts import GIVE_UP, SIGNALS


class _Commands(TyperGroup):
    """Runs every command with its notices printed, and its errors turned into a message and an exit status."""

    def invoke(self, ctx: Any) -> Any:
        with report_errors():
            return super().invoke(ctx)


app = typer.Typer(
    cls=_Commands,
    help="Post-train Hugging Face models with SFT, preferences, distillation and GRPO.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (training, results, serving, environments):
    app.add_typer(commands.app)


def main() -> None:
    """Run the command line. After Ctrl-C or SIGTERM, do not wait for ever for threads that users' code has left."""
    try:
        app(prog_name="grouptune")
    except SystemExit as end:
        if end.code in [128 + number for number in SIGNALS]:
            timer = threading.Timer(GIVE_UP, os._exit, [end.code])
            timer.daemon = True
            timer.start()
        raise
