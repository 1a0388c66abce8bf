"""The built-in rewards `iou` and `detection`, which compare the boxes in an answer with the row's."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from grouptune.core.boxes import LABEL_KEYS, WRITTEN_BOX, Box, find_boxes, overlaps, rescale
from grouptune.core.episodes import Answer, Prompt, Row, label_text
from grouptune.core.errors import InputError, RowError
from grouptune.core.samples import prompt_text
from grouptune.rewards.builtin.label import Key, LabelFinder
from grouptune.rewards.final_answer import final_answer
from grouptune.rewards.protocol import BuiltIn, Context, RewardSetup, built_in

JSON_OBJECT = re.compile(r"\{[^{}]*\}")


def predicted_boxes(answer: Answer, tag: str) -> list[Box]:
    """Return the boxes in the final answer, rescaled to the image's pixels like the gold boxes."""
    [image] = answer.prompt.images
    return [rescale(box, image.frame, image.size) for box in find_boxes(final_answer(answer, tag))]


@built_in("iou", "tag")
class IouReward(BuiltIn):
    """Pay the intersection over union of the answer's only box and the row's only gold box."""

    def check(self, prompt: Prompt) -> None:
        if prompt.boxes is not None and len(prompt.boxes) != 1:
            raise RowError(f"{prompt.place}: there are {len(prompt.boxes)} gold boxes; use the reward detection")

    def score(self, answer: Answer, context: Context) -> float | None:
        if answer.prompt.boxes is None:
            return None
        predicted = predicted_boxes(answer, self.settings.tag)
        return float(overlaps(predicted, answer.prompt.boxes)[0, 0]) if len(predicted) == 1 else 0.0


@built_in("detection", "tag", "threshold", "count_cost", "labels")
class DetectionReward(BuiltIn):
    """Pay the F1 of the answer's boxes and labels against the gold ones, less a cost for too many or too few boxes."""

    def __init__(self, setup: RewardSetup) -> None:
        super().__init__(setup)
        wanted = self.settings.labels
        rows = () if wanted is False else (row for table in setup.tables for row in table)
        labels = sorted({label for row in rows for label in box_labels(row)})
        if wanted and not labels:
            raise InputError(f"the reward {self.name!r} has labels = true, but no row gives labels beside its boxes")
        if not wanted and len(labels) > 1 and all(map(str.isdigit, labels)):
            raise InputError(
                f"the reward {self.name!r} compares the boxes' labels, and these are numbers. Give their names in the "
                "rows, or set labels = true if the model is to write the numbers, or labels = false to ignore them"
            )
        self._labels = labels if wanted or len(labels) > 1 else []
        plurals = {label + ending: label for label in self._labels for ending in ("s", "es")}
        spellings = plurals | {label: label for label in self._labels}
        self._finder = LabelFinder(spellings)
        self._singular = {self._finder.key(word): self._finder.key(label) for word, label in spellings.items()}

    def score(self, answer: Answer, context: Context) -> float | None:
        if (gold := answer.prompt.boxes) is None:
            return None
        predicted, text = predicted_boxes(answer, self.settings.tag), self.final_answer(answer)
        if not predicted and not gold:
            return float(bool(text.strip()))  # reasoning that was cut off has not said that there are none
        close = overlaps(predicted, gold) >= self.settings.threshold
        if self._labels and predicted and len(wanted := box_labels(answer.prompt.row)) == len(gold):
            keys, asked = list(map(self._finder.key, wanted)), self._only_label_asked_for(answer.prompt)
            written = [self._singular.get(own, own) if own else asked for own in self._written_labels(text)]
            close &= np.array([[own == key for key in keys] for own in written], bool)
        hits = int(close[linear_sum_assignment(close, maximize=True)].sum())
        f1 = 2 * hits / (len(predicted) + len(gold))
        # By F1 alone, a model that cannot aim yet would earn more from a grid of boxes than from one guess.
        return f1 - self.settings.count_cost * abs(len(predicted) - len(gold)) / max(len(predicted), len(gold))

    def _only_label_asked_for(self, prompt: Prompt) -> Key | None:
        """Return the label that a prompt names, if it names just one. An answer's boxes then need no labels."""
        mentions = self._finder.mentions(prompt_text(prompt.content))
        named = {self._singular[mention.label] for mention in mentions if mention.label in self._singular}
        return named.pop() if len(named) == 1 else None

    def _written_labels(self, text: str) -> list[Key | None]:
        """Return a label for each box in `text`: the one in its JSON object, or else the one beside it, or None."""
        boxes = list(WRITTEN_BOX.finditer(text))
        mentions = list(self._finder.mentions(WRITTEN_BOX.sub(lambda box: " " * len(box[0]), text)))
        objects, labels = list(JSON_OBJECT.finditer(text)), list[Key | None]()
        in_order = dict(zip(boxes, mentions, strict=True)) if len(mentions) == len(boxes) else {}
        for line in re.finditer(".+", text):  # a line's own labels come first, since an introduction may name others
            own_boxes = [box for box in boxes if line.start() <= box.start() < line.end()]
            own_mentions = [mention for mention in mentions if line.start() <= mention.start < line.end()]
            if len(own_boxes) == len(own_mentions):
                in_order |= zip(own_boxes, own_mentions, strict=True)
        for box in boxes:
            around = next((_parsed(each[0]) for each in objects if each.start() < box.start() < each.end()), None)
            own = _label_in(around) if isinstance(around, dict) else None
            if isinstance(own, str | int):
                labels.append(self._finder.key(own))
            elif box in in_order:
                labels.append(in_order[box].label)
            else:
                labels.append(next((each.label for each in reversed(mentions) if each.end <= box.start()), None))
        return labels


def box_labels(row: Row) -> list[str]:
    """Return the label of each of a row's gold boxes, from a key next to each "bbox" or from a column of labels."""
    for cell in (*map(_parsed, row.values()), row):
        if isinstance(cell, list) and cell and all(isinstance(item, Mapping) and "bbox" in item for item in cell):
            labels: Any = list(map(_label_in, cell))
        else:
            labels = _parsed(_label_in(cell)) if cell is row or (isinstance(cell, Mapping) and "bbox" in cell) else None
        if isinstance(labels, list) and labels and all(map(label_text, labels)):
            return list(map(label_text, labels))
    return []


def _label_in(fields: Mapping[str, Any]) -> Any:
    return next((fields[key] for key in (*LABEL_KEYS, "category_id") if fields.get(key) is not None), None)


def _parsed(cell: Any) -> Any:
    """Return the list or object that a cell holds as JSON text, as in a CSV file, or else the cell itself."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell) if isinstance(cell, str) and cell.startswith(("[", "{")) else cell
    return cell
