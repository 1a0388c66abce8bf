"""The built-in reward `format`."""

import re
from collections.abc import Sequence

from grouptune.episodes import Answer
from grouptune.rewards.protocol import Context, Reward, Setup, built_in


class FormatReward:
    """1 if the answer is one non-empty block for each tag, in order, with only white space around them."""

    def __init__(self, tags: Sequence[str]) -> None:
        self._marks = [mark for tag in tags for mark in (f"<{tag}>", f"</{tag}>")]
        self._any_mark = re.compile(f"({'|'.join(map(re.escape, self._marks))})")

    def __call__(self, answers: Sequence[Answer], context: Context) -> list[float]:
        return [float(self._well_formed(answer)) for answer in answers]

    def _well_formed(self, answer: Answer) -> bool:
        lead_in = answer.prompt.lead_in if self._any_mark.search(answer.prompt.lead_in) else ""
        parts = self._any_mark.split(lead_in + answer.text)  # outside, mark, inside, mark, outside, ...
        outside, marks, inside = parts[0::4], parts[1::2], parts[2::4]
        return marks == self._marks and not "".join(outside).strip() and all(map(str.strip, inside))


@built_in("format", "tags")
def _format(setup: Setup) -> Reward:
    return FormatReward(setup.settings.tags)
