"""Choose the rows on which a model is compared with baselines, and compute the comparison.

Rows are taken in random pairs, which swap their pictures or their answers. So how hard a row is and how good an answer
is both cancel within a pair, and the pairs are independent.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from grouptune.core.baselines import MIN_ROWS, Comparison
from grouptune.core.episodes import Episode, Image, Prompt

Values = NDArray[np.float64]
Shown = TypeVar("Shown", Prompt, Episode)


def paired_rows(rows: Sequence[int], most: int) -> list[int]:
    """Pick an even number of rows at random, at most `most`, to be paired in order. Too few rows give an empty list."""
    if (count := min(len(rows), most) // 2 * 2) < MIN_ROWS:
        return []
    return [rows[place] for place in np.random.default_rng(0).choice(len(rows), count, replace=False).tolist()]


def partner(place: int) -> int:
    """Return the place of the other row in the same pair: 0 goes with 1, 2 with 3, and so on."""
    return place ^ 1


def with_pictures_of(own: Shown, other: Sequence[Image]) -> Shown:
    """Return a prompt or an episode with other pictures, resized so that its text and positions stay the same."""
    new = {image.token: _in_place_of(image, other[place % len(other)]) for place, image in enumerate(own.images)}
    tokens = tuple(new[token].token if token in new else token for token in own.tokens)
    return replace(own, tokens=tokens, images=tuple(new[image.token] for image in own.images))


def _in_place_of(own: Image, other: Image) -> Image:
    if own.size == other.size:
        return replace(other, row=own.row)
    digest = hashlib.sha256(f"{other.digest}{own.size}".encode()).hexdigest()
    return replace(own, digest=digest, load=lambda: other.load().resize(own.size), can_recur=False)


def compare(gains: Values, baseline: Values, scale: float | None = None) -> Comparison | None:
    """Return the model's mean gain over a baseline with its standard error, from the values for each row.

    A pair with a NaN is left out, and too few rows give None. `scale` defaults to the baseline's mean score.
    """
    by_pair = gains.reshape(-1, 2).mean(-1)
    is_whole = ~np.isnan(by_pair)
    if 2 * (pairs := int(is_whole.sum())) < MIN_ROWS:
        return None
    score, by_pair = float(baseline.reshape(-1, 2)[is_whole].mean()), by_pair[is_whole]
    error = float(by_pair.std(ddof=1)) / math.sqrt(pairs)
    return Comparison(score, float(by_pair.mean()), error, score if scale is None else scale, 2 * pairs)
