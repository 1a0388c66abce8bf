"""The built-in reward `math`."""

import json
import queue
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import IO

from grouptune.episodes import Answer, is_missing
from grouptune.errors import TrainingError
from grouptune.rewards.final_answer import final_answer
from grouptune.rewards.protocol import Context, Reward, Setup, built_in


@dataclass(frozen=True)
class Grade:
    correct: float | None  # None if the gold answer cannot be read
    gold: str = ""  # as parsed
    answer: str = ""
    timed_out: bool = False


class Grader:
    """Grades answers in a worker process, which is restarted when an answer takes longer than `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._worker: _Worker | None = None
        self._lock = threading.Lock()

    def grade(self, gold: str, answer: str, as_trl: bool = False) -> Grade:
        with self._lock:
            return self._grade(gold, answer, as_trl)

    def _grade(self, gold: str, answer: str, as_trl: bool) -> Grade:
        self._worker = self._worker or _Worker()
        reply = None
        try:
            reply = self._worker.ask(json.dumps([gold, answer, as_trl]), self._seconds)
        finally:
            if reply is None:  # also after Ctrl-C, or the late reply would answer the next question
                self._worker.stop()
                self._worker = None
        return Grade(0.0, timed_out=True) if reply is None else Grade(*json.loads(reply))


class _Worker:
    def __init__(self) -> None:
        command = [sys.executable, "-m", "grouptune.rewards.math_worker"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
        assert process.stdin is not None
        self._questions = process.stdin
        self._replies: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self.stop = weakref.finalize(self, _kill, process)
        threading.Thread(target=_forward_lines, args=(process.stdout, self._replies), daemon=True).start()
        if self._replies.get() is None:  # its imports do not count against the time limit
            raise TrainingError("The process that grades maths did not start; its error is above.")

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


def _gold_text(gold: object) -> str:
    if is_missing(gold):
        return ""
    return format(Decimal(str(gold)), "f") if isinstance(gold, float) else str(gold)  # 1e-05 would read as e - 5


class MathReward:
    """1 if the final answer equals the row's gold answer, as math-verify judges."""

    def __init__(self, name: str, column: str, tag: str, seconds: float) -> None:
        self.column = column
        self._name, self._tag, self._grader = name, tag, Grader(seconds)

    def __call__(self, answers: Sequence[Answer], context: Context) -> list[float | None]:
        golds = [answer.prompt.row.get(self.column) for answer in answers]
        pairs = [
            (_gold_text(gold), final_answer(answer, self._tag)) for gold, answer in zip(golds, answers, strict=True)
        ]
        grades = {pair: self._grader.grade(*pair) if pair[0].strip() else Grade(None) for pair in dict.fromkeys(pairs)}
        context.metrics[f"rewards/{self._name}/timeouts"] = [sum(grades[pair].timed_out for pair in pairs)]
        context.metrics[f"rewards/{self._name}/no_gold"] = [sum(grades[pair].correct is None for pair in pairs)]
        return [grades[pair].correct for pair in pairs]


@built_in("math", "column", "tag", "timeout")
def _math(setup: Setup) -> Reward:
    return MathReward(setup.name, setup.settings.column or "answer", setup.settings.tag, setup.settings.timeout)
