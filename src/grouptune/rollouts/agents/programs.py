"""Starts a user's agent for one episode, as a function or as a command, and ends it with the episode."""

import asyncio
import base64
import inspect
import json
import os
import shutil
import subprocess
import tempfile
import urllib.request
from collections.abc import Awaitable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from functools import partial
from io import BufferedReader, BytesIO
from pathlib import Path
from typing import Any, Protocol, cast

import PIL.Image

from grouptune.core.episodes import Row
from grouptune.core.errors import InputError
from grouptune.core.fields import callable_name
from grouptune.core.files import to_json
from grouptune.rollouts.agents.settings import AgentSettings
from grouptune.server.hosting import LOOPBACK
from grouptune.usercode.calling import Importer, contained
from grouptune.usercode.processes import kill
from grouptune.usercode.threads import finished, in_background

OUTPUT_BYTES = 2**20  # that are kept of the end of a command's output
ERROR_BYTES = 2**12  # the same for its standard error
ACCOUNT_VARIABLES = ("OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_ORGANIZATION", "OPENAI_PROJECT_ID")


class Program(Protocol):
    """An agent's code."""

    def running(self, row: Row, base_url: str, api_key: str) -> AbstractContextManager[Future[Any]]:
        """Start the agent on a row, and yield the future of its result. Leaving the block ends it, where possible."""


class CommandFailed(RuntimeError):
    """An agent's command ended with an error, or printed no result."""


def find_program(settings: AgentSettings, importer: Importer) -> Program:
    """Return the agent that the settings name, or raise InputError if it cannot be run."""
    _exempt_loopback_from_proxy()  # before the agent's file is imported, since it may make a client then
    return _Command(settings) if settings.command else _Function(settings, importer)


class _Function:
    """Calls a Python function in a thread of its own. A coroutine runs on the event loop that users' code shares."""

    def __init__(self, settings: AgentSettings, importer: Importer) -> None:
        assert settings.use is not None
        self._solve = importer.find(settings.use) if isinstance(settings.use, str) else settings.use
        try:
            inspect.signature(self._solve).bind("row", "base_url", "api_key")
        except TypeError as error:
            name = callable_name(self._solve)
            raise InputError(f"agent.use: {name} must take (row, base_url, api_key): {error}") from None

    @contextmanager
    def running(self, row: Row, base_url: str, api_key: str) -> Iterator[Future[Any]]:
        ended = Future[None]()
        own_row = deepcopy(dict(row))  # an agent may well append to the row's messages

        def solve() -> Any:
            result = self._solve(own_row, base_url, api_key)
            return finished(_until(ended, result)) if isinstance(result, Awaitable) else result

        try:
            yield in_background(partial(contained, solve))
        finally:
            ended.set_result(None)


class _Command:
    """Runs a program in a process group of its own, and reads its result from what it prints."""

    def __init__(self, settings: AgentSettings) -> None:
        self._command, self._folder = settings.command, settings.folder or "."
        self._prints_reward = settings.output == "reward"
        if not Path(self._folder).is_dir():
            raise InputError(f"agent.folder: {self._folder} is not a folder")
        program = self._command[0]
        if not shutil.which(Path(self._folder, program) if os.path.dirname(program) else program):
            hint = ". Make each argument an item of the list" * (" " in program)
            raise InputError(f"agent.command: there is no program {program!r} that can be run{hint}")

    @contextmanager
    def running(self, row: Row, base_url: str, api_key: str) -> Iterator[Future[Any]]:
        variables = {name: value for name, value in os.environ.items() if name not in ACCOUNT_VARIABLES}
        # LangChain and LiteLLM prefer the older name of the address.
        variables |= {"OPENAI_BASE_URL": base_url, "OPENAI_API_BASE": base_url, "OPENAI_API_KEY": api_key}
        with tempfile.TemporaryFile() as line:  # unlike a pipe, it takes a large row that the program never reads
            line.write(f"{to_json(row, default=_as_text)}\n".encode())
            line.seek(0)
            process = subprocess.Popen(
                self._command,
                stdin=line,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=self._folder,
                env=variables,
                start_new_session=True,
            )
        result = in_background(partial(self._result, process))
        try:
            yield result
        finally:
            if not result.done():
                kill(process)

    def _result(self, process: subprocess.Popen[bytes]) -> Any:
        """Wait for the program, and return the text that it printed, or the reward in its last line."""
        pipes = (process.stdout, OUTPUT_BYTES + 1), (process.stderr, ERROR_BYTES)
        readers = [in_background(partial(_tail, cast(BufferedReader, pipe), size)) for pipe, size in pipes]
        status = process.wait()
        kill(process)  # what it has left running would hold the pipes open
        output, errors = (reader.result() for reader in readers)
        text, complaint = (own.decode(errors="replace").strip() for own in (output, errors))
        if status:
            last_line = complaint.rpartition("\n")[2]
            raise CommandFailed(f"the command ended with status {status}. {last_line}\n{complaint}".strip())
        if not self._prints_reward:
            if len(output) > OUTPUT_BYTES:
                raise CommandFailed(f"the command printed more than {OUTPUT_BYTES:,} bytes as its final text")
            return text or None
        try:
            return json.loads(last_line := text.rpartition("\n")[2])
        except ValueError:
            raise CommandFailed(
                f"the command's last line must be its reward, as a JSON number or object, not {last_line!r:.80}. "
                "To score what it prints, add a [[rewards]] table"
            ) from None


def _as_text(cell: Any) -> str:
    """Write a value that JSON has no type for: a picture as a `data:` URL, and bytes in base64."""
    if isinstance(cell, PIL.Image.Image):
        cell.convert("RGBA" if cell.has_transparency_data else "RGB").save(file := BytesIO(), "PNG")
        return f"data:image/png;base64,{_as_text(file.getvalue())}"
    return base64.b64encode(cell).decode() if isinstance(cell, bytes) else str(cell)


def _tail(pipe: BufferedReader, size: int) -> bytes:
    """Read a pipe to its end, and return the last `size` bytes."""
    kept = bytearray()
    with pipe:
        while piece := pipe.read1():
            kept += piece
            del kept[:-size]
    return bytes(kept)


async def _until(ended: Future[None], result: Awaitable[Any]) -> Any:
    """Await a result, and cancel it if `ended` is done first."""
    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    assert task is not None
    ended.add_done_callback(lambda _: loop.call_soon_threadsafe(task.cancel))
    return await result


def _exempt_loopback_from_proxy() -> None:
    """Keep HTTP clients from sending calls of the policy, with the rows in them, to the user's proxy."""
    if not (proxies := urllib.request.getproxies()).keys() - {"no"}:
        return
    for scheme, address in proxies.items():  # a variable would hide the proxies that macOS or Windows has set
        os.environ.setdefault(f"{scheme}_proxy", address)
    hosts = [host.strip() for host in proxies.get("no", "").split(",") if host.strip()]
    exempt = hosts if {LOOPBACK, "*"} & {*hosts} else [*hosts, LOOPBACK]
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(exempt)
