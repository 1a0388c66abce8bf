"""The built-in reward `math`, which checks that the final answer has the value of the gold one."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from grouptune.core.episodes import Answer, Row
from grouptune.rewards.final_answer import is_cut_off
from grouptune.rewards.gold import check_gold, single_text
from grouptune.rewards.protocol import BuiltIn, Context, RewardSetup, built_in
from grouptune.usercode.processes import TimedProcess
from grouptune.usercode.sandbox import no_sandbox

WORKER = Path(__file__).with_name("math_worker.py")
# What JSON or Python makes of \boxed, \frac, \times, \text or \right, if the backslash is not doubled.
SWALLOWED_BACKSLASH = re.compile(r"[\a\b\f\v][a-z]|\t(?:imes|ext|frac|heta|an\b)|\right")


@dataclass(frozen=True)
class Grade:
    """The verdict on one answer, with the two expressions that were compared."""

    correct: float | None  # None if the gold answer cannot be read
    gold: str = ""  # as parsed
    answer: str = ""
    timed_out: bool = False


class Grader:
    """Grade mathematical answers in a worker process, which is restarted when an answer takes longer than `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._process = TimedProcess(WORKER, no_sandbox, "grades maths", seconds)

    def grade(self, gold: str, answer: str, as_trl: bool = False, is_cut_off: bool = False) -> Grade:
        """Compare an answer with the gold one. `as_trl` reads both as TRL's accuracy reward does."""
        reply = self._process.ask(json.dumps([gold, answer, as_trl, is_cut_off]))
        return Grade(0.0, timed_out=True) if reply is None else Grade(*reply)


@built_in("math", "column", "tag", "timeout")
class MathReward(BuiltIn):
    """Pay 1 if the final answer equals the row's gold answer, in any mathematical spelling."""

    def __init__(self, setup: RewardSetup) -> None:
        super().__init__(setup)
        check_gold(setup, self.columns, self._gold)
        self._grader = Grader(self.settings.time_limit())

    def __call__(self, answers: Sequence[Answer], context: Context) -> list[float | None]:
        asked = [(self._gold(each.prompt.row), self.final_answer(each), is_cut_off(each)) for each in answers]
        grades = {
            (gold, text, is_cut): self._grader.grade(gold, text, is_cut_off=is_cut) if gold else Grade(None)
            for gold, text, is_cut in set(asked)
        }
        context.counts["timeouts"] = [grades[key].timed_out for key in asked]
        context.counts["no_gold"] = [grades[key].correct is None for key in asked]
        return [grades[key].correct for key in asked]

    def _gold(self, row: Row) -> str | None:
        if (text := single_text(row, self.column)) and SWALLOWED_BACKSLASH.search(text):
            raise ValueError(f"{self.column!r} holds a control character: {text!r:.60}. Write \\frac as \\\\frac")
        return text
