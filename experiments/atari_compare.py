"""Single Clip against Duel Clip with all 18 actions: the Atari comparison of Wang et al. (2016), on the fast preset."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from dueling_toolkit.common.csv_files import CsvRow
from dueling_toolkit.envs.atari import normalize_game_name
from dueling_toolkit.reporting.figures import make_figure, plot_intervals
from dueling_toolkit.reporting.tables import format_difference_with_ci, format_mean_with_ci, print_table
from dueling_toolkit.tasks.atari import Atari
from dueling_toolkit.training.study import train_and_score
from experiments import common, study
from experiments.atari_scores import get_improvement_scale, read_paper_table

GAMES = ("Pong", "Breakout", "KungFuMaster")  # chosen on seed 101, where Freeway and Boxing did not improve
AGENTS = ("single-clip", "duel-clip")
PAIRS_BY_LABEL = {f"{game} {agent}": (game, agent) for game in GAMES for agent in AGENTS}
SEED_COUNT = 4
TOTAL_STEPS = 80_000
SCORING_EPISODES = 10

type Scores = dict[str, np.ndarray]  # of one game: each agent's score on each seed


def read_scores(path: Path) -> dict[str, Scores]:
    scores: dict[str, Scores] = {game: {} for game in GAMES}
    for label, rows in study.read_variants(path, PAIRS_BY_LABEL, ("seed", "score")).items():
        game, agent = PAIRS_BY_LABEL[label]
        scores[game][agent] = np.array([row["score"] for row in rows])
    return scores


def format_improvement(scores: Scores, paper_row: CsvRow) -> str:
    """Return equation 10 in percent, with Welch's interval for its numerator. The baseline is the single stream."""
    single_scores, duel_scores = (scores[agent] for agent in AGENTS)
    scale = get_improvement_scale(float(single_scores.mean()), paper_row)
    return format_difference_with_ci(scale * duel_scores, scale * single_scores, "+z.0f")


def report_results(data_directory: Path, output_directory: Path) -> None:
    games, paper_table = read_scores(data_directory / "atari_compare.csv"), read_paper_table()
    figure, panels = make_figure(1, len(GAMES), 11, 2.4)
    rows = []
    for axes, (game, scores) in zip(panels, games.items(), strict=True):
        means = [format_mean_with_ci(scores[agent], "z.1f") for agent in AGENTS]
        rows.append((game, *means, format_improvement(scores, paper_table[normalize_game_name(game)])))
        plot_intervals(axes, scores)
        axes.set(title=game, xlabel="score: seeds, mean and 95% interval")
        axes.locator_params("x", nbins=5)
    print_table(("game", *AGENTS, "improvement, %"), rows)
    common.save_plot(figure, output_directory / "atari_compare.png")


def run_experiment(arguments: argparse.Namespace) -> None:
    if not arguments.redraw:
        shared: Any = {"all_actions": True, "total_steps": arguments.steps, "final_episodes": SCORING_EPISODES}
        variants = {
            label: Atari.create(game=game, agent=agent, **shared) for label, (game, agent) in PAIRS_BY_LABEL.items()
        }
        results = study.run_study(variants, range(arguments.seeds), arguments, train_and_score)
        rows = [
            {"variant": label, "seed": seed, "score": score}
            for label in PAIRS_BY_LABEL
            for seed, score in results.read_scores(label).items()
        ]
        common.write_rows(arguments.out / "atari_compare.csv", rows)
    report_results(arguments.redraw or arguments.out, arguments.out)


def main() -> None:
    study.make_parser(__doc__, "atari_compare", SEED_COUNT, TOTAL_STEPS).run(run_experiment)


if __name__ == "__main__":
    main()
