"""Score against wall-clock time on CarRacing, beside Stable-Baselines3."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from dueling_toolkit.checkpoints.reader import read_checkpoint
from dueling_toolkit.common.csv_files import CsvRow
from dueling_toolkit.common.system import DEFAULT_CORE_COUNT
from dueling_toolkit.evaluation.policy import load_policy
from dueling_toolkit.evaluation.scoring import Scorer, create_scorer
from dueling_toolkit.reporting.figures import make_figure
from experiments.benchmarks.harness import TRAINER, Context, read_log, run_monitored
from experiments.common import ROOT, group_rows, save_plot

TRACK_COUNT = 6  # per point
MAX_POINTS = 5


def measure_command(context: Context, flags: Sequence[object], checkout: Path) -> list[tuple[float, int, Path]]:
    """Return (training seconds, steps, checkpoint) for up to MAX_POINTS of the best.pt files that a run writes."""

    def is_timed_out(rows: list[CsvRow]) -> bool:
        return bool(rows) and rows[-1]["seconds"] > context.peer_seconds

    directory = context.make_directory()
    arguments = [*TRAINER, *flags, "--eval-episodes", 1, "--run-dir", directory]
    snapshots = run_monitored(arguments, directory, checkout, is_timed_out).snapshots
    seconds_by_step = {row["step"]: row["seconds"] for row in read_log(directory)}
    paths_by_step = {read_checkpoint(path)["step"]: path for _, path in snapshots}
    points = [(seconds_by_step[step], step, path) for step, path in paths_by_step.items() if step in seconds_by_step]
    return [points[index] for index in np.unique(np.geomspace(1, len(points), MAX_POINTS).round().astype(int) - 1)]


def score_points(name: str, points: list[tuple[float, int, Path]], scorer: Scorer) -> Iterator[CsvRow]:
    for seconds, steps, path in points:
        score = scorer.evaluate(load_policy(path), TRACK_COUNT)["mean"]
        yield {"learner": name, "seconds of training": round(seconds, 1), "steps": steps, "score": round(score, 1)}


def measure_curves(context: Context) -> Iterator[CsvRow]:
    from experiments.benchmarks import peers

    curves = {
        "default": measure_command(context, ["--eval-freq", 40_000], ROOT),
        "--preset conv": measure_command(context, ["--preset", "conv", "--eval-freq", 6000, "--log-every", 1000], ROOT),
    }
    with create_scorer(DEFAULT_CORE_COUNT - 1, 100) as scorer:
        for name, points in curves.items():
            yield from score_points(name, points, scorer)
    snapshot_times = [context.peer_seconds / 3, context.peer_seconds]
    for name, train_peer in (("SB3 PPO on EnvPool", peers.train_ppo), ("SB3 DQN on Gymnasium", peers.train_dqn)):
        for seconds, steps, score_track in train_peer(snapshot_times):
            score = float(np.mean([score_track(seed) for seed in range(TRACK_COUNT)]))
            yield {"learner": name, "seconds of training": round(seconds, 1), "steps": steps, "score": round(score, 1)}


def plot_curves(rows: list[CsvRow], path: Path) -> None:
    figure, axes = make_figure(1, 1, 7, 4)
    for name, points in reversed(group_rows(rows, "learner").items()):
        axes.plot(*np.transpose(sorted((row["seconds of training"], row["score"]) for row in points)), ".-", label=name)
    axes.axhline(900, color="gray", linestyle=":", label="reward threshold")
    axes.set(xlabel="seconds of training", ylabel=f"mean score on {TRACK_COUNT} tracks", xlim=0)
    figure.legend(loc="outside lower center", ncols=3)
    save_plot(figure, path)
