"""Run an experiment's variants as a Study, and write and read its CSV files."""

import argparse
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from dueling_carracing import Agent, train
from dueling_toolkit.checkpoints.records import SettingValues
from dueling_toolkit.cli.parsing import Parser, make_integer_parser
from dueling_toolkit.common.csv_files import CsvRow
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.tasks.racing import Racing
from dueling_toolkit.tasks.racing_presets import TEXTBOOK
from dueling_toolkit.tasks.settings import Settings
from dueling_toolkit.training.jobs import JobFunction, Variant
from dueling_toolkit.training.run import Run
from dueling_toolkit.training.study import Study
from dueling_toolkit.training.sweep import raise_on_failures
from experiments import common

METRIC_COLUMNS = ("step", "validation_score", "predicted_q", "actual_return")
RESULT_NAME = "result.csv"
SEED_COUNT = 16
SHORT_RUN_STEPS = 80_000  # for the actions, action_bias, advantage and loss experiments
SHORT_RUN_VALIDATION_COUNT = 4
AGENTS: dict[str, SettingValues] = {
    "DQN": {"double_q": False, "dueling": False},
    "Double": {"dueling": False},
    "Dueling": {"double_q": False},
    "Dueling Double": {},
}

type Validations = list[list[CsvRow]]  # of one variant: a list per seed, sorted by step


def make_parser(
    description: str | None, name: str, seed_count: int = SEED_COUNT, total_steps: int = TEXTBOOK["total_steps"]
) -> Parser:
    parser = common.make_parser(description, name)
    add = parser.add_argument
    add("--seeds", type=make_integer_parser(100), default=seed_count, help="runs per variant (default: %(default)s)")
    add("--steps", type=make_integer_parser(2**30), default=total_steps, help="steps per run (default: %(default)s)")
    parser.add_sweep_arguments(add)
    return parser


def make_textbook_variants(
    overrides_by_label: Mapping[str, SettingValues],
    total_steps: int,
    agent_class: type[Agent] = Agent,
    validation_count: int = 6,
) -> dict[str, Variant]:
    """Log only at validations, so that a row's metrics are means over the whole interval before it."""
    period = math.ceil(total_steps / validation_count)
    shared: SettingValues = {"total_steps": total_steps, "eval_freq": period, "log_every": period}
    return {
        label: Variant(Racing.create("textbook", **shared, **overrides), agent_class)
        for label, overrides in overrides_by_label.items()
    }


def make_short_variants(
    overrides_by_label: Mapping[str, SettingValues], total_steps: int, agent_class: type[Agent] = Agent
) -> dict[str, Variant]:
    return make_textbook_variants(overrides_by_label, total_steps, agent_class, SHORT_RUN_VALIDATION_COUNT)


def run_study(
    variants: Mapping[str, Settings | Variant],
    seeds: Sequence[int],
    arguments: argparse.Namespace,
    job_function: JobFunction = train,
) -> Study:
    study = Study(variants, seeds, arguments.out)
    raise_on_failures(study.run(job_function, arguments.jobs, arguments.scheduler))
    return study


def write_validations(study: Study, name: str, extra_columns: Sequence[str] = ()) -> None:
    """Write NAME.csv, with a row per validation of each run."""
    rows = [
        {"variant": label, "seed": seed} | {column: row.get(column) for column in (*METRIC_COLUMNS, *extra_columns)}
        for label in study.variants
        for seed, log in study.read_logs(label).items()
        for row in log
        if row["validation_score"] is not None
    ]
    common.write_rows(study.directory / f"{name}.csv", rows)


def write_run_result(run: Run, result: CsvRow) -> None:
    common.write_rows(run.directory.path / RESULT_NAME, [result])


def write_results(study: Study, name: str, label_column: str = "variant") -> None:
    """Write NAME.csv, with the row that each run passed to write_run_result."""
    rows = [
        {label_column: label, "seed": seed} | result
        for label in study.variants
        for seed in study.seeds
        for result in common.read_rows(study.get_run_directory(label, seed) / RESULT_NAME, ())
    ]
    common.write_rows(study.directory / f"{name}.csv", rows)


def read_variants(path: Path, labels: Iterable[str], number_columns: Sequence[str]) -> dict[str, list[CsvRow]]:
    rows_by_label = common.group_rows(common.read_rows(path, number_columns, ("variant",)), "variant")
    try:
        return {label: rows_by_label[label] for label in labels}
    except KeyError as error:
        raise UsageError(f"{path} has no rows for {error}") from None


def read_study(path: Path, labels: Iterable[str], extra_columns: Sequence[str] = ()) -> dict[str, Validations]:
    validations = {}
    for label, rows in read_variants(path, labels, ("seed", *METRIC_COLUMNS, *extra_columns)).items():
        rows.sort(key=lambda row: row["step"])
        validations[label] = list(common.group_rows(rows, "seed").values())
    return validations


def merge_results(variants: Mapping[str, Validations], path: Path, column: str) -> None:
    """Add `column` from a file of write_results to the last validation of each run."""
    for label, results in read_variants(path, variants, ("seed", column)).items():
        values_by_seed = {result["seed"]: result[column] for result in results}
        for *_, last_row in variants[label]:
            if last_row["seed"] not in values_by_seed:
                raise UsageError(f"{path} has no row for {label!r} with seed {last_row['seed']:g}")
            last_row[column] = values_by_seed[last_row["seed"]]
