"""The built-in reward `match`."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

import regex  # type: ignore[import-untyped]

from grouptune.core.episodes import Answer, Row
from grouptune.core.errors import InputError
from grouptune.rewards.final_answer import final_answer
from grouptune.rewards.gold import check_gold, listed_texts
from grouptune.rewards.protocol import Context, Reward, Setup, built_in

ARTICLES = ("a", "an", "the")
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
WORD = regex.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")  # in those scripts, each character
# All punctuation but a number's sign, and the marks between its digits other than a comma before three of them.
PUNCTUATION = regex.compile(r"(?<=\d),(?=\d{3}(?!\d))|(?!(?<!\w)[-.]\d|(?<=\d).\d)[\p{P}$+<=>^`|~]")


def words(text: str) -> list[str]:
    """The tokens of SQuAD's metrics (Rajpurkar et al., 2016): no letter case, punctuation or articles.

    Unlike there, 3.5 is not 35, -5 is not 5, the choice "A" is a word, and so is each Chinese character.
    """
    found = WORD.findall(PUNCTUATION.sub("", unicodedata.normalize("NFKC", text).casefold()))
    return [word for word in found if word not in ARTICLES] or found or text.split()


def token_f1(text: str, gold: str) -> float:
    own, wanted = Counter(words(text)), Counter(words(gold))
    return 2 * (own & wanted).total() / (own.total() + wanted.total())


def _plain(text: str) -> str:
    return re.sub(r"\r\n?", "\n", unicodedata.normalize("NFC", text)).strip()


COMPARISONS: dict[str, Callable[[str, str], float]] = {
    "exact": lambda text, gold: _plain(text) == _plain(gold),
    "words": lambda text, gold: words(text) == words(gold),
    "f1": token_f1,
}


@built_in("match", "column", "compare", "pattern", "tag", "timeout")
class MatchReward(Reward):
    """Compares the final answer, or the part of it that a pattern picks out, with the row's gold text."""

    def __init__(self, setup: Setup) -> None:
        self._name, self._settings, self.column = setup.name, setup.settings, setup.settings.gold_column
        try:
            self._pattern = setup.settings.pattern and regex.compile(setup.settings.pattern)
        except regex.error as error:
            raise InputError(f"the pattern of the reward {setup.name!r} is not valid: {error}") from None
        if self.column:
            check_gold(setup, [self.column], self._golds)

    def __call__(self, answers: Sequence[Answer], context: Context) -> list[float | None]:
        scores, timeouts = list[float | None](), 0
        for answer in answers:
            try:
                scores.append(self._score(answer))
            except TimeoutError:  # a pattern can backtrack without end on a text that repeats itself
                scores, timeouts = [*scores, 0.0], timeouts + 1
        if self._pattern:
            context.metrics[f"rewards/{self._name}/timeouts"] = [timeouts]
        return scores

    def _score(self, answer: Answer) -> float | None:
        texts = {final_answer(answer, self._settings.tag).strip()}
        if self._pattern:
            matches = self._pattern.finditer(texts.pop(), timeout=self._settings.time_limit(5.0))
            texts = {match[min(1, self._pattern.groups)] or "" for match in matches}
        if not self.column:
            return float(bool(texts))
        if (golds := self._golds(answer.prompt.row)) is None:
            return None
        compare = COMPARISONS[self._settings.compare]
        # Of several matches the worst counts, or listing guesses would pay.
        return float(min((max(compare(text, gold) for gold in golds) for text in texts), default=0))

    def _golds(self, row: Row) -> list[str] | None:
        """The texts of which any is right."""
        assert self.column
        return listed_texts(row, self.column)
