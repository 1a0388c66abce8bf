"""Work out the step of each row on the Trainer's console, which prints only the epoch, rounded.

The progress bar goes to standard error and the rows to standard output. In a file, a row can therefore stand far
after the bar of its step. Unless the bar was redrawn once for each row, the epochs must confirm a match of the two.
"""

import logging
import math
import re
from bisect import bisect
from typing import NamedTuple

import numpy as np

from grouptune.doctor.log import as_step
from grouptune.doctor.readers.rows import Row, State, is_training, state_of

log = logging.getLogger(__name__)

BAR = re.compile(r"%\|[^|\r\n]*+\| *(\d{1,15})/(\d{1,15}) \[([\d:]{1,15})")
FRESH_BAR = re.compile(r"%\| *\| 0/\d+ \[00:00<\?")
LABEL = re.compile(r"[^\W\d]\)?: +\d+$")  # as in "Map: 100". The Trainer's bars have none
# tqdm wipes its bar for each row that it prints, and draws it again. An evaluation's bar then moves the cursor up.
WIPE = re.compile(r"\r +\r(?!\x1b\[A)")
EPOCH_ROUNDING = 0.005  # transformers 4 prints two decimals, and transformers 5 four digits
USUAL_INTERVALS = (1, 2, 5, 10, 20, 25, 50, 100)
ROUND_NUMBERS = (1000, 500, 100, 50, 10, 25, 5, 1)


class Printed(NamedTuple):
    """A row of metrics, and where it stands in the console's text."""

    position: int
    row: Row


class Bar(NamedTuple):
    """One drawing of a progress bar."""

    position: int
    step: int
    total: int


def numbered(printed: list[Printed], text: str, start: int, end: int) -> State:
    """Return the state of the run that printed these rows between two positions of the text."""
    rows, bars = [row for _, row in printed], _training_bars(text, start, end)
    planned, positions = bars[-1].total if bars else 0, [bar.position for bar in bars]
    wipes = dict.fromkeys(bisect(positions, wipe.start()) for wipe in WIPE.finditer(text, start, end))
    redrawn = [bars[index].step for index in wipes if index < len(bars)]
    before = [bars[index - 1].step if (index := bisect(positions, at)) else 0 for at, _ in printed]
    matches = (steps for steps in (redrawn, before) if _agree_with_epochs(rows, steps))
    steps = _stated(rows) or (redrawn if len(redrawn) == len(rows) else next(matches, None))
    if steps is None:
        rows = _without_repeated_epochs(rows)
        steps = _evenly_spaced(rows, bars)
    return state_of((row | {"step": step} for row, step in zip(rows, steps, strict=False)), planned)


def _training_bars(text: str, start: int, end: int) -> list[Bar]:
    """Return each drawing of the bar that ran longest among those without a label."""
    bars, longest = [], (-1, 0)
    for match in BAR.finditer(text, start, end):
        if not LABEL.search(text[max(0, match.start() - 12) : match.start()]):
            bars.append(Bar(match.start(), int(match[1]), int(match[2])))
            if (elapsed := int("0" + match[3].replace(":", ""))) > longest[0]:
                longest = elapsed, bars[-1].total
    return [bar for bar in bars if bar.total == longest[1]]


def _stated(rows: list[Row]) -> list[int] | None:
    """Return the steps that the training rows name themselves, if all do. Other rows get the step before them."""
    steps = [0]
    for row in rows:
        if (step := as_step(row.get("step", row.get("global_step")))) is None and is_training(row):
            return None
        steps.append(steps[-1] if step is None else step)
    return steps[1:] if any(steps) else None


def _agree_with_epochs(rows: list[Row], steps: list[int]) -> bool:
    """Return whether these steps give each training row its own, and are in proportion to the rows' epochs."""
    training = [step for row, step in zip(rows, steps, strict=False) if is_training(row)]
    if len(steps) < len(rows) or not any(steps) or not np.diff([0, *training]).all():
        return False
    dated = [(step, row["epoch"]) for row, step in zip(rows, steps, strict=False) if 0 <= row.get("epoch", -1) < 1e9]
    if not dated:
        return True
    done, epochs = np.array(dated, float).T
    per_step = epochs.max() / max(done.max(), 1)
    # An epoch's last step may be short, and the rounding of the largest epoch is in `per_step` too.
    return bool((np.abs(done * per_step - epochs) <= 2 * EPOCH_ROUNDING + 0.002 * epochs + 0.9 * per_step).all())


