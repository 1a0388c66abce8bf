"""The built-in reward `json`, which checks that the final answer is valid JSON with the right values."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from grouptune.core.episodes import Answer, Row
from grouptune.core.errors import json_fault
from grouptune.rewards.builtin.json_schemas import schema_test
from grouptune.rewards.builtin.label import comparable
from grouptune.rewards.gold import check_gold, is_empty
from grouptune.rewards.protocol import BuiltIn, Context, RewardSetup, built_in

FENCE = re.compile(r"\A```(?:json)?(.*)```\Z", re.DOTALL | re.IGNORECASE)
SPREADSHEET_NUMBER = re.compile(r"-?[0-9]+(?:,[0-9]+|(?:[.,][0-9]+)?[eE][-+][0-9]{1,3})")
Document = dict[str, Any] | list[Any]


@built_in("json", "fields", "column", "schema", "tag", "exact")
class JsonReward(BuiltIn):
    """Pay the share of the gold fields that the final answer has right, or 0 if it is not JSON that fits the schema."""

    def __init__(self, setup: RewardSetup) -> None:
        super().__init__(setup)
        self._fits = None if self.settings.schema is None else schema_test(self.settings.schema, self.name)
        if self.columns:
            check_gold(setup, self.columns, self._gold)

    def score(self, answer: Answer, context: Context) -> float | None:
        def record(name: str, value: float) -> None:
            context.metrics.setdefault(f"rewards/{self.name}/{name}", []).append(float(value))

        found = _document_in(answer, self.final_answer(answer))
        record("valid", counts := found is not None)
        if self._fits:
            record("fits_schema", counts := counts and self._fits(found))
        if not self.columns:
            return float(counts)
        if (gold := self._gold(answer.prompt.row)) is None:
            return None
        if self.settings.fields:
            assert isinstance(gold, dict)
            hits = [isinstance(found, dict) and agrees(found.get(name), value) for name, value in gold.items()]
            for name, hit in zip(gold, hits, strict=True):
                record(f"accuracy/{name}", hit)
        else:
            hits = _field_hits(found, gold) if isinstance(found, type(gold)) else [False]
        if not counts:
            return 0.0
        return float(all(hits)) if self.settings.exact or not hits else sum(hits) / len(hits)

    def _gold(self, row: Row) -> Document | None:
        column, fields = self.settings.column, self.settings.fields
        if not column:
            return None if all(is_empty(row.get(name)) for name in fields) else {name: row.get(name) for name in fields}
        if is_empty(gold := row.get(column)):
            return None
        if isinstance(gold, str):
            try:
                gold = _parse(gold)
            except json.JSONDecodeError as error:
                raise ValueError(f"{column!r} is not valid JSON ({json_fault(error)}): {gold!r:.60}") from None
        if not isinstance(gold, dict if fields else dict | list):
            raise ValueError(f"{column!r} must hold a JSON object, not {gold!r:.60}. Name plain columns in 'fields'.")
        if fields and isinstance(gold, dict) and gold and not gold.keys() & fields:
            raise ValueError(f"{column!r} has none of the keys in 'fields', only {list(gold)!r:.100}")
        return {name: gold.get(name) for name in fields} if fields and isinstance(gold, dict) else gold


def agrees(found: Any, gold: Any) -> bool:
    """Return whether a JSON value equals the gold one, which may be a spreadsheet's text for a value of any type."""
    if isinstance(gold, str) and isinstance(found, dict | list):
        with suppress(ValueError):
            gold = _parse(gold)
    if is_empty(found) or is_empty(gold):
        return all(is_empty(value) or value in ([], {}) for value in (found, gold))
    if isinstance(found, dict) and isinstance(gold, dict):
        return all(_field_hits(found, gold))
    if isinstance(found, list) and isinstance(gold, list):
        return len(found) == len(gold) and all(map(agrees, found, gold))
    if isinstance(found, dict | list) or isinstance(gold, dict | list):
        return False
    expected = _scalar(gold)
    if type(found) in (int, float) and isinstance(expected, str) and SPREADSHEET_NUMBER.fullmatch(expected):
        expected = Decimal(expected.replace(",", "."))  # 12,50 cannot be in thousands, as 12,500 is taken to be
    return _scalar(found) == expected


def _scalar(value: Any) -> str | Decimal:
    return Decimal(str(value)) if isinstance(value, float) else comparable(str(value).strip())


def _field_hits(found: Any, gold: Any) -> list[bool]:
    """Compare nested objects, and return for each value in either of them whether the other has it too."""
    if not isinstance(gold, Mapping):
        return [agrees(found, gold)]
    own = found if isinstance(found, dict) else {}
    hits = [hit for key, value in gold.items() for hit in _field_hits(own.get(key), value)]
    surplus = [value for key, value in own.items() if key not in gold] if own is found else [found]
    return hits + [False for value in surplus if not agrees(value, None)]


def _document_in(answer: Answer, text: str) -> Document | None:
    """Parse a final answer as a JSON object or array, perhaps in a code fence. Return None if it is neither."""
    lead_in = answer.prompt.lead_in
    opening = re.search(r"```|[{\[]", lead_in)  # the prompt may have begun the answer
    for candidate in (lead_in[opening.start() :] + answer.text, text) if opening else (text,):
        with suppress(ValueError):
            if isinstance(value := _parse(FENCE.sub(r"\1", candidate.strip())), dict | list):
                return value
    return None


def _parse(text: str) -> Any:
    """Parse JSON strictly, refusing the NaN and the repeated keys that Python's parser would accept."""
    try:
        return json.loads(text, object_pairs_hook=_unique_keys, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError(f"the JSON repeats the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r:.60}")
    return result


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is not a number that JSON allows")
    return number
