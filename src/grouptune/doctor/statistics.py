"""Test a curve for trends and level shifts against its own noise. No result depends on the curve's unit or origin.

The distributions come from scipy.special, because importing scipy.stats takes longer than a whole diagnosis may.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import stdtr, stdtrit  # type: ignore[import-untyped, unused-ignore]

from grouptune.doctor.log import Series, Values

MIN_ROWS = 10  # fewer say too little about the noise
MIN_STEPS = 30  # that a trend needs
AMPLE_STEPS = 100  # many healthy runs show nothing for some dozens of steps
PATIENCE = 15  # steps; anything may fail to happen in the first few batches
MAD_TO_DEVIATION = 1.4826
MAX_CORRELATION = 0.8


@dataclass(frozen=True)
class Estimate:
    """An estimated quantity with its standard error and degrees of freedom, for t-tests."""

    value: float
    error: float
    freedom: float

    def exceeds(self, bound: float, p: float) -> bool:
        """Return whether the value is above `bound` by a one-sided t-test at significance level `p`."""
        if self.error == 0:
            return self.value > bound
        return bool(stdtr(self.freedom, (bound - self.value) / self.error) < p)

    def upper_bound(self, p: float) -> float:
        """Return the upper end of the one-sided confidence interval at significance level `p`."""
        return float(self.value - stdtrit(self.freedom, p) * self.error)


def noise(values: Values) -> float:
    """Estimate a curve's noise s, such that a mean of n neighbouring rows has the standard error s / sqrt(n).

    Differences remove the trend. For AR(1) noise, those two rows apart have 1 + r times the variance of those one row
    apart, which gives the correlation r, and r the variance that neighbours do not average away.
    """
    if len(values) < 3:
        return float(np.ptp(values))
    near, far = np.diff(values), values[2:] - values[:-2]
    ratio = (_trimmed_mean_deviation(far) / size) ** 2 if (size := _trimmed_mean_deviation(near)) else 1
    # A correlation from few rows is mostly chance, and is shrunk towards 0.
    correlation = float(np.clip(ratio - 1, 0, MAX_CORRELATION)) * len(values) / (len(values) + 2 * MIN_ROWS)
    return math.sqrt(near.var(ddof=1) / 2 * (1 + correlation)) / (1 - correlation)


def robust_deviation(values: Values) -> float:
    return MAD_TO_DEVIATION * float(np.median(np.abs(values - np.median(values))))


def level(series: Series) -> Estimate:
    """Estimate the mean of a series, with an error that allows for correlation between neighbouring rows."""
    return Estimate(series.mean, noise(series.values) / math.sqrt(len(series)), max(1, len(series) - 1))


def shift(before: Series, after: Series) -> Estimate:
    """Estimate the mean of `after` minus the mean of `before`. As in Welch's test, each has its own noise."""
    first, second = level(before), level(after)
    return Estimate(
        second.value - first.value, math.hypot(first.error, second.error), min(first.freedom, second.freedom)
    )


def trend(series: Series) -> Estimate:
    """Estimate the rise of a series' least-squares line from the first row to the last."""
    time = (series.steps - series.steps.mean()) / np.ptp(series.steps)
    rise = time @ (series.values - series.mean) / (time @ time)
    residuals = series.values - rise * time
    return Estimate(float(rise), _residual_noise(residuals) / math.sqrt(time @ time), len(series) - 2)


def rises(series: Series, p: float = 0.05) -> bool:
    """Return whether a series rises significantly: steadily, in its first rows, or in its last. The tests share `p`."""
    rows = len(series)
    if rows < 4 or _is_constant(series.values):
        return False
    if trend(series).exceeds(0, p / 2):
        return True
    cuts = [*(3**power for power in range(int(math.log(rows / 2, 3)) + 1)), rows - max(2, rows // 8)]
    return any(_step_up(series.values, cut).exceeds(0, p / 2 / len(cuts)) for cut in cuts)


def falls(series: Series, p: float = 0.05) -> bool:
    return rises(-series, p)


def change_point(values: Values, margin: int = 1) -> int:
    """Return the index at which a step function fits the values best, at least `margin` rows from either end."""
    cuts = np.arange(margin, len(values) - margin + 1)
    sums = np.cumsum(values - values.mean())[cuts - 1]
    return int(cuts[np.argmax(sums**2 / (cuts * (len(values) - cuts)))])


def rolling_mean(values: Values, width: int) -> Values:
    """Return the mean of each window `values[i : i + width]`."""
    sums = np.cumsum(np.concatenate([[0], values - values[0]]))
    return (sums[width:] - sums[:-width]) / width + values[0]


def local_median(values: Values, width: int) -> Values:
    """Return the median of the window of `width` rows centred on each row. `width` must be odd."""
    return np.median(sliding_window_view(np.pad(values, width // 2, mode="reflect"), width), axis=1)


def _trimmed_mean_deviation(differences: Values) -> float:
    """Return the mean absolute deviation without the largest tenth, where a level shift would pass for correlation."""
    sizes = np.sort(np.abs(differences - differences.mean()))
    return float(sizes[: math.ceil(0.9 * len(sizes))].mean())


def _step_up(values: Values, cut: int) -> Estimate:
    before, after = values[:cut], values[cut:]
    residuals = np.concatenate([before - before.mean(), after - after.mean()])
    # The first rows of a loss fall steeply, and that is not noise.
    scatter = _residual_noise(residuals[cut:] if cut < len(after) else residuals)
    error = scatter * math.sqrt(1 / len(before) + 1 / len(after))
    return Estimate(float(after.mean() - before.mean()), error, max(len(before), len(after)) - 1)


def _residual_noise(residuals: Values) -> float:
    """Estimate a curve's noise from the residuals of a fit, which give a steadier correlation than differences do."""
    centred = residuals - residuals.mean()
    if not (power := centred @ centred):
        return 0.0
    correlation = np.clip(centred[1:] @ centred[:-1] / power + 1 / len(centred), 0, MAX_CORRELATION)  # less its bias
    return math.sqrt(power / (len(centred) - 1) * (1 + correlation) / (1 - correlation))


def _is_constant(values: Values) -> bool:
    """Return whether the values are equal up to the rounding of fp32, in which trainers compute their metrics."""
    return bool(np.ptp(values) <= 2e-7 * np.abs(values).max())
