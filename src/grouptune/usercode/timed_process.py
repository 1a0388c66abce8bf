"""A process that answers one line with another, and is killed if it takes too long."""

import queue
import subprocess
import sys
import threading
import weakref
from typing import IO

from grouptune.core.errors import TrainingError


class TimedProcess:
    """Runs `python -m module`, which prints a line when it is ready. `job` says what it does, for error messages."""

    def __init__(self, module: str, job: str, seconds: float) -> None:
        self._module, self._job, self._seconds = module, job, seconds
        self._worker: _Worker | None = None
        self._lock = threading.Lock()

    def ask(self, question: str) -> str | None:
        """The reply to one line. None if the process hangs or dies, in which case the next question gets a new one."""
        with self._lock:
            self._worker = self._worker or _Worker(self._module, self._job)
            reply = None
            try:
                reply = self._worker.ask(question, self._seconds)
            finally:
                if reply is None:  # also after Ctrl-C, or the late reply would answer the next question
                    self._worker.stop()
                    self._worker = None
            return reply


class _Worker:
    def __init__(self, module: str, job: str) -> None:
        command = [sys.executable, "-m", module]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
        assert process.stdin is not None
        self._questions = process.stdin
        self._replies: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self.stop = weakref.finalize(self, _kill, process)
        threading.Thread(target=_forward_lines, args=(process.stdout, self._replies), daemon=True).start()
        if self._replies.get() is None:  # its imports do not count against the time limit
            raise TrainingError(f"The process that {job} did not start; its error is above.")

    def ask(self, question: str, seconds: float) -> str | None:
        """Send one line and return the reply. None if the process hangs or dies, as when an answer exhausts memory."""
        try:
            self._questions.write(question + "\n")
            return self._replies.get(timeout=seconds)
        except (queue.Empty, BrokenPipeError):
            return None


def _forward_lines(lines: IO[str], replies: queue.SimpleQueue[str | None]) -> None:
    with lines:
        for line in lines:
            replies.put(line)
    replies.put(None)


def _kill(process: subprocess.Popen[str]) -> None:
    process.kill()
    process.wait()
