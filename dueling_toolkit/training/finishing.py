"""What follows training: the score, the curve and the video."""

import contextlib
import functools
from pathlib import Path

from dueling_toolkit.agents.networks import copy_to_cpu
from dueling_toolkit.checkpoints.reader import read_checkpoint
from dueling_toolkit.common.console import print_status
from dueling_toolkit.common.files import encode_json
from dueling_toolkit.evaluation.policy import Policy
from dueling_toolkit.evaluation.scoring import Report, Scorer, create_scorer
from dueling_toolkit.reporting.curves import make_curves_figure
from dueling_toolkit.reporting.figures import encode_figure
from dueling_toolkit.reporting.tables import format_report
from dueling_toolkit.reporting.video import CannotRenderError, encode_video
from dueling_toolkit.training.diagnosis import diagnose_run
from dueling_toolkit.training.run import Run

FILE_NAMES = ("best.pt", "last.pt", "curve.png", "lap.gif", "score.json", "metrics.csv", "config.json")
MAX_VIDEO_FRAMES = 1000  # an Atari game can last 27,000 steps


def load_best_policy(run: Run) -> Policy:
    policy = Policy(run.settings, copy_to_cpu(run.average.network))
    policy.network.load_state_dict(read_checkpoint(run.directory.path / "best.pt")["driver"])
    return policy


def write_score(run: Run, scorer: Scorer | None = None) -> Report:
    """Score best.pt, and write score.json."""
    settings, directory = run.settings, run.directory
    with directory.lock():
        report = (scorer or Scorer()).evaluate(load_best_policy(run), settings.final_episodes)
        directory.write("score.json", encode_json({"checkpoint": "best.pt", **report}))
        print_status(format_report(report, settings))
        directory.write("metrics.csv", run.log.encode())  # during training, a failure here was only a warning
    return report


def finish(run: Run) -> float:
    """Write score.json, then curve.png and lap.gif, so that a failure to render loses no score. Return the score."""
    directory = run.directory
    with directory.lock(), create_scorer(run.settings.workers, run.settings.final_episodes) as scorer:
        get_video = functools.partial(encode_video, load_best_policy(run), 0, Path("lap.gif"), MAX_VIDEO_FRAMES)
        video_future = scorer.pool.submit(get_video) if scorer.pool else None  # before that worker starts to score
        report = write_score(run, scorer)
        directory.check_location()
        directory.write("curve.png", encode_figure(make_curves_figure([directory.path]), Path("curve.png")))
        with contextlib.suppress(CannotRenderError):
            directory.write("lap.gif", video_future.result() if video_future else get_video())
    names = [name for name in FILE_NAMES if (directory.path / name).exists()]
    print_status("\n".join([f"files in {directory.path}: {', '.join(names)}", *diagnose_run(run, report)]))
    return report["mean"]
