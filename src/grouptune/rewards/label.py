"""The built-in reward `label`."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from grouptune.episodes import Answer, label_text
from grouptune.rewards.protocol import Context

REASONING_START = re.compile(r"<(?:think|thinking|reasoning)>")
REASONING_END = re.compile(r"</(?:think|thinking|reasoning)>")
DECORATION = " .,:;!?'\"`*"


class LabelReward:
    """1 if the final answer names the row's label and no other. With `exact`, it must be nothing else."""

    def __init__(self, column: str, labels: Iterable[Any], tag: str = "answer", exact: bool = False) -> None:
        self.column = column
        self._tag, self._exact = tag, exact
        # Longest first, so that "very good" is not also read as "good". Any number counts as a mention,
        # so that "7" is not found in "-7" or "7.5", and "7 or 99" is two guesses.
        known = sorted(filter(None, set(map(label_text, labels))), key=len, reverse=True)
        numbers = [r"-?\d+(?:[.,]\d+)*"] if any(label.lstrip("-")[:1].isdigit() for label in known) else []
        choices = "|".join([*map(_whole_word, known), *numbers])
        self._mention = re.compile(choices or "(?!)")

    def __call__(self, answers: Sequence[Answer], context: Context) -> list[float | None]:
        return [self._score(answer) for answer in answers]

    def _score(self, answer: Answer) -> float | None:
        if not (gold := label_text(answer.prompt.row.get(self.column))):
            return None
        final = label_text(self._final_answer(answer))
        if self._exact:
            return float(gold in (final, final.lstrip(DECORATION.replace(".", "")).rstrip(DECORATION)))
        return float(set(self._mention.findall(final)) == {gold})

    def _final_answer(self, answer: Answer) -> str:
        lead_in = answer.prompt.lead_in
        tagged = REASONING_START.search(lead_in) or f"<{self._tag}>" in lead_in
        text = REASONING_END.split(lead_in + answer.text if tagged else answer.text)[-1]
        text = REASONING_START.split(text)[0]  # reasoning that was cut off is not an answer
        _, *blocks = text.split(f"<{self._tag}>")
        if len(blocks) > 1:
            return ""
        return blocks[0].partition(f"</{self._tag}>")[0] if blocks else text


def _whole_word(label: str) -> str:
    # Scripts from U+0E00 on (Thai, Chinese, Japanese) have no spaces between words.
    letter = r"[^\W\u0e00-\U0010ffff]"
    return rf"(?<!{letter}){re.escape(label)}(?!{letter}|(?<=\d)[.,]\d)"
