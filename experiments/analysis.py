"""Statistics of a study's validations, and the tables and panels that compare them between variants."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dueling_toolkit.common.csv_files import CsvRow
from dueling_toolkit.reporting.figures import plot_band
from dueling_toolkit.reporting.tables import format_difference_with_ci, format_mean_with_ci, print_table
from experiments.study import Validations


class Statistic(NamedTuple):
    name: str
    compute: Callable[[list[CsvRow]], float]  # from one run's validations
    precision: int = 0

    def compute_sample(self, validations: Validations) -> list[float]:
        return [self.compute(rows) for rows in validations]


def make_final_statistic(name: str, column: str, precision: int = 0) -> Statistic:
    return Statistic(name, lambda rows: rows[-1][column], precision)


def compute_bias(rows: list[CsvRow]) -> float:
    """Return predicted Q minus the actual return, averaged over the second half of a run's validations."""
    second_half = rows[len(rows) // 2 :]
    return float(np.mean([row["predicted_q"] - row["actual_return"] for row in second_half]))


def compute_curve_area(rows: list[CsvRow]) -> float:
    """Return the area per step: the mean validation_score, weighted by the steps since the previous validation."""
    interval_lengths = np.diff([row["step"] for row in rows], prepend=0)
    return float(np.average([row["validation_score"] for row in rows], weights=interval_lengths))


BIAS = Statistic("Q − return", compute_bias, 1)
FINAL_SCORE = make_final_statistic("final score", "validation_score")
CURVE_AREA = Statistic("area under the curve", compute_curve_area)


def format_means(validations: Validations, statistics: Sequence[Statistic]) -> list[str]:
    return [
        format_mean_with_ci(statistic.compute_sample(validations), f"z.{statistic.precision}f")
        for statistic in statistics
    ]


def format_differences(first: Validations, second: Validations, statistics: Sequence[Statistic]) -> list[str]:
    return [
        format_difference_with_ci(
            statistic.compute_sample(first), statistic.compute_sample(second), f"+z.{statistic.precision}f"
        )
        for statistic in statistics
    ]


def print_comparison(
    variants: Mapping[str, Validations], statistics: Sequence[Statistic], pairs: Iterable[tuple[str, str]]
) -> None:
    """Print a row of means for each variant, and then a row of differences for each pair of labels."""
    rows = [(label, *format_means(validations, statistics)) for label, validations in variants.items()]
    for first, second in pairs:
        rows.append((f"{first} minus {second}", *format_differences(variants[first], variants[second], statistics)))
    print_table(("variant", *(statistic.name for statistic in statistics)), rows)


def format_overestimation_count(validations: Validations) -> str:
    return f"{sum(bias > 0 for bias in BIAS.compute_sample(validations))} of {len(validations)}"


def plot_bias(axes: Any, validations: Validations, title: str) -> None:
    plot_band(axes, validations, "predicted_q", color="C3", label="predicted Q")
    plot_band(axes, validations, "actual_return", color="C0", linestyle="--", label="actual return")
    axes.set(title=title, ylabel="discounted return")


def plot_scores(axes: Any, variants: Mapping[str, Validations]) -> None:
    for label, validations in variants.items():
        plot_band(axes, validations, "validation_score", use_interval=True, label=label)
    axes.set(title="mean and 95% interval", ylabel="validation score")
    axes.legend(loc="lower right")
