"""Errors that the command line reports in one line, without a traceback."""

import contextlib
import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np


class UsageError(ValueError):
    """Invalid input. The command line exits with status 2."""


class DivergenceError(FloatingPointError):
    """Training produced NaN or infinity. The command line exits with status 1."""


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_finite(tensor: Any, tensor_name: str) -> None:
    if not tensor.isfinite().all():
        raise FloatingPointError(f"{tensor_name} contains NaN or infinity")


def check_rewards(rewards: Any) -> None:
    if not np.isfinite(rewards).all():
        raise UsageError("the environment returned a reward that is NaN or infinite; fix its reward")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation. PyTorch reports those as RuntimeError."""
    messages = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc", "Insufficient memory")
    return isinstance(error, MemoryError) or any(message in str(error) for message in messages)


@contextlib.contextmanager
def prefix_errors(path: str | Path) -> Iterator[None]:
    """Raise input errors as a UsageError that starts with `path`. Other exceptions propagate unchanged."""
    try:
        yield
    except UnicodeDecodeError:
        raise UsageError(f"{path}: the file is not UTF-8 text; save it with the UTF-8 encoding") from None
    except (UsageError, OSError, json.JSONDecodeError, csv.Error) as error:
        raise UsageError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
