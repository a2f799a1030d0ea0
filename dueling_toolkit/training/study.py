"""A study: variants on several seeds, summarised in a table, summary.csv and summary.png."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dueling_carracing import train
from dueling_toolkit.common.csv_files import CsvRow, write_csv
from dueling_toolkit.common.errors import UsageError, prefix_errors
from dueling_toolkit.evaluation.statistics import compute_confidence_interval
from dueling_toolkit.reporting.curves import read_metrics
from dueling_toolkit.reporting.figures import get_line_styles, make_figure, plot_band, plot_intervals, save_figure
from dueling_toolkit.reporting.tables import choose_score_format, format_interval, print_table
from dueling_toolkit.tasks.settings import Settings
from dueling_toolkit.training.finishing import write_score
from dueling_toolkit.training.jobs import JobFunction, Variant
from dueling_toolkit.training.run import Run
from dueling_toolkit.training.sweep import DEFAULT_JOB_COUNT, run_sweep

MAX_RUNS = 10_000
ONE_CORE = {"workers": 0, "threads": 1}


def train_and_score(run: Run) -> None:
    train(run)
    write_score(run)


def format_run_name(label: str, seed: int) -> str:
    return re.sub(r"[^\w.=+-]+", "-", f"{label} seed{seed}").strip(".-")


@dataclass
class Study:
    variants: Mapping[str, Settings | Variant]  # by label
    seeds: Sequence[int]
    directory: Path
    explicit_names: Collection[str] = ()  # unless these name `workers` or `threads`, each run uses one core

    def get_run_directory(self, label: str, seed: int) -> Path:
        return self.directory / format_run_name(label, seed)

    def run(
        self, job_function: JobFunction, job_count: int = DEFAULT_JOB_COUNT, scheduler: str | None = None
    ) -> list[str]:
        """Execute the unfinished runs, and return the names of those that failed."""
        if (run_count := len(self.variants) * len(self.seeds)) > MAX_RUNS:
            raise UsageError(f"a study can have at most {MAX_RUNS:,} runs, not {run_count:,}")
        runs = {}
        one_core: Any = {name: count for name, count in ONE_CORE.items() if name not in self.explicit_names}
        for seed in self.seeds:
            for label, variant in self.variants.items():
                settings, agent_class = variant if isinstance(variant, Variant) else Variant(variant)
                runs[format_run_name(label, seed)] = Variant(replace(settings, seed=seed, **one_core), agent_class)
        if len({name.lower() for name in runs}) < run_count:
            raise UsageError("two runs would share a directory; remove any repeated seed or value")
        return run_sweep(job_function, runs, self.directory, job_count, scheduler)

    def read_scores(self, label: str) -> dict[int, float]:
        """Return the score of each finished seed."""
        scores = {}
        for seed in self.seeds:
            if (path := self.get_run_directory(label, seed) / "score.json").exists():
                with prefix_errors(path):
                    scores[seed] = json.loads(path.read_bytes())["mean"]
        return scores

    def read_logs(self, label: str) -> dict[int, list[CsvRow]]:
        paths = {seed: self.get_run_directory(label, seed) / "metrics.csv" for seed in self.seeds}
        return {seed: read_metrics(path) for seed, path in paths.items() if path.exists()}


def summarize_study(study: Study, grid_values: Mapping[str, CsvRow]) -> None:
    """Report the finished runs. `grid_values` has each label's settings, which become columns of summary.csv."""
    scores = {label: by_seed for label in study.variants if (by_seed := study.read_scores(label))}
    if not scores:
        return
    samples = {label: list(by_seed.values()) for label, by_seed in scores.items()}
    number_format = choose_score_format(np.concatenate(list(samples.values())))
    table, rows = [], []
    for label, by_seed in scores.items():
        mean, interval = float(np.mean(samples[label])), compute_confidence_interval(samples[label])
        cells = [f"{by_seed[seed]:{number_format}}" if seed in by_seed else "failed" for seed in study.seeds]
        table.append((label or "all", f"{mean:{number_format}}", format_interval(interval, number_format), *cells))
        numbers = {"mean": mean, **dict(zip(("ci95_low", "ci95_high"), interval or (), strict=False))}
        numbers |= {f"seed_{seed}": score for seed, score in by_seed.items()}
        rows.append(
            {"variant": label or "all", **grid_values.get(label, {})}
            | {name: round(x, 3) for name, x in numbers.items()}
        )
    print_table(("variant", "mean score", "95% interval", *(f"seed {seed}" for seed in study.seeds)), table)
    grid_columns = next(iter(grid_values.values()), {})
    columns = ("variant", *grid_columns, "mean", "ci95_low", "ci95_high", *(f"seed_{seed}" for seed in study.seeds))
    write_csv(study.directory / "summary.csv", rows, columns, for_spreadsheet=True)

    figure, (curves, finals) = make_figure(1, 2, 13, max(4.2, 1 + 0.45 * len(scores)))
    styles = get_line_styles(len(scores))
    for label, style in zip(scores, styles, strict=True):
        plot_band(curves, study.read_logs(label).values(), "validation_score", **style)
    curves.set(title="validation score: mean and range, colored as on the right")
    plot_intervals(
        finals, {label or "all": values for label, values in samples.items()}, [style["color"] for style in styles]
    )
    finals.set(title="score: seeds, mean and 95% interval", xlabel="score")
    save_figure(figure, study.directory / "summary.png")
    print(f"summary: {study.directory / 'summary.csv'} and {study.directory / 'summary.png'}")
