"""Assembles the command line. Each command imports torch only when it runs, so that --help is quick."""

import typer

from grouptune.commands import diagnosis, environments, exporting, inference, training

app = typer.Typer(
    help="Post-train Hugging Face models with SFT, preferences, distillation and GRPO.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (training, diagnosis, inference, exporting, environments):
    app.add_typer(commands.app)
