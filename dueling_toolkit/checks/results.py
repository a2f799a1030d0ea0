"""The result of a check, and how an exception in the student's code becomes one."""

import contextlib
import dataclasses
import inspect
import random
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from dueling_toolkit.common.errors import is_out_of_memory
from dueling_toolkit.common.isolation import format_exception

# A fragment of a library's error message, and its usual cause in a DQN.
ERROR_CAUSES = {
    "must match the size of tensor": "two shapes differ: look for a missing keepdim=True or a reduction on axis 0",
    "shapes cannot be multiplied": "a Linear layer's input size is wrong, or the input has no batch axis",
    "same number of dimensions": "gather needs indices of shape (B, 1)",
    "indexing tensors could not be broadcast": "argmax ran over the batch axis 0, not the action axis 1",
    "used as indices must be": "the actions are not int64",
    "Expected dtype int": "the actions are not int64",
    "with a bool tensor": "the termination flags are bool, so 1 - flags needs .float()",
    "Input type": "the states reach the network with a dtype other than float32",
    "Found dtype": "the rewards or the targets are not float32",
    "does not require grad": "Q(s, a) is detached, computed under no_grad, or read from frozen_net",
    "only for scalar outputs": "the loss is not reduced to a scalar",
    "Dimension out of range": "a tensor has lost an axis, such as the batch axis",
    "out of bounds": "an index exceeds its axis: look for a missing % capacity, or an argmax with no axis",
    "random_ expects 'from'": "get samples from an empty range, so add does not increment count, or resets it to 0",
    "high <= 0": "get samples from an empty range, so add does not increment count, or resets it to 0",
    "compute_target must return shape": "shapes (B, 1) and (B,), or an index such as [:, actions], broadcast to (B, B)",
    "can't multiply sequence": "a tuple is used as a tensor: max(1) returns (values, indices), so take .values",
    "maximum recursion depth": "a method calls itself, as with self.step in place of self.env.step",
    "'Box' object has no attribute 'n'": "gym.make needs continuous=False for discrete actions",
    "values to unpack": "Gymnasium's step returns five values and its reset two",
    "inhomogeneous": "reset returns (state, info), and the pair was used as the state",
    "NoneType": "a method returns None, so a return statement is missing",
}


class Result(NamedTuple):
    check: str  # the part, a dot and the aspect, as in "Agent.sync"
    status: Literal["passed", "failed", "untested"]
    message: str = ""


class MismatchError(Exception):
    """The code's behaviour differs from the chapter's."""

    def __init__(self, expected: object, actual: object, cause: str) -> None:
        super().__init__(f"Expected {expected}, got {actual}. Likely cause: {cause}.")


class UntestableError(Exception):
    """The check cannot decide whether the code is correct."""


@dataclasses.dataclass
class Report:
    """The results for one file or class. It is true if no check failed."""

    results: list[Result]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status == "failed"]

    @property
    def untested(self) -> list[Result]:
        return [result for result in self.results if result.status == "untested"]

    @property
    def passed(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def _ipython_display_(self) -> None:
        """Display nothing in a notebook, where `check` has already printed the report."""


def format_values(values: Any) -> str:
    return str((np.asarray(values, float).round(3) + 0.0).tolist())


def require_attributes(owner: object, *names: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise UntestableError(f"{type(owner).__name__} has no {missing[0]}")


def call_form(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call `function` as the chapter does. Another signature is untestable, not wrong."""
    try:
        inspect.signature(function).bind(*arguments, **options)
    except TypeError as error:
        raise UntestableError(f"{function.__qualname__} does not take the chapter's arguments: {error}") from None
    return function(*arguments, **options)


def is_hardware_error(error: BaseException) -> bool:
    return is_out_of_memory(error) or any(name in str(error) for name in ("CUDA", "NVIDIA", "MPS"))


def describe_error(error: BaseException) -> str:
    """Return the message for an exception, with its innermost line outside the checker and the libraries."""
    paths = (Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)[::-1])
    paths = (path for path in paths if path.is_absolute())
    libraries = (Path(__file__).parent, Path(contextlib.__file__).parent, Path(torch.__file__).parents[1])
    directory = next((path.parent for path in paths if not any(map(path.is_relative_to, libraries))), None)
    text = re.sub(r"\(\d+\.py, line", "(line", format_exception(error, directory))  # a notebook cell's file name
    if isinstance(error, NotImplementedError):
        return f"Missing: this part is not written yet. {text}."
    cause = next((cause for fragment, cause in ERROR_CAUSES.items() if fragment in str(error)), None)
    return f"Expected no exception, got {text}." + (f" Likely cause: {cause}." if cause else "")


@contextlib.contextmanager
def seed_generators() -> Iterator[None]:
    """Make a check repeatable, and then restore the caller's generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"), torch.enable_grad():
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def run_check(name: str, reference: str, function: Callable[..., None], *arguments: Any) -> Result:
    """Return the result of `function(*arguments)`. `reference` is the chapter's section or equation."""
    try:
        with seed_generators():
            function(*arguments)
    except UntestableError as error:
        return Result(name, "untested", str(error))
    except MismatchError as error:
        return Result(name, "failed", f"{error} See {reference}.")
    except (Exception, SystemExit) as error:
        if is_hardware_error(error):
            return Result(name, "untested", f"this machine cannot run it: {format_exception(error)}")
        return Result(name, "failed", f"{describe_error(error)} See {reference}.")
    return Result(name, "passed")
