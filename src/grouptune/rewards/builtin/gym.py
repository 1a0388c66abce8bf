"""The built-in reward `reasoning-gym`, which scores an answer with the checker of the row's task."""

import base64
import pickle
import re
from collections.abc import Sequence
from pathlib import Path

from grouptune.core.episodes import Answer
from grouptune.core.errors import InputError
from grouptune.rewards.builtin.label import LabelFinder, plain
from grouptune.rewards.protocol import BuiltIn, Context, RewardSetup, built_in
from grouptune.usercode.processes import TimedProcess
from grouptune.usercode.sandbox import find_sandbox, no_sandbox

WORKER = Path(__file__).with_name("gym_worker.py")
COLUMNS = ("question", "answer", "metadata", "task", "options")
WRAPPED = re.compile(r"\A(?:\*\*([^*]+)\*\*|\$?\\boxed\{([^{}]+)\}\$?)\.?\Z")


@built_in("reasoning-gym", "tag", "exact", "timeout", "sandbox")
class GymReward(BuiltIn):
    """Pay what the checker of the row's reasoning-gym task gives the final answer, from 0 to 1."""

    def __init__(self, setup: RewardSetup) -> None:
        super().__init__(setup)
        if any(column not in next(iter(table)) for table in setup.tables for column in COLUMNS):
            raise InputError('the reward "reasoning-gym" needs the rows of a task, as from "reasoning-gym:chain_sum"')
        sandbox = find_sandbox() if self.settings.sandbox else no_sandbox
        self._process = TimedProcess(WORKER, sandbox, "runs reasoning-gym's checkers", self.settings.time_limit())

    def __call__(self, answers: Sequence[Answer], context: Context) -> list[float | Exception]:
        questions = list(map(self._question, answers))
        replies = {question: self._process.ask(question) for question in dict.fromkeys(questions)}
        context.counts["timeouts"] = [replies[question] is None for question in questions]
        results = (replies[question] or (0, "") for question in questions)
        return [self._outcome(answer, *result) for answer, result in zip(answers, results, strict=True)]

    def _text(self, answer: Answer) -> str:
        """Return the final answer without the bold marks or the box around it, which the checkers do not know."""
        return WRAPPED.sub(r"\1\2", self.final_answer(answer).strip())

    def _outcome(self, answer: Answer, score: float, error: str) -> float | Exception:
        if error:
            return RuntimeError(f"the task's checker raised {error}")
        if self.settings.exact or score >= 1:
            return score >= 1
        # Most checkers give partial credit to any text that contains the gold one, as "1292" and "not 292" do.
        gold, text = str(answer.prompt.row["answer"]), self._text(answer)
        finder = LabelFinder([gold])
        return 0.0 if gold in text and finder.key(gold) not in finder.asserted(plain(text)) else score

    def _question(self, answer: Answer) -> str:
        """Encode a row and its answer as one line. It is pickled, since JSON would change the metadata's tuples."""
        row = {column: answer.prompt.row[column] for column in COLUMNS}
        return base64.b64encode(pickle.dumps((row, self._text(answer)))).decode()
