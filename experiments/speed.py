"""Time the real commands, beside a baseline commit and beside peers. Nothing else should be running.

    python -m experiments.speed                        all parts (cuda only with a GPU); this takes hours
    python -m experiments.speed simulator learner      some of them

simulator    frames per second on one core, beside Gymnasium and EnvPool
agreement    pretrained policies' scores with each of our renderers and with Gymnasium's
learner      training steps per second on the CPU, beside the baseline
cuda         the same on a GPU
tools        start-up, scoring and video, beside the baseline
jobs         grading and studies, on small and large inputs
checker      --check of one file and of a class
viewer       the viewer's frame rate against real time
record       the default command from start to exit on each seed, beside the baseline
fine         the score with --actions fine, on each seed
no-bf16      the same with --no-bf16
conv         --preset conv from start to exit on each seed, and its score after four minutes
pong         --game Pong from start to exit on each seed; also breakout, and breakout-long with its own settings
killed       the score of the default command when it is killed twice and resumed
peers        score against wall-clock time, beside Stable-Baselines3
control      scores on ten other tasks
thresholds   the time to four of those tasks' reward thresholds, beside Stable-Baselines3
"""

import argparse
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from dueling_toolkit.cli.parsing import CommaList, make_integer_parser
from dueling_toolkit.common.csv_files import CsvRow
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.common.user_code import require_extra
from dueling_toolkit.reporting.tables import print_table
from experiments.benchmarks import checking, control, curves, simulation, tools, training, viewing
from experiments.benchmarks.harness import Context
from experiments.common import make_parser, read_rows, write_rows

LONG_BREAKOUT_FLAGS = ["--game", "Breakout", "--total-steps", "1.28e6", "--n-steps", "3"]
LONG_BREAKOUT_FLAGS += ["--learning-rate", "2.5e-4", "--buffer-size", "100000"]
PARTS: dict[str, Callable[[Context], Iterator[CsvRow]]] = {
    "simulator": simulation.measure_simulators,
    "agreement": simulation.measure_agreement,
    "learner": training.measure_learners,
    "cuda": training.measure_cuda,
    "tools": tools.measure_tools,
    "jobs": tools.measure_batch_jobs,
    "checker": checking.measure_checker,
    "viewer": viewing.measure_viewer,
    "record": training.measure_default,
    "fine": functools.partial(training.measure_flags, flags=["--actions", "fine"]),
    "no-bf16": functools.partial(training.measure_flags, flags=["--no-bf16"]),
    "conv": training.measure_conv,
    "pong": functools.partial(training.measure_game, flags=["--game", "Pong"]),
    "breakout": functools.partial(training.measure_game, flags=["--game", "Breakout"]),
    "breakout-long": functools.partial(training.measure_game, flags=LONG_BREAKOUT_FLAGS),
    "killed": training.measure_killed_run,
    "peers": curves.measure_curves,
    "control": control.measure_scores,
    "thresholds": control.measure_thresholds,
}
PEER_PACKAGES = {
    "simulator": ("envpool", "stable_baselines3"),
    "peers": ("envpool", "stable_baselines3"),
    "control": ("minigrid", "minatar"),
    "thresholds": ("stable_baselines3",),
}


def select_parts(arguments: argparse.Namespace) -> list[str]:
    if unknown := set(arguments.parts) - set(PARTS):
        raise UsageError(f"there is no part called {min(unknown)}; choose from {', '.join(PARTS)}")
    if arguments.redraw:
        return arguments.parts or [name for name in PARTS if (arguments.redraw / f"speed_{name}.csv").exists()]
    parts = arguments.parts or [name for name in PARTS if name != "cuda" or torch.cuda.is_available()]
    for name in parts:
        for package in PEER_PACKAGES.get(name, ()):
            require_extra(package, "peers", f"the part {name}")
    return parts


def measure_part(name: str, arguments: argparse.Namespace) -> None:
    """Write the part's CSV file after each row, so that an interruption keeps the finished ones."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        context = Context(
            arguments.out, Path(temporary_directory), arguments.seeds, arguments.peer_seconds, arguments.baseline
        )
        rows = []
        for row in PARTS[name](context):
            rows.append(row)
            write_rows(arguments.out / f"speed_{name}.csv", rows)


def run_parts(arguments: argparse.Namespace) -> None:
    if not (parts := select_parts(arguments)):
        raise UsageError(f"{arguments.redraw} has no speed_*.csv file")
    for name in parts:
        if not arguments.redraw:
            measure_part(name, arguments)
        rows = read_rows((arguments.redraw or arguments.out) / f"speed_{name}.csv", ())
        cells = [[f"{cell:g}" if isinstance(cell, float) else cell or "" for cell in row.values()] for row in rows]
        print(name)
        print_table(list(rows[0]), cells)
        if name == "peers":
            curves.plot_curves(rows, arguments.out / "speed.png")


def main() -> None:
    parser = make_parser(__doc__, "speed")
    add = parser.add_argument
    add("parts", nargs="*", default=[], action=CommaList, metavar="PART", help="which parts (default: all)")
    add("--seeds", type=make_integer_parser(100), default=3, help="runs per configuration (default: 3)")
    peer_seconds_help = "seconds of training per learner in the peers part (default: 45)"
    add("--peer-seconds", type=make_integer_parser(36_000, 20), default=45, help=peer_seconds_help)
    add("--baseline", default="b04577d", help="a commit or a checkout to compare with (default: %(default)s)")
    parser.run(run_parts)


if __name__ == "__main__":
    main()
