"""The built-in reward `label`."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from grouptune.core.episodes import Answer, label_text
from grouptune.rewards.final_answer import final_answer
from grouptune.rewards.protocol import Context, Reward, Setup, built_in

DECORATION = " ,:;!?'\"`*"
# Scripts from U+0E00 on (Thai, Chinese, Japanese) have no spaces between words.
LETTER = r"[^\W\u0e00-\U0010ffff]"
NUMBER = re.compile(r"-?(?:(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[1-9][0-9]*|0)(?:\.[0-9]+)?|\.[0-9]+)")
ANY_DIGITS = r"-?\.?[0-9]+(?:[.,][0-9]+)*"


class LabelReward(Reward):
    """1 if the final answer names the row's label and no other. With `exact`, it must be nothing else."""

    def __init__(self, column: str, labels: Iterable[Any], tag: str = "answer", exact: bool = False) -> None:
        self.column = column
        self._tag, self._exact = tag, exact
        known = set(map(label_text, labels)) - {""}
        numbers = {label for label in known if re.fullmatch(ANY_DIGITS, label)}
        # Longest first, so that "very good" is not also read as "good".
        choices = [_label_pattern(label) for label in sorted(known - numbers, key=len, reverse=True)]
        if numbers:  # then any number is a guess: "7 or 99" is two
            choices.append(ANY_DIGITS)
        self._mention = re.compile(f"(?<!{LETTER})(?:{'|'.join(choices) or '(?!)'})(?!{LETTER})")

    def __call__(self, answers: Sequence[Answer], context: Context) -> list[float | None]:
        return [self._score(answer) for answer in answers]

    def _score(self, answer: Answer) -> float | None:
        if not (label := label_text(answer.prompt.row.get(self.column))):
            return None
        gold, final = comparable(label), " ".join(final_answer(answer, self._tag).split())
        if gold in (comparable(final), comparable(final.lstrip(DECORATION).rstrip(DECORATION + "."))):
            return 1.0
        return float(not self._exact and set(map(comparable, self._mention.findall(final))) == {gold})


def comparable(text: str) -> str | Decimal:
    """A label in comparable form: 1,234 equals 1234 and 1.0 equals 1, but a code such as 007 does not equal 7."""
    return Decimal(text.replace(",", "")) if NUMBER.fullmatch(text) else label_text(text)


def _label_pattern(label: str) -> str:
    # In a sentence, "a" is not the choice A, and "non-toxic" is not "toxic".
    spelling = re.escape(label.upper()) if len(label) == 1 else f"(?i:{re.escape(label)})"
    return f"(?<!{LETTER}-){spelling}(?!-{LETTER})"


@built_in("label", "column", "tag", "exact")
def _label(setup: Setup) -> Reward:
    column = setup.settings.column or "label"
    labels = (row.get(column) for table in setup.tables for row in table)
    return LabelReward(column, labels, setup.settings.tag, setup.settings.exact)
