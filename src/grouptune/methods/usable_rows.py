"""Check every row of a method that trains on given answers, before the model is loaded."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence

from grouptune.core.episodes import Episode
from grouptune.core.errors import InputError
from grouptune.data.layouts.supervised import AnswerExamples

log = logging.getLogger(__name__)


def usable_rows(
    examples: AnswerExamples, max_length: int | None, uncut: Callable[[int], Sequence[Episode]]
) -> Iterator[tuple[int, int, Sequence[Episode]]]:
    """Yield the number, the length and the episodes of each row that has something to train on within `max_length`.

    `uncut` gives a row's episodes before any cut. Dropped and cut rows get a warning, and none left is an error.
    """
    table, limit = examples.table, max_length or math.inf
    first_dropped, dropped, cut = 0, 0, 0
    for row in table.indices():
        episodes = uncut(row)
        longest = max((len(episode.tokens) for episode in episodes), default=0)
        if episodes := examples.episodes(row, max_length) if longest > limit else episodes:
            cut += longest > limit
            yield row, int(min(longest, limit)), episodes
        else:
            first_dropped, dropped = first_dropped if dropped else row, dropped + 1
    within = f"within {max_length} tokens (data.max_length, or the model's context)"
    if dropped == len(table):
        raise InputError(f"{table.name}: no row has anything to train on {within}")
    if dropped:
        first = table.place(first_dropped)
        log.warning(f"Dropped {dropped} rows with nothing to train on {within}, the first at {first}.")
    if cut:
        log.warning(f"{table.name}: {cut} of {len(table)} rows are cut at {max_length} tokens.")
