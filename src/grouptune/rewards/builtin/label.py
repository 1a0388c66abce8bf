"""The built-in reward `label`, which checks that the final answer names the row's label."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

from grouptune.core.episodes import Answer, label_text
from grouptune.rewards.gold import check_gold, single_text
from grouptune.rewards.protocol import BuiltIn, Context, Setup, built_in

DECORATION = " ,:;!?'\"`*\u201c\u201d\u3002"
LETTER = r"[^\W\u0e00-\U0010ffff]"  # scripts from U+0E00 on (Thai, Chinese, Japanese) have no spaces between words
NUMBER = re.compile(r"-?(?:(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[1-9][0-9]*|0)(?:\.[0-9]+)?|\.[0-9]+)")
ANY_DIGITS = re.compile(r"-?\.?[0-9]+(?:[.,][0-9]+)*")
# A number, a word with its hyphens, so that "non-toxic" is not "toxic", or any other character.
TOKEN = re.compile(rf"(?<!{LETTER})(?>{ANY_DIGITS.pattern})(?!{LETTER})|{LETTER}+(?:-{LETTER}+)*|\S")

NEGATION = (
    r"(?:\b(?:not|no|non|never|neither|nor|cannot|without|hardly|except|rather than|instead of|other than|anything but"
    r"|nicht|keine?|pas|n\u00e3o|ni|\u043d\u0435)\b(?! (?:a )?(?:doubt|only|question)\b)|n['\u2019]t\b|\u4e0d\u662f)"
)
CLAUSE_END = re.compile(r"[.,:;!?\u2014\u3002\uff0c]| - |\b(?:so|because|since|therefore|and)\b|(?<!anything )\bbut\b")
DOUBTED = re.compile(NEGATION)
RULED_OUT = re.compile(rf"(?<!\bif )(?<!\bwhy ){NEGATION}(?: an?| the)?[ '\"`*]*\Z")
DENIED_AFTER = re.compile(
    r"['\"`*]*(?: (?:is|would be) (?:not|wrong|incorrect)\b| isn['\u2019]t\b|\? no\b|\u3067\u306f[\u306a\u3042])"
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
        texts = {unicodedata.normalize("NFC", label_text(label)) for label in labels} - {""}
        spellings: dict[Key, set[Key]] = {}
        for text in texts:
            spellings.setdefault(_tokens(_bare(text)), set()).add(_tokens(text.removesuffix(".") or text))
        self._ambiguous = {key for keys in spellings.values() if len(keys) > 1 for key in keys}  # "yes!" and "yes?"
        self._keys = set(map(self.key, texts))
        self._prefixes = {key[:end] for key in self._keys for end in range(1, len(key) + 1)}
        self._has_numbers = any(ANY_DIGITS.fullmatch(_bare(text)) for text in texts)

    def key(self, label: Any) -> Key:
        """Return a label in the form in which it is compared: without letter case, spacing or punctuation around it."""
        text = unicodedata.normalize("NFC", label_text(label))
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
            if found == start + 1 and len(first) == 1 and first.islower():  # in a sentence, "a" is not the choice A
                found = 0
            elif not found and self._has_numbers and ANY_DIGITS.fullmatch(first):  # "7 or 99" is two guesses
                found = start + 1
            if found:
                yield Mention(words[start:found], tokens[start].start(), tokens[found - 1].end())
            start = found or start + 1


@built_in("label", "column", "tag", "exact")
class LabelReward(BuiltIn):
    """Pay 1 if the final answer asserts the row's label and no other. With `exact`, it must be the label alone."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        check_gold(setup, self.columns, partial(single_text, column=self.column))
        self._finder = LabelFinder(row.get(self.column) for table in setup.tables for row in table)

    def score(self, answer: Answer, context: Context) -> bool | None:
        if not (gold := self._finder.key(answer.prompt.row.get(self.column))):
            return None
        text = unicodedata.normalize("NFC", " ".join(self.final_answer(answer).split()))
        return self._finder.key(text) == gold or (not self.settings.exact and self._asserts_only(gold, text))

    def _asserts_only(self, gold: Key, text: str) -> bool:
        """Return whether `text` names the gold label without negating it, and plainly rules out any other it names."""
        is_named, previous_end = False, 0
        for label, start, end in self._finder.mentions(text):
            before, previous_end = text[max(previous_end, start - 200) : start].casefold(), end
            if label != gold:
                if not RULED_OUT.search(before):
                    return False
            elif DOUBTED.search(CLAUSE_END.split(before)[-1]) or DENIED_AFTER.match(text[end : end + 30].casefold()):
                return False
            else:
                is_named = True
        return is_named


def comparable(text: str) -> str | Decimal:
    """Return a word or number in comparable form: 1,234 equals 1234 and 1.0 equals 1, but the code 007 is not 7."""
    return Decimal(text.replace(",", "")) if NUMBER.fullmatch(text) else label_text(text)


def _tokens(text: str) -> Key:
    return tuple(map(comparable, TOKEN.findall(text)))


def _bare(text: str) -> str:
    return text.lstrip(DECORATION).rstrip(DECORATION + ".") or text
