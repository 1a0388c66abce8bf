"""Find the dicts that a trainer has printed among other text, as JSON or as Python shows them."""

import json
import re
from collections.abc import Iterator

from grouptune.doctor.readers.rows import Row

COLOUR = re.compile(r"\x1b\[[\d;]*m")
# A number may stand inside np.float64(...) or tensor(...).
NUMBER = r"(?:[\w.]+\()?([-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan\b|inf\b))"
DICT = re.compile(r"""\{\s*+['"][^{}]*+\}""")
ITEM = re.compile(rf"""['"]([^'"]++)['"]\s*+:\s*+(?:'([^']*+)'|"([^"]*+)"|{NUMBER}|None|null)""", re.IGNORECASE)
LINE_BREAK = re.compile(r"\r *\d+%\|[^\]\r\n]*+\]|[\r\n]")  # or a progress bar that was drawn in the middle of a row


def printed_dicts(text: str) -> Iterator[tuple[int, Row]]:
    """Yield each innermost dict in a text, with its position. Its numbers may still be strings."""
    for match in DICT.finditer(text):
        body = LINE_BREAK.sub("", match[0]) if "\n" in match[0] or "\r" in match[0] else match[0]
        try:
            row = json.loads(body) if '"' in body else _items(body)
        except (ValueError, RecursionError):
            row = _items(body)
        yield match.start(), row


def _items(body: str) -> Row:
    # `ast.literal_eval` refuses nan, inf and np.float64(0.5), all of which trainers print.
    return {name: single or double or number or None for name, single, double, number in ITEM.findall(body)}
