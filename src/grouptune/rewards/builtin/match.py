"""The built-in reward `match`, which compares the final answer with a gold text or a regular expression."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from functools import partial

import regex  # type: ignore[import-untyped]

from grouptune.core.episodes import Answer
from grouptune.core.errors import InputError
from grouptune.rewards.builtin.label import plain
from grouptune.rewards.gold import check_gold, listed_texts
from grouptune.rewards.protocol import BuiltIn, Context, RewardSetup, built_in

ARTICLES = ("a", "an", "the")
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
WORD = regex.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")  # in those scripts, each character
# All punctuation except a number's sign, the marks between digits (other than thousands' commas) and the end of "C++".
PUNCTUATION = regex.compile(
    r"(?<=\d),(?=\d{3}(?!\d))|(?!(?<!\w)[-.]\$?\d|(?<=\d).\d|(?<=\w[+#]*)[+#](?!\w))[\p{P}$+=^`|~]"
)


def words(text: str) -> list[str]:
    """Split text into words as SQuAD's metrics do (Rajpurkar et al., 2016): without case, punctuation or articles.

    Unlike there, 3.5 is not 35, -5 is not 5, C++ is not C, and the choice "A" and each Chinese character are words.
    """
    found = WORD.findall(PUNCTUATION.sub("", plain(text).casefold()))
    return [word for word in found if word not in ARTICLES] or found or text.split()


def token_f1(text: str, gold: str) -> float:
    """Return the F1 score of the words in a text against those in the gold text."""
    own, wanted = Counter(words(text)), Counter(words(gold))
    return 2 * (own & wanted).total() / (own.total() + wanted.total())


def _stripped(text: str) -> str:
    return re.sub(r"\r\n?", "\n", unicodedata.normalize("NFC", text)).strip()


COMPARISONS: dict[str, Callable[[str, str], float]] = {
    "exact": lambda text, gold: _stripped(text) == _stripped(gold),
    "words": lambda text, gold: words(text) == words(gold),
    "f1": token_f1,
}


@built_in("match", "column", "compare", "pattern", "tag", "timeout")
class MatchReward(BuiltIn):
    """Compare the final answer, or the part of it that a `pattern` picks out, with the row's gold text."""

    def __init__(self, setup: RewardSetup) -> None:
        super().__init__(setup)
        try:
            self._pattern = self.settings.pattern and regex.compile(self.settings.pattern)
        except regex.error as error:
            raise InputError(f"the pattern of the reward {self.name!r} is not valid: {error}") from None
        if self.column:
            check_gold(setup, self.columns, partial(listed_texts, column=self.column))

    def score(self, answer: Answer, context: Context) -> float | None:
        texts = {self.final_answer(answer).strip()}
        if self._pattern:
            timeouts = context.counts.setdefault("timeouts", [])
            try:
                matches = self._pattern.finditer(texts.pop(), timeout=self.settings.time_limit())
                texts = {match[min(1, self._pattern.groups)] or "" for match in matches}
            except TimeoutError:  # a pattern can backtrack without end on a text that repeats itself
                timeouts.append(1)
        if not self.column:
            return bool(texts)
        if (golds := listed_texts(answer.prompt.row, self.column)) is None:
            return None
        compare = COMPARISONS[self.settings.compare]
        # Of several matches the worst counts, or listing guesses would pay.
        return min((max(compare(text, gold) for gold in golds) for text in texts), default=0)
