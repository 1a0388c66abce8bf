"""What the comparisons with input-blind baselines share: when they run, on which rows, and their statistics.

Rows are taken in random pairs, which swap their pictures or their answers. So how hard a row is and how good an answer
is both cancel within a pair, and the pairs are independent.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from grouptune.core.baselines import MIN_ROWS, Comparison
from grouptune.core.episodes import Episode, Image, Prompt
from grouptune.core.state import TrainerState
from grouptune.doctor.readers.series import Values
from grouptune.recipe.settings import Recipe

Shown = TypeVar("Shown", Prompt, Episode)


def baselines_are_due(recipe: Recipe, state: TrainerState) -> bool:
    """True at a recipe's last step. A TRL script expects no further calls of its rewards, and no further metrics."""
    return not recipe.extras.is_script and 0 < state.max_steps <= state.global_step


def paired_rows(rows: Sequence[int], most: int) -> list[int]:
    """At most `most` random ones of `rows`, of which places 0 and 1 are a pair, and so on. Empty if too few."""
    if (count := min(len(rows), most) // 2 * 2) < MIN_ROWS:
        return []
    return [rows[place] for place in np.random.default_rng(0).choice(len(rows), count, replace=False).tolist()]


def partner(place: int) -> int:
    return place ^ 1


def with_pictures_of(own: Shown, other: Sequence[Image]) -> Shown:
    """`own` with the pixels of other pictures. They are resized to its own, so the text and the positions stay."""
    new = {image.token: _in_place_of(image, other[place % len(other)]) for place, image in enumerate(own.images)}
    tokens = tuple(new[token].token if token in new else token for token in own.tokens)
    return replace(own, tokens=tokens, images=tuple(new[image.token] for image in own.images))


def _in_place_of(own: Image, other: Image) -> Image:
    if own.size == other.size:
        return replace(other, row=own.row)
    digest = hashlib.sha256(f"{other.digest}{own.size}".encode()).hexdigest()
    return replace(own, digest=digest, load=lambda: other.load().resize(own.size), can_recur=False)


def compare(gains: Values, baseline: Values, scale: float | None = None) -> Comparison | None:
    """From each row's gain and baseline score, whose mean is the default `scale`.

    A pair with a NaN is left out, and too few rows give None.
    """
    by_pair = gains.reshape(-1, 2).mean(-1)
    is_whole = ~np.isnan(by_pair)
    if 2 * (pairs := int(is_whole.sum())) < MIN_ROWS:
        return None
    score, by_pair = float(baseline.reshape(-1, 2)[is_whole].mean()), by_pair[is_whole]
    error = float(by_pair.std(ddof=1)) / math.sqrt(pairs)
    return Comparison(score, float(by_pair.mean()), error, score if scale is None else scale, 2 * pairs)
