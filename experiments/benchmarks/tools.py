"""The commands around training, on small and large inputs."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch

from dueling_toolkit.checkpoints.reader import encode_checkpoint, read_checkpoint
from dueling_toolkit.common.csv_files import CsvRow
from experiments.benchmarks.harness import PRETRAINED, TRAINER, Context, time_command


def measure_tools(context: Context) -> Iterator[CsvRow]:
    """Both versions open the baseline's policy, so that they drive the same laps."""
    policy, directory = context.baseline_directory / "pretrained" / "driver.pt", context.make_directory()
    commands: dict[str, list[object]] = {
        "--help": ["--help"],
        "--evaluate, 100 tracks": ["--evaluate", policy],
        "--watch --video lap.gif": ["--watch", policy, "--video", directory / "lap.gif"],
    }
    for name, flags in commands.items():
        baseline_seconds = time_command([*TRAINER, *flags], context.baseline_directory)
        seconds = time_command([*TRAINER, *flags])
        times = {"seconds": round(seconds, 1), "baseline seconds": round(baseline_seconds, 1)}
        yield {"command": name, **times, "speed-up": round(baseline_seconds / seconds, 2)}


def write_class_archive(path: Path, student_count: int) -> None:
    """Write distinct copies of the pretrained policy. Every fourth is a state_dict of the course's network."""
    torch.manual_seed(0)
    with zipfile.ZipFile(path, "w") as archive:
        for student in range(student_count):
            is_state_dict = student % 4 == 3
            checkpoint = read_checkpoint(PRETRAINED / ("conv.pt" if is_state_dict else "driver.pt"))
            for weight in checkpoint["driver"].values():
                weight += 1e-5 * torch.randn_like(weight)
            contents = checkpoint["driver"] if is_state_dict else checkpoint
            archive.writestr(f"student {student}/model.pt", bytes(encode_checkpoint(contents)))  # type: ignore[arg-type]


def measure_batch_jobs(context: Context) -> Iterator[CsvRow]:
    for student_count in (4, 100):
        directory = context.make_directory()
        write_class_archive(directory / "class.zip", student_count)
        flags = ["--evaluate", directory / "class.zip", "--episodes", 2, "--csv", directory / "grades.csv"]
        seconds = time_command([*TRAINER, *flags])
        yield {"job": f"grade a zip of {student_count} submissions, 2 tracks each", "seconds": round(seconds)}
    for run_count, grid in ((2, []), (24, ["--grid", "double-q=true,false", "dueling=true,false"])):
        seeds = range(run_count // 4 if grid else run_count)
        flags = ["--env-id", "CartPole-v1", "--total-steps", 10_000, "--final-episodes", 10, "--seeds", *seeds, *grid]
        seconds = time_command([*TRAINER, *flags, "--eval-freq", 10_000, "--run-dir", context.make_directory()])
        yield {"job": f"a study of {run_count} CartPole runs of 10,000 steps", "seconds": round(seconds)}
