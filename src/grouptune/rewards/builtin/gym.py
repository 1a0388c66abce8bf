"""The built-in reward `reasoning-gym`, which scores an answer with the checker of the row's task."""

import base64
import json
import pickle
from collections.abc import Sequence
from pathlib import Path

from grouptune.core.episodes import Answer
from grouptune.core.errors import InputError
from grouptune.rewards.protocol import BuiltIn, Context, Setup, built_in
from grouptune.usercode.processes import TimedProcess
from grouptune.usercode.sandbox import find_sandbox, no_sandbox

WORKER = Path(__file__).with_name("gym_worker.py")
COLUMNS = ("question", "answer", "metadata", "task", "options")


@built_in("reasoning-gym", "tag", "exact", "timeout", "sandbox")
class GymReward(BuiltIn):
    """Pay what the checker of the row's reasoning-gym task gives the final answer, from 0 to 1."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if any(column not in next(iter(table)) for table in setup.tables for column in COLUMNS):
            raise InputError('the reward "reasoning-gym" needs the rows of a task, as from "reasoning-gym:chain_sum"')
        sandbox = find_sandbox() if self.settings.sandbox else no_sandbox
        self._process = TimedProcess(WORKER, sandbox, "runs reasoning-gym's checkers", self.settings.time_limit())

    def __call__(self, answers: Sequence[Answer], context: Context) -> list[float | Exception]:
        questions = list(map(self._question, answers))
        replies = {question: self._process.ask(question) for question in dict.fromkeys(questions)}
        context.counts["timeouts"] = [replies[question] is None for question in questions]
        return [
            RuntimeError(f"the task's checker raised {error}")
            if error
            else score >= 1
            if self.settings.exact
            else score
            for score, error in (json.loads(replies[question] or '[0, ""]') for question in questions)
        ]

    def _question(self, answer: Answer) -> str:
        """Encode a row and its answer as one line. It is pickled, since JSON would change the metadata's tuples."""
        row = {column: answer.prompt.row[column] for column in COLUMNS}
        return base64.b64encode(pickle.dumps((row, self.final_answer(answer).strip()))).decode()
