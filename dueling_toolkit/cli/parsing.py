"""Argument types and error handling that all of the project's commands share."""

import argparse
import contextlib
import errno
import glob
import io
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from dueling_toolkit.common.errors import UsageError, is_out_of_memory
from dueling_toolkit.common.signals import interrupt_on_signals
from dueling_toolkit.training.sweep import DEFAULT_JOB_COUNT


def parse_integer(text: str) -> int:
    """Also accept 1e5 and 100_000."""
    with contextlib.suppress(ValueError):
        if float(text).is_integer():
            return int(float(text))
    raise argparse.ArgumentTypeError(f"{text!r} is not an integer, such as 100000, 100_000 or 1e5")


def make_integer_parser(maximum: int, minimum: int = 1) -> Callable[[str], int]:
    def parse_bounded_integer(text: str) -> int:
        if not minimum <= (value := parse_integer(text)) <= maximum:
            raise argparse.ArgumentTypeError(f"must be from {minimum} to {maximum}, not {text}")
        return value

    return parse_bounded_integer


class CommaList(argparse.Action):
    """Collect values from "1 2 3", "1,2,3" or a repeated flag. `const` converts each value."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option: str | None = None) -> None:
        texts = [text.strip() for value in values for text in value.split(",") if text.strip()]
        if values and not texts:
            parser.error(f"argument {option}: expected at least one value")
        try:
            items = list(map(self.const or str, texts))
        except (ValueError, argparse.ArgumentTypeError) as error:
            parser.error(f"argument {option}: {error}")
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest, None) or []), *items])


def expand_paths(patterns: Sequence[str]) -> list[Path]:
    """Split at commas and expand wildcards, which the Windows shell does not. An existing path is taken literally."""
    paths: list[Path] = []
    for pattern in patterns:
        for part in [pattern] if os.path.exists(pattern) else map(os.path.expanduser, filter(None, pattern.split(","))):
            matches = [] if os.path.exists(part) else sorted(glob.glob(part))
            paths += map(Path, matches or [part])
    return paths or [Path(patterns[0])]


def format_command(*arguments: object) -> str:
    """Return this program's command line with other arguments, quoted for the shell."""
    program = sys.argv[:1]
    if sys.argv[0].endswith(".py"):
        program = ["python", *sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]]
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([*program, *map(str, arguments)])


@contextlib.contextmanager
def exit_on_errors() -> Iterator[None]:
    """Exit with one line and status 2 for invalid input, 1 for divergence, 130 for Ctrl-C and 141 for a closed pipe."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with interrupt_on_signals():
            yield
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        is_invalid_handle = isinstance(error, OSError) and error.errno == errno.EINVAL and not error.filename
        if isinstance(error, BrokenPipeError) or (os.name == "nt" and is_invalid_handle):  # a closed pipe
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(141)
        is_expected = isinstance(error, UsageError | OSError | FloatingPointError)
        if not (is_expected or is_out_of_memory(error)):
            raise
        message = error if is_expected else "out of memory; when training, lower --buffer-size or --batch-size"
        print(f"error: {message}", file=sys.stderr)
        sys.exit(1 if isinstance(error, FloatingPointError) else 2)


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(description=description, formatter_class=formatter, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")

    def add_sweep_arguments(self, add: Callable[..., Any]) -> None:
        jobs_help = f"in a study, the most concurrent runs on this machine (default: {DEFAULT_JOB_COUNT})"
        default = self.argument_default or DEFAULT_JOB_COUNT
        add("--jobs", type=make_integer_parser(1024), default=default, help=jobs_help)
        add("--scheduler", metavar="ADDRESS", help="run a study on a Dask cluster, as tcp://HOST:PORT")

    def run(self, program: Callable[[argparse.Namespace], Any]) -> None:
        with exit_on_errors():
            program(self.parse_args())
