"""Detection of the periods after which series repeat."""

import numpy as np

from cuvee.arrays import Doubles
from cuvee.data.parsing.timestamps import SECONDS_PER_DAY
from cuvee.predictors.time_series.panel import Panel, compute_nan_mean

_CALENDAR_PERIODS = SECONDS_PER_DAY * np.array([1, 7, 91, 364, 728.0])
"""A day, a week, and a quarter, one year and two years rounded to whole weeks."""
_MAX_PEAK_COUNT = 2
_MIN_AUTOCORRELATION = 0.1
_MIN_Z_SCORE = 3.0
"""A multiple of a season is an equally good lag but for noise, so a longer season must be significantly better."""
_MAX_CHANGE = 4
_MAX_SAMPLED_SERIES = 200


def find_periods(times: Doubles, changes: Doubles, has_dates: bool) -> Doubles:
    """Return, in seconds, the calendar periods that `times` can resolve and the periods of standardized `changes`."""
    step_length = float(np.median(np.diff(times)))
    is_resolved = (2 * step_length < _CALENDAR_PERIODS) & (np.ptp(times) / 2 > _CALENDAR_PERIODS)
    periods = list(_CALENDAR_PERIODS[is_resolved & has_dates])
    for lag in _find_autocorrelation_peaks(changes):
        period = float(np.median(times[lag:] - times[:-lag]))
        if all(abs(period - other) > step_length / 2 for other in periods):
            periods.append(period)
    return np.array(periods)


def find_season_lengths(panel: Panel, periods: Doubles, scales: Doubles, max_length: int) -> tuple[int, ...]:
    """Return the `periods` of up to `max_length` steps, in steps. The first gives the best seasonal naive forecast."""
    times, values = panel

    def count_steps(period: float) -> int:
        steps = np.flatnonzero(times >= times[0] + period)
        return int(np.median(steps - np.searchsorted(times, times[steps] - period)))

    def is_better(longer: int, shorter: int) -> bool:
        errors = [np.abs(values[longer:] - values[longer - length : -length]) for length in (shorter, longer)]
        gains = compute_nan_mean((errors[0] - errors[1]) / scales, 1)
        return bool(gains.sum() > _MIN_Z_SCORE * np.linalg.norm(gains - gains.mean()))

    ranked: list[int] = []
    for length in sorted({count for count in map(count_steps, periods) if 1 < count <= max_length}):
        ranked.insert(0 if ranked and is_better(length, ranked[0]) else len(ranked), length)
    return tuple(ranked)


def _find_autocorrelation_peaks(changes: Doubles) -> list[int]:
    """Return the lags of the highest local maxima of the autocorrelation of `changes`, pooled over series."""
    sample = changes[:, :: changes.shape[1] // _MAX_SAMPLED_SERIES + 1]
    centered = np.nan_to_num(np.clip(sample - compute_nan_mean(sample, 0), -_MAX_CHANGE, _MAX_CHANGE))
    power = np.square(np.abs(np.fft.rfft(centered, 2 * len(centered), axis=0))).sum(axis=1)
    covariances = np.fft.irfft(power)[: len(centered) // 3 + 1]
    lags = np.arange(2, len(covariances) - 1)
    thresholds = np.maximum(covariances[lags - 1], covariances[lags + 1]).clip(_MIN_AUTOCORRELATION * covariances[0])
    peaks = lags[covariances[lags] > thresholds]
    return [int(lag) for lag in peaks[np.argsort(-covariances[peaks], kind="stable")[:_MAX_PEAK_COUNT]]]
