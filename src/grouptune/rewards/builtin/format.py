"""The built-in reward `format`, which checks that an answer consists of the right tagged blocks."""

import re

from grouptune.core.episodes import Answer
from grouptune.rewards.final_answer import REASONING_END, with_think_tags
from grouptune.rewards.protocol import BuiltIn, Context, RewardSetup, built_in

REASONING_BLOCK = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)


@built_in("format", "tags")
class FormatReward(BuiltIn):
    """Pay 1 if the answer is one non-empty block for each of `tags`, in order, with only white space around them.

    The chat template's own reasoning block counts as <think>. If the tags do not ask for it, it may come before them.
    """

    def __init__(self, setup: RewardSetup) -> None:
        super().__init__(setup)
        self._marks = [mark for tag in self.settings.tags for mark in (f"<{tag}>", f"</{tag}>")]
        self._any_mark = re.compile(f"({'|'.join(map(re.escape, self._marks))})")

    def score(self, answer: Answer, context: Context) -> bool:
        lead_in, text = with_think_tags(answer)
        if lead_in.strip() == "<think>" and "<think>" not in self._marks and not REASONING_END.search(text):
            return False  # the blocks are inside reasoning that never ended
        may_reason = answer.prompt.reasoning_marks and "<think>" not in self._marks
        if may_reason and self._has_blocks("", REASONING_BLOCK.sub("", lead_in + text)):
            return True
        return self._has_blocks(lead_in, text) or self._has_blocks(answer.prompt.lead_in, answer.text)

    def _has_blocks(self, lead_in: str, text: str) -> bool:
        lead_in = lead_in if self._any_mark.search(lead_in) else ""
        parts = self._any_mark.split(lead_in + text)  # outside, mark, inside, mark, outside, ...
        outside, marks, inside = parts[0::4], parts[1::2], parts[2::4]
        return marks == self._marks and not "".join(outside).strip() and all(map(str.strip, inside))
