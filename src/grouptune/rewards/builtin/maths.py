"""The built-in reward `math`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from grouptune.core.episodes import Answer, is_missing
from grouptune.rewards.final_answer import final_answer
from grouptune.rewards.protocol import Context, Reward, Setup, built_in
from grouptune.usercode.timed_process import TimedProcess


@dataclass(frozen=True)
class Grade:
    correct: float | None  # None if the gold answer cannot be read
    gold: str = ""  # as parsed
    answer: str = ""
    timed_out: bool = False


class Grader:
    """Grades answers in a worker process, which is restarted when an answer takes longer than `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._process = TimedProcess("grouptune.rewards.builtin.math_worker", "grades maths", seconds)

    def grade(self, gold: str, answer: str, as_trl: bool = False) -> Grade:
        reply = self._process.ask(json.dumps([gold, answer, as_trl]))
        return Grade(0.0, timed_out=True) if reply is None else Grade(*json.loads(reply))


def _gold_text(gold: object) -> str:
    if is_missing(gold):
        return ""
    return format(Decimal(str(gold)), "f") if isinstance(gold, float) else str(gold)  # 1e-05 would read as e - 5


class MathReward(Reward):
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
