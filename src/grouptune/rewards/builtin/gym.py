"""The built-in reward `reasoning-gym`, which scores an answer with the checker of the row's task."""

import base64
import json
import pickle
from collections.abc import Sequence
from pathlib import Path

from grouptune.core.episodes import Answer, Row
from grouptune.core.errors import InputError
from grouptune.rewards.final_answer import final_answer
from grouptune.rewards.protocol import Context, Reward, Setup, built_in
from grouptune.usercode.processes import TimedProcess
from grouptune.usercode.sandbox import find_sandbox, no_sandbox

WORKER = Path(__file__).with_name("gym_worker.py")
COLUMNS = ("question", "answer", "metadata", "task", "options")


class GymReward(Reward):
    """Pay what the checker of the row's task gives the final answer. With `exact`, less than 1 counts as 0."""

    def __init__(self, name: str, tag: str, exact: bool, seconds: float, sandbox: bool = True) -> None:
        self._name, self._tag, self._exact = name, tag, exact
        self._process = TimedProcess(
            WORKER, find_sandbox() if sandbox else no_sandbox, "runs reasoning-gym's checkers", seconds
        )

    def __call__(self, answers: Sequence[Answer], context: Context) -> list[float | Exception]:
        questions = [_question(answer.prompt.row, final_answer(answer, self._tag).strip()) for answer in answers]
        scores = {question: self._score(question) for question in dict.fromkeys(questions)}
        context.metrics[f"rewards/{self._name}/timeouts"] = [sum(scores[question] is None for question in questions)]
        return [scores[question] or 0.0 for question in questions]

    def _score(self, question: str) -> float | Exception | None:
        """Return the checker's score or its error, or None if it ran out of time."""
        if (reply := self._process.ask(question)) is None:
            return None
        score, error = json.loads(reply)
        if error:
            return RuntimeError(f"the task's checker raised {error}")
        return float(score >= 1) if self._exact else score


def _question(row: Row, answer: str) -> str:
    # The metadata holds tuples and keys that JSON would change.
    return base64.b64encode(pickle.dumps(({column: row[column] for column in COLUMNS}, answer))).decode()


@built_in("reasoning-gym", "tag", "exact", "timeout", "sandbox")
def _reasoning_gym(setup: Setup) -> Reward:
    if any(column not in next(iter(table)) for table in setup.tables for column in COLUMNS):
        raise InputError('the reward "reasoning-gym" needs the rows of a task, as from "reasoning-gym:chain_sum"')
    settings = setup.settings
    return GymReward(setup.name, settings.tag, settings.exact, settings.time_limit(5.0), settings.sandbox)