def _without_repeated_epochs(rows: list[Row]) -> list[Row]:
    """Discard the rows that a restart went back over."""
    by_epoch = state_of(row | {"step": epoch} for row, epoch in zip(rows, _epochs(rows), strict=True))
    return by_epoch["log_history"]


def _epochs(rows: list[Row]) -> list[float]:
    """Return each row's epoch, or the one before it where it has none."""
    epochs = [0.0]
    for row in rows:
        epochs.append(row["epoch"] if 0 <= row.get("epoch", -1) < 1e9 else epochs[-1])
    return epochs[1:]


def _evenly_spaced(rows: list[Row], bars: list[Bar]) -> list[int]:
    """Return the steps of rows that were logged at a fixed interval. The epochs place evaluations among them."""
    epochs = _epochs(rows)
    counted = is_training if any(map(is_training, rows)) else bool
    numbers = _row_numbers([epoch for row, epoch in zip(rows, epochs, strict=True) if counted(row)])
    last_step, error = _last_step(rows, bars)
    interval = _roundest_interval(numbers[-1], last_step, error) if last_step else _interval_by_rate(rows, numbers)
    if not interval:
        log.info("The log shows no progress bar, so each row counts as one step. Save it with 2>&1 to keep the bar.")
        interval = 1
    steps, waiting = [], (max(1, number * interval) for number in numbers)
    last_epoch = max(epoch for row, epoch in zip(rows, epochs, strict=True) if counted(row))
    per_epoch, step, epoch_of_step = numbers[-1] * interval / (last_epoch or math.inf), 0, -1.0
    for row, epoch in zip(rows, epochs, strict=True):
        if counted(row):
            step, epoch_of_step = next(waiting), epoch
        latest = (step + interval - 1) if step else max(1, numbers[0] * interval) - 1
        steps.append(step if epoch == epoch_of_step else min(max(round(epoch * per_epoch), step), latest))
    return steps


def _row_numbers(epochs: list[float]) -> range:
    """Number the training rows from the run's start, which a cut log lacks. Row 0 is that of `logging_first_step`."""
    first = 1
    if len(epochs) > 2 and (spacing := (epochs[-1] - epochs[1]) / (len(epochs) - 2)) > 0:
        rounding = EPOCH_ROUNDING if all(round(epoch, 2) == epoch for epoch in epochs) else 0
        if abs(epochs[1] - 2 * spacing) > 2 * rounding:
            first = max(0, round(epochs[1] / spacing) - 1)
    return range(first, first + len(epochs))


def _last_step(rows: list[Row], bars: list[Bar]) -> tuple[float, float]:
    """Return the step that the run has reached and the possible error in it, or zeros if nothing shows it."""
    if bars and bars[-1].step:
        return bars[-1].step, 0
    for row in reversed(rows):
        if 0 < (steps := row.get("train_runtime", 0) * row.get("train_steps_per_second", 0)) < 1e15:
            return steps, 0.0005 * row["train_runtime"] + 0.001 * steps  # both are rounded
    return 0, 0


def _roundest_interval(rows: int, last_step: float, error: float) -> int:
    """Return the roundest logging interval at which a run of this length prints this many rows."""
    least, most = (last_step - error) / (rows + 1), int((last_step + error) / max(rows, 1))
    return next((interval for unit in ROUND_NUMBERS if (interval := most // unit * unit) > max(least, 0)), max(most, 1))


def _interval_by_rate(rows: list[Row], numbers: range) -> int:
    """Return the logging interval that a linear warm-up or decay of the learning rate shows, or else 0.

    Step 1 has a round rate, which is 0 or the peak. The line through the first rows misses it at step 0 by one step.
    """
    rates = [row["learning_rate"] for row in rows if "learning_rate" in row][:3]
    if len(rates) < 3 or numbers[0] != 1 or not math.isclose(rates[1] - rates[0], rates[2] - rates[1], rel_tol=0.05):
        return 0
    per_row = (rates[2] - rates[0]) / 2
    at_zero = rates[0] - per_row
    per_step = (0 if per_row > 0 else float(f"{at_zero:.1e}")) - at_zero
    fits = (own for own in USUAL_INTERVALS if per_row and math.isclose(own * per_step, per_row, rel_tol=0.1))
    return next(fits, 0)
