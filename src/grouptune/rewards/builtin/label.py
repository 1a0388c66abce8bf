"""The built-in reward `label`, which checks that the final answer names the row's label."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

from grouptune.core.episodes import Answer, label_text
from grouptune.rewards.gold import check_gold, single_text
from grouptune.rewards.protocol import BuiltIn, Context, RewardSetup, built_in

DECORATION = " ,:;!?'\"`*()\u3002"
TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2212", "''\"\"---", "\u200b\ufeff\u00ad")
LETTER = r"[^\W_\u0e00-\U0010ffff]"  # scripts from U+0E00 on (Thai, Chinese, Japanese) have no spaces between words
NUMBER = re.compile(r"-?(?:(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[1-9][0-9]*|0)(?:\.[0-9]+)?|\.[0-9]+)")
ANY_DIGITS = re.compile(r"-?\.?[0-9]+(?:[.,][0-9]+)*")
# A number, a word with its hyphens, so that "non-toxic" is not "toxic", or any other character.
TOKEN = re.compile(rf"(?<!{LETTER})(?>{ANY_DIGITS.pattern})(?!{LETTER})|{LETTER}+(?:-{LETTER}+)*|[^\s_]")

NEGATION = re.compile(
    r"(?<!\bif )(?<!\bwhy )\b(?:not|no|non|never|neither|nor|cannot|without|hardly|except|unlikely|lack of|rather than"
    r"|instead of|other than|anything but|nicht|keine?|pas|n\u00e3o|ni|\u043d\u0435)\b"
    r"(?! (?:a )?(?:doubt|only|question)\b)|n't\b|\u4e0d\u662f|(?:\u4e0d|~~)\Z"
)
CLAUSE_END = re.compile(r"[.,:;!?\n\u2014\u3002]| - |\b(?:so|because|since|therefore|and)\b|(?<!anything )\bbut\b")
DENIED_AFTER = re.compile(
    r"['\"`*]*(?: (?:is|would be) (?:not|wrong|incorrect)\b| (?:is|does)n't\b| does not\b|\u3067\u306f[\u306a\u3042]"
    r"|\? no\b|: (?:no|false)\W*\Z|\W+(?:(?:actually|wait)\W+no\b|(?:no\W+)?that(?: is|'s) (?:wrong|incorrect)))"
)
# The labels "no", "A" and "I" are also words of a sentence, as in "no idea" and "A good guess".
ORDINARY_WORD = re.compile(
    r"(?:[Nn]o|A|I) (?!(?:is|was|seems|and|or|but|because|since|as|it|this|that|there|the|he|she|they|we|you)\b)[a-z]"
)

Key = tuple[str | Decimal, ...]  # a label's tokens, in the form in which they are compared


class Mention(NamedTuple):
    """A place in a text where a label is named."""

    label: Key
    start: int
    end: int


class LabelFinder:
    """Find the places where a text names any of a set of labels, in a time that does not grow with their number."""

    def __init__(self, labels: Iterable[Any]) -> None:
        texts = {plain(label_text(label)) for label in labels} - {""}
        spellings: dict[Key, set[Key]] = {}
        for text in texts:
            spellings.setdefault(_tokens(_bare(text)), set()).add(_tokens(text.removesuffix(".") or text))
        self._ambiguous = {key for keys in spellings.values() if len(keys) > 1 for key in keys}  # "yes!" and "yes?"
        self._keys = set(map(self.key, texts))
        self._prefixes = {key[:end] for key in self._keys for end in range(1, len(key) + 1)}
        self._has_numbers = any(ANY_DIGITS.fullmatch(_bare(text)) for text in texts)

    def key(self, label: Any) -> Key:
        """Return a label in the form in which it is compared: without letter case, spacing or punctuation around it."""
        text = plain(label_text(label))
        whole = _tokens(text.removesuffix(".") or text)
        return whole if whole in self._ambiguous else _tokens(_bare(text))

    def mentions(self, text: str) -> Iterator[Mention]:
        """Yield each label that `text` names. The longest counts, so "very good" does not also name "good"."""
        tokens, start = list(TOKEN.finditer(text)), 0
        words = tuple(comparable(token[0]) for token in tokens)
        while start < len(tokens):
            end, found = start + 1, 0
            while end <= len(tokens) and words[start:end] in self._prefixes:
                found, end = end if words[start:end] in self._keys else found, end + 1
            first = tokens[start][0]
            is_word = (len(first) == 1 and first.islower()) or ORDINARY_WORD.match(text, tokens[start].start())
            if found == start + 1 and is_word:
                found = 0
            elif not found and self._has_numbers and ANY_DIGITS.fullmatch(first):  # "7 or 99" is two guesses
                found = start + 1
            if found:
                yield Mention(words[start:found], tokens[start].start(), tokens[found - 1].end())
            start = found or start + 1

    def asserted(self, text: str) -> set[Key]:
        """Return the labels that `text` names, except those whose last mention is negated."""
        asserted, clause, previous_end = set(), "", 0
        for label, start, end in self.mentions(text):
            clause, previous_end = CLAUSE_END.split(clause[-200:] + text[previous_end:start].casefold())[-1], end
            if NEGATION.search(clause) or DENIED_AFTER.match(text[end : end + 40].casefold()):
                asserted.discard(label)
            else:
                asserted.add(label)
        return asserted


@built_in("label", "column", "tag", "exact")
class LabelReward(BuiltIn):
    """Pay 1 if the final answer asserts the row's label and no other. With `exact`, it must be the label alone."""

    def __init__(self, setup: RewardSetup) -> None:
        super().__init__(setup)
        check_gold(setup, self.columns, partial(single_text, column=self.column))
        self._finder = LabelFinder(row.get(self.column) for table in setup.tables for row in table)

    def score(self, answer: Answer, context: Context) -> bool | None:
        if not (gold := self._finder.key(answer.prompt.row.get(self.column))):
            return None
        text = re.sub(r"[^\S\n]+", " ", plain(self.final_answer(answer)))
        return self._finder.key(text) == gold or (not self.settings.exact and self._finder.asserted(text) == {gold})


def plain(text: str) -> str:
    """Return a text with ordinary letters, quotes and dashes in place of typographic ones, and nothing invisible."""
    return unicodedata.normalize("NFKC", text).translate(TYPOGRAPHY)


def comparable(text: str) -> str | Decimal:
    """Return a word or number in comparable form: 1,234 equals 1234 and 1.0 equals 1, but the code 007 is not 7."""
    return Decimal(text.replace(",", "")) if NUMBER.fullmatch(text) else label_text(plain(text))


def _tokens(text: str) -> Key:
    return tuple(map(comparable, TOKEN.findall(text) or text))


def _bare(text: str) -> str:
    return text.lstrip(DECORATION).rstrip(DECORATION + ".") or text
