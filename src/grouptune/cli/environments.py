"""The commands for environments."""

from typing import Annotated

import typer

from grouptune.cli.messages import report_errors

app = typer.Typer()


@app.command()
def serve(
    environment: Annotated[str, typer.Argument(help="consulting, or file.py:Class")],
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    sessions: Annotated[int, typer.Option(min=1, help="Episodes that may be open at once.")] = 128,
) -> None:
    """Run an environment as an OpenEnv server. Its actions and observations have one field, 'text'."""
    from grouptune.envs.openenv_client import require_openenv

    with report_errors():
        require_openenv()
        from grouptune.envs import openenv_server

        openenv_server.serve(environment, host, port, sessions)
