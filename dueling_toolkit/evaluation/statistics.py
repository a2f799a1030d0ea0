"""Confidence intervals from Student's t distribution, which stay valid for a few seeds."""

import math
from collections.abc import Sequence

import numpy as np

type Sample = Sequence[float] | np.ndarray


def get_critical_value(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit  # deferred, since the import takes longer than many commands' work

    return float(stdtrit(degrees_of_freedom, 0.975))


def compute_standard_error(values: Sample) -> float:
    """Return the standard error of the mean, or 0 for a single value."""
    return float(np.std(values, ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else 0.0


def compute_confidence_interval(values: Sample) -> list[float] | None:
    """Return the 95% interval for the mean, or None for a single value."""
    if len(values) < 2:
        return None
    mean, margin = float(np.mean(values)), get_critical_value(len(values) - 1) * compute_standard_error(values)
    return [mean - margin, mean + margin]


def compute_difference_interval(first: Sample, second: Sample) -> list[float] | None:
    """Return Welch's 95% interval for mean(first) - mean(second), or None if either has a single value."""
    if min(len(first), len(second)) < 2:
        return None
    difference = float(np.mean(first) - np.mean(second))
    variances = np.array([compute_standard_error(first), compute_standard_error(second)]) ** 2
    if not variances.any():
        return [difference, difference]
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / [len(first) - 1, len(second) - 1]).sum()
    margin = get_critical_value(degrees_of_freedom) * math.sqrt(variances.sum())
    return [difference - margin, difference + margin]
