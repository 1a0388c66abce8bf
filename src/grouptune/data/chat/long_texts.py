"""Avoid tokenizing all of a text that is far over a length limit: that takes seconds and gigabytes."""

from collections.abc import Callable, Sized

FIRST_TRY = 2**15  # characters
LARGEST_JUMP = 32  # from one try to the next. A text may start with far fewer tokens than it goes on with
SPARE_TOKENS = 1024  # a cut can change the tokens of the word that it falls in, so these many lie beyond the limit


def deciding_part(text: str, limit: int, tokenize: Callable[[str], Sized], from_end: bool = False) -> str:
    """Return a start of a text that is over `limit` tokens, and whose first `limit` are those of the whole text.

    It is all of `text` unless that is several times too long. With `from_end` it is an end, with the last tokens.
    Characters alone would prove nothing: a token may have any length, and a tokenizer may drop white space.
    """
    size, needed = FIRST_TRY, limit + SPARE_TOKENS
    while 4 * size < len(text):
        part = text[-size:] if from_end else text[:size]
        if (count := len(tokenize(part))) > needed:
            return part
        size = int(size * min(LARGEST_JUMP, 1.25 * needed / max(1, count)))
    return text
