"""Read rows that hold token ids instead of text."""

from itertools import compress

from grouptune.core.episodes import Episode, Row
from grouptune.core.errors import InputError

IGNORED_LABEL = -100
MASK_COLUMNS = ("completion_mask", "assistant_masks")


def read_token_ids(row: Row, column: str) -> tuple[int, ...]:
    """Return the token ids in a column, or raise InputError if it holds anything else or nothing."""
    ids = row.get(column)
    if not isinstance(ids, list) or not ids or not all(isinstance(token, int) and token >= 0 for token in ids):
        raise InputError(f"{column!r} must be a list of token ids")
    return tuple(ids)


def read_token_row(row: Row, drops_padding: bool) -> Episode:
    """Return the episode of a row with `input_ids`. It trains on the tokens that no label or mask excludes."""
    tokens, labels = tuple(row.get("input_ids") or ()), row.get("labels") or ()
    masks = [[label != IGNORED_LABEL for label in labels]] if labels else []
    masks += [row[column] for column in (*MASK_COLUMNS, *["loss_mask"] * drops_padding) if row.get(column)]
    shown = (drops_padding and row.get("attention_mask")) or [1] * len(tokens)
    are_ids = all(isinstance(token, int) and token >= 0 for token in tokens)
    if not are_ids or any(len(mask) != len(tokens) for mask in (shown, *masks)):
        raise InputError("'input_ids' must be token ids, and their labels and masks as many")
    if any(label not in (IGNORED_LABEL, token) for label, token in zip(labels, tokens, strict=False)):
        raise InputError(f"each of the 'labels' must be its own token or {IGNORED_LABEL}")
    trained = list(compress(map(all, zip(shown, *masks, strict=True)), shown))
    return Episode(tuple(compress(tokens, shown)), tuple(place for place in range(1, len(trained)) if trained[place]))
