"""Run scripts that handle a model's text or code in processes of their own, which can be killed at a time limit."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from grouptune.core.errors import TrainingError
from grouptune.usercode.sandbox import Sandbox, environment
from grouptune.usercode.threads import in_background


@contextmanager
def running(script: Path, sandbox: Sandbox, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Start a script in an empty temporary folder, and afterwards kill it and all that it started."""
    with (
        tempfile.TemporaryDirectory(prefix="grouptune-", ignore_cleanup_errors=True) as folder,
        subprocess.Popen(
            sandbox(script, folder), cwd=folder, env=environment(folder), start_new_session=True, **options
        ) as process,
    ):
        try:
            yield process
        finally:
            kill(process)


def kill(process: subprocess.Popen[bytes]) -> None:
    """Kill a process that `running` started, with the rest of its process group."""
    with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies
        process.kill() if sys.platform == "win32" else os.killpg(process.pid, signal.SIGKILL)


class TimedProcess:
    """Runs a script that answers each input line with a line of JSON, and restarts it if a reply takes too long.

    The script prints a line when it is ready. `job` says what it does, for error messages.
    """

    def __init__(self, script: Path, sandbox: Sandbox, job: str, seconds: float) -> None:
        self._script, self._sandbox, self._job, self._seconds = script, sandbox, job, seconds
        self._pipes: tuple[IO[bytes], IO[bytes]] | None = None
        self._lock, self._cleanup = threading.Lock(), ExitStack()
        weakref.finalize(self, self._cleanup.close)

    def ask(self, question: str) -> Any:
        """Send one line and return the parsed reply, or None if the process hangs or dies."""
        with self._lock:
            reply = b""
            try:
                questions, replies = self._pipes = self._pipes or self._start()
                with suppress(TimeoutError, BrokenPipeError):
                    questions.write(f"{question}\n".encode())
                    questions.flush()
                    reply = in_background(replies.readline).result(self._seconds)
            finally:
                if not reply:  # also after Ctrl-C, or the late reply would answer the next question
                    self._pipes = None
                    with suppress(BrokenPipeError):
                        self._cleanup.close()
            return json.loads(reply) if reply else None

    def _start(self) -> tuple[IO[bytes], IO[bytes]]:
        errors = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (the stack closes it)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        process = self._cleanup.enter_context(running(self._script, self._sandbox, **pipes))
        assert process.stdin and process.stdout  # noqa: PT018
        if not process.stdout.readline():  # its imports do not count against the time limit
            errors.seek(0)
            message = errors.read().decode(errors="replace")
            raise TrainingError(f"The process that {self._job} did not start:\n{message}")
        return process.stdin, process.stdout
