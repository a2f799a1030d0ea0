"""The checker, on one file and on a class."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

import dueling_carracing
from dueling_toolkit.common.csv_files import CsvRow
from experiments.benchmarks.harness import TRAINER, Context, time_command

STUDENT_COUNT = 100


def measure_checker(context: Context) -> Iterator[CsvRow]:
    """Each student hands in a copy of the script, which has the course's network and its 5,000 steps per sync."""
    script, directory = Path(dueling_carracing.__file__), context.make_directory()
    with zipfile.ZipFile(directory / "class.zip", "w") as archive:
        for student in range(STUDENT_COUNT):
            archive.write(script, f"student {student}/homework.py")
    class_flags: list[object] = [directory / "class.zip", "--entry", "homework.py", "--csv", directory / "checks.csv"]
    jobs: dict[str, list[object]] = {"check one file": [script], f"check a zip of {STUDENT_COUNT} files": class_flags}
    for job, flags in jobs.items():
        yield {"job": job, "seconds": round(time_command([*TRAINER, "--check", *flags]), 1)}
