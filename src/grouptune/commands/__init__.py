"""Assembles the command line. Each command imports torch only when it runs, so that --help is quick."""

import os
import threading

import typer

from grouptune.commands import diagnosis, environments, exporting, inference, training
from grouptune.core.interrupts import GIVE_UP, SIGNALS

app = typer.Typer(
    help="Post-train Hugging Face models with SFT, preferences, distillation and GRPO.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (training, diagnosis, inference, exporting, environments):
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
