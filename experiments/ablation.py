"""Ablation of the default preset: full runs with one component disabled, scored on validation tracks."""

import argparse
from pathlib import Path

import numpy as np

from dueling_carracing import train
from dueling_toolkit.checkpoints.records import SettingValues
from dueling_toolkit.cli.parsing import make_integer_parser
from dueling_toolkit.common.csv_files import CsvRow
from dueling_toolkit.envs.shaping import OUT_OF_BOUNDS_THRESHOLD
from dueling_toolkit.evaluation.rollouts import Episode, get_scores, run_greedy_episodes
from dueling_toolkit.reporting.tables import format_mean_with_ci, print_table
from dueling_toolkit.tasks.racing import Racing
from dueling_toolkit.tasks.racing_presets import NO_SHAPING
from dueling_toolkit.training.run import Run
from experiments import common, study

CONFIGURATIONS: dict[str, SettingValues] = {
    "the default": {},
    "no Double, no Dueling": {"double_q": False, "dueling": False},
    "no reward shaping": NO_SHAPING,
    "no mirror": {"mirror": False},
    "no priorities": {"priority": 0.0},
}
LABEL_COLUMN = "recipe"
RESULT_COLUMNS = ("score", "laps", "pace")  # the mean score, the fraction of laps finished, and their mean score


def summarize_episodes(episodes: list[Episode]) -> CsvRow:
    scores = get_scores(episodes)
    is_finished = np.array(
        [episode.terminated and episode.rewards[-1] > OUT_OF_BOUNDS_THRESHOLD for episode in episodes]
    )
    finished_lap_score = scores[is_finished].mean() if is_finished.any() else np.nan
    return dict(zip(RESULT_COLUMNS, (scores.mean(), is_finished.mean(), finished_lap_score), strict=True))


def train_and_validate(run: Run) -> None:
    train(run)
    episodes = run_greedy_episodes(run.settings, run.average.network, run.settings.final_episodes)
    study.write_run_result(run, summarize_episodes(episodes))


def make_variants(total_steps: int, episode_count: int) -> dict[str, Racing]:
    shared: SettingValues = {
        "total_steps": total_steps,
        "eval_freq": total_steps,
        "eval_episodes": 1,
        "final_episodes": episode_count,
    }
    return {label: Racing.create(**shared, **overrides) for label, overrides in CONFIGURATIONS.items()}


def measure_configurations(arguments: argparse.Namespace) -> None:
    variants = make_variants(arguments.steps, arguments.episodes)
    ablation = study.run_study(variants, range(arguments.seeds), arguments, train_and_validate)
    study.write_results(ablation, "ablation", LABEL_COLUMN)


def format_results(runs: list[CsvRow]) -> list[str]:
    scores = [run["score"] for run in runs]
    finished_fraction = np.mean([run["laps"] for run in runs])
    finished_lap_scores = [run["pace"] for run in runs if run["laps"]]
    return [
        format_mean_with_ci(scores, ".1f"),
        " ".join(f"{score:.1f}" for score in scores),
        f"{finished_fraction:.1%}",
        f"{np.mean(finished_lap_scores):.1f}" if finished_lap_scores else "",
    ]


def report_results(data_directory: Path) -> None:
    rows = common.read_rows(data_directory / "ablation.csv", ("seed", *RESULT_COLUMNS), (LABEL_COLUMN,))
    runs = common.group_rows(sorted(rows, key=lambda row: row["seed"]), LABEL_COLUMN)
    labels = sorted(runs, key=lambda label: -float(np.mean([run["score"] for run in runs[label]])))
    header = ("configuration", "score", "by seed", "laps finished", "score of finished laps")
    print_table(header, [(label, *format_results(runs[label])) for label in labels])


def run_experiment(arguments: argparse.Namespace) -> None:
    if not arguments.redraw:
        measure_configurations(arguments)
    report_results(arguments.redraw or arguments.out)


def main() -> None:
    parser = study.make_parser(__doc__, "ablation", seed_count=3, total_steps=Racing.total_steps)
    episodes_help = "validation tracks per run (default: 512)"
    parser.add_argument("--episodes", type=make_integer_parser(10_000), default=512, help=episodes_help)
    parser.run(run_experiment)


if __name__ == "__main__":
    main()
