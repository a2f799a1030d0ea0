"""Human-normalised Atari scores, and the improvement measure of Wang et al. (2016, equation 10).

With no arguments, it reports the paper's own Table 2 and needs no ALE. With run directories, or a sweep's directory,
it compares their scores with that table. The baseline is always the paper's Double DQN.
"""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dueling_toolkit.common.csv_files import CsvRow
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.envs.atari import normalize_game_name
from dueling_toolkit.reporting.curves import group_runs
from dueling_toolkit.reporting.figures import make_figure
from dueling_toolkit.reporting.tables import print_table
from experiments.common import ROOT, group_rows, make_parser, read_rows, save_plot

PAPER_AGENTS = ("dqn", "double_dqn", "duel", "prioritized", "prioritized_duel")


def get_improvement_scale(baseline: float, paper_row: CsvRow) -> float:
    """Return 100 / equation 10's denominator. Its max keeps a gain small if both agents are far below the human."""
    return 100 / (max(paper_row["human"], baseline) - paper_row["random"])


class GameScore(NamedTuple):
    agent: str
    score: float
    paper_row: CsvRow

    @property
    def game(self) -> str:
        return self.paper_row["game"]

    @property
    def normalized_score(self) -> float:
        """In percent: 0 is random play, and 100 is the human tester."""
        random_score = self.paper_row["random"]
        return 100 * (self.score - random_score) / (self.paper_row["human"] - random_score)

    @property
    def improvement(self) -> float:
        baseline = self.paper_row["double_dqn"]
        return (self.score - baseline) * get_improvement_scale(baseline, self.paper_row)


def read_paper_table() -> dict[str, CsvRow]:
    """Return the rows of the paper's Table 2, by normalized game name."""
    path = ROOT / "docs" / "data" / "atari_30noop_scores.csv"
    rows = read_rows(path, ("random", "human", *PAPER_AGENTS), ("game",))
    return {normalize_game_name(row["game"]): row for row in rows}


def read_paper_scores() -> list[GameScore]:
    rows = read_paper_table().values()
    return [GameScore(agent, row[agent], row) for agent in PAPER_AGENTS for row in rows]


def find_finished_runs(directories: list[Path]) -> list[Path]:
    run_directories: dict[Path, Path] = {}  # by resolved path, so that a run that is named twice counts once
    for directory in directories:
        score_paths = [*directory.glob("score.json"), *sorted(directory.glob("*/score.json"))]
        if not score_paths:
            raise UsageError(f"{directory} has no finished run (no score.json)")
        run_directories |= {path.parent.resolve(): path.parent for path in score_paths}
    return list(run_directories.values())


def read_run(directory: Path, paper_table: dict[str, CsvRow]) -> CsvRow:
    try:
        config = json.loads((directory / "config.json").read_bytes())
        score = float(json.loads((directory / "score.json").read_bytes())["mean"])
        game = paper_table[normalize_game_name(str(config["game"]))]["game"]
        return {"game": game, "agent": str(config["agent"]), "score": score, "directory": directory}
    except (KeyError, TypeError, ValueError):
        raise UsageError(f"{directory} is not a complete run of one of the paper's 57 Atari games") from None


def read_run_scores(directories: list[Path]) -> list[GameScore]:
    """Return the mean over seeds, for each agent and game."""
    paper_table = read_paper_table()
    runs = [read_run(directory, paper_table) for directory in find_finished_runs(directories)]
    scores = []
    for (agent, game), seed_runs in group_rows(runs, "agent", "game").items():
        labels = group_runs([run["directory"] / "metrics.csv" for run in seed_runs])
        if len(labels) > 1:
            raise UsageError(f"the {agent} runs of {game} are not seeds of one configuration: {'; '.join(labels)}")
        mean_score = float(np.mean([run["score"] for run in seed_runs]))
        scores.append(GameScore(agent, mean_score, paper_table[normalize_game_name(game)]))
    return scores


def print_game_table(scores: list[GameScore]) -> None:
    rows = [
        (entry.game, entry.agent, f"{entry.score:.1f}", f"{entry.normalized_score:.1f}%", f"{entry.improvement:+.2f}%")
        for entry in scores
    ]
    print_table(("game", "agent", "score", "human-normalised", "improvement on Double DQN"), rows)


def print_agent_table(scores: list[GameScore]) -> None:
    rows = []
    for agent in dict.fromkeys(entry.agent for entry in scores):
        entries = [entry for entry in scores if entry.agent == agent]
        percentages = np.array([entry.normalized_score for entry in entries])
        averages = (f"{np.median(percentages):.1f}%", f"{percentages.mean():.1f}%")
        improved_count = sum(entry.improvement > 0 for entry in entries)
        rows.append((agent, len(entries), *averages, improved_count, (percentages >= 75).sum()))
    count_columns = ("games ahead of Double DQN", "games at 75% of human or more")
    print_table(("agent", "games", "median normalised score", "mean normalised score", *count_columns), rows)


def make_improvement_figure(scores: list[GameScore], title: str) -> Any:
    figure, axes = make_figure(1, 1, 7, 1.2 + 0.16 * len(scores))
    agents = sorted({entry.agent for entry in scores})
    labels = [f"{entry.game} ({entry.agent})" if len(agents) > 1 else entry.game for entry in scores]
    improvements = [entry.improvement for entry in scores]
    bars = axes.barh(labels, improvements, color=["C0" if value > 0 else "C3" for value in improvements])
    axes.bar_label(bars, fmt="%+.1f", fontsize=7, padding=2)
    axes.tick_params(axis="y", labelsize=8)
    axes.margins(x=0.12, y=0.01)
    axes.set(title=title, xlabel=f"{', '.join(agents)}: improvement on the paper's Double DQN, %")
    axes.invert_yaxis()
    return figure


def report_scores(arguments: argparse.Namespace) -> None:
    if arguments.directories:
        scores = listed_scores = read_run_scores(arguments.directories)
        title = "Runs of this trainer"
    else:
        scores = read_paper_scores()
        listed_scores = [entry for entry in scores if entry.agent == "duel"]
        title = "The paper's data (Wang et al. 2016), not our runs"
    listed_scores = sorted(listed_scores, key=lambda entry: entry.improvement, reverse=True)
    print_game_table(listed_scores)
    print_agent_table(scores)
    save_plot(make_improvement_figure(listed_scores, title), arguments.out / "atari_scores.png")


def main() -> None:
    parser = make_parser(__doc__, "atari_scores", redraw=False)
    directories_help = "finished runs of experiments.atari"
    parser.add_argument("directories", nargs="*", type=Path, metavar="RUN_DIR", help=directories_help)
    parser.run(report_scores)


if __name__ == "__main__":
    main()
