"""A study: variants on several seeds."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dueling_carracing import train
from dueling_toolkit.common.csv_files import CsvRow
from dueling_toolkit.common.errors import UsageError, prefix_errors
from dueling_toolkit.reporting.curves import read_metrics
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


def check_run_count(run_count: int) -> None:
    if run_count > MAX_RUNS:
        raise UsageError(f"a study can have at most {MAX_RUNS:,} runs, not {run_count:,}")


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
        check_run_count(run_count := len(self.variants) * len(self.seeds))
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
