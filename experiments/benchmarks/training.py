"""Training commands: steps per second, and whole runs from start to exit."""

import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dueling_toolkit.common.csv_files import CsvRow
from dueling_toolkit.common.system import select_device
from dueling_toolkit.tasks.racing import Racing
from experiments.benchmarks.harness import TRAINER, Context, Measurement, read_log, run_monitored, score_checkpoint
from experiments.common import ROOT

RATE_SECONDS = 10
CONV_CHECK_SECONDS = 240
ATARI = ["-m", "experiments.atari"]


class Learner(NamedTuple):
    name: str
    arguments: list[str]
    log_every: int


def get_learners() -> list[Learner]:
    return [
        Learner("default", TRAINER, 10_000),
        Learner("--preset conv", [*TRAINER, "--preset", "conv"], 1500),
        Learner("--preset course", [*TRAINER, "--preset", "course"], 100),
        Learner("Atari", ATARI, 1500),
    ]


def measure_rate(context: Context, arguments: Sequence[str], log_every: int, checkout: Path = ROOT) -> float:
    """Return steps per second over RATE_SECONDS, from the second row that has updates, with no validation."""

    def get_timed_rows(rows: list[CsvRow]) -> list[CsvRow]:
        return [row for row in rows if row["td_loss"] is not None][1:]

    def is_complete(rows: list[CsvRow]) -> bool:
        rows = get_timed_rows(rows)
        return bool(rows) and rows[-1]["seconds"] - rows[0]["seconds"] >= RATE_SECONDS

    directory = context.make_directory()
    flags = ["--run-dir", directory, "--total-steps", 10**8, "--eval-freq", 10**9, "--log-every", log_every]
    run_monitored([*arguments, *flags], directory, checkout, is_complete)
    first, *_, last = get_timed_rows(read_log(directory))
    return (last["step"] - first["step"]) / (last["seconds"] - first["seconds"])


def compare_rates(context: Context, learners: Sequence[Learner], device: str) -> Iterator[CsvRow]:
    for name, arguments, log_every in learners:
        flags = ["--device", device]
        baseline_rate = measure_rate(context, [*arguments, *flags], log_every, context.baseline_directory)
        rate = measure_rate(context, [*arguments, *flags], log_every)
        rates = {"steps/s": round(rate), "baseline steps/s": round(baseline_rate)}
        yield {"command": name, **rates, "speed-up": round(rate / baseline_rate, 2)}


def measure_learners(context: Context) -> Iterator[CsvRow]:
    return compare_rates(context, get_learners(), "cpu")


def measure_cuda(context: Context) -> Iterator[CsvRow]:
    select_device("cuda")
    return compare_rates(context, get_learners(), "cuda")


def summarize_score(run_directory: Path) -> CsvRow:
    report: dict = dict(score_checkpoint(run_directory / "best.pt"))
    return {"score": round(report["mean"], 1), "laps finished of 100": report["laps_finished"]}


def compute_training_rate(run_directory: Path) -> int:
    """Return the median steps per second over the intervals of the log that have no validation."""
    rows = read_log(run_directory)
    pairs = [(first, last) for first, last in zip(rows, rows[1:], strict=False) if last["validation_score"] is None]
    return round(
        np.median([(last["step"] - first["step"]) / (last["seconds"] - first["seconds"]) for first, last in pairs])
    )


def run_seed(context: Context, flags: Sequence[str], seed: int, checkout: Path = ROOT) -> tuple[CsvRow, Measurement]:
    """The run's directory is kept, since the pretrained policies come from these runs."""
    directory = context.output_directory.resolve() / f"{time.strftime('%Y%m%d-%H%M%S')}-seed{seed}"
    measurement = run_monitored([*TRAINER, *flags, "--seed", seed, "--run-dir", directory], directory, checkout)
    row = {"seed": seed, **summarize_score(directory), "seconds to exit": round(measurement.seconds)}
    return row | {"steps/s": compute_training_rate(directory)}, measurement


def measure_default(context: Context) -> Iterator[CsvRow]:
    cases = [("current", seed, ROOT) for seed in range(context.seed_count)]
    cases.append(("baseline", 0, context.baseline_directory))
    for version, seed, checkout in cases:
        row, measurement = run_seed(context, [], seed, checkout)
        row |= {"peak RSS, GB": round(measurement.peak_rss_bytes / 1e9, 2)}
        row |= {"peak PSS, GB": round(measurement.peak_pss_bytes / 1e9, 2)}
        yield {"version": version} | row


def measure_flags(context: Context, flags: Sequence[str]) -> Iterator[CsvRow]:
    for seed in range(context.seed_count):
        row, _ = run_seed(context, flags, seed)
        yield {name: row[name] for name in ("seed", "score", "laps finished of 100")}


def measure_conv(context: Context) -> Iterator[CsvRow]:
    for seed in range(context.seed_count):
        row, measurement = run_seed(context, ["--preset", "conv"], seed)
        early_paths = [path for seconds, path in measurement.snapshots if seconds <= CONV_CHECK_SECONDS]
        early_score = round(score_checkpoint(early_paths[-1])["mean"], 1) if early_paths else None
        yield row | {f"score at {CONV_CHECK_SECONDS} seconds": early_score}


def measure_game(context: Context, flags: Sequence[str]) -> Iterator[CsvRow]:
    for seed in range(context.seed_count):
        directory = context.make_directory()
        measurement = run_monitored([*TRAINER, *flags, "--seed", seed, "--run-dir", directory], directory)
        score = json.loads((directory / "score.json").read_bytes())["mean"]
        row = {"seed": seed, "score over 30 games": round(score, 1), "seconds to exit": round(measurement.seconds)}
        yield row | {"steps/s": compute_training_rate(directory)}


def measure_killed_run(context: Context) -> Iterator[CsvRow]:
    directory = context.make_directory()
    arguments = [*TRAINER, "--run-dir", directory]
    for fraction in (0.1, 0.85):

        def has_reached_fraction(rows: list[CsvRow], step: float = fraction * Racing.total_steps) -> bool:
            return bool(rows) and rows[-1]["step"] > step

        run_monitored(arguments, directory, should_kill=has_reached_fraction)
        arguments = [*TRAINER, "--resume", directory]
    run_monitored(arguments, directory)
    yield summarize_score(directory)
