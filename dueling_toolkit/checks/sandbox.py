"""Keep a checked program from overwriting its author's files. Only for a process of its own: nothing is undone."""

import contextlib
import functools
import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

MAX_COPIED_FILES, MAX_COPIED_BYTES = 200, 200_000
PATH_COUNTS = {"open": 1, "os.remove": 1, "os.rename": 2, "os.truncate": 1, "shutil.rmtree": 1}  # by audit event


def refuse_outside_writes(directory: Path, event: str, arguments: tuple[Any, ...]) -> None:
    if event not in PATH_COUNTS or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        return
    for name in arguments[: PATH_COUNTS[event]]:
        if isinstance(name, int) or name == os.devnull:
            continue
        path = Path(os.fsdecode(name)).resolve()
        is_exempt = "matplotlib" in str(path) or path.is_relative_to("/dev")  # the font cache, and shared memory
        if not path.is_relative_to(directory) and not is_exempt:
            raise PermissionError(f"a checked program may not write to {path}")


def save_through_python(save: Callable[..., None], obj: Any, f: Any, *arguments: Any, **options: Any) -> None:
    """torch.save opens a path in C++, which raises no audit event."""
    with open(f, "wb") if isinstance(f, str | os.PathLike) else contextlib.nullcontext(f) as file:
        save(obj, file, *arguments, **options)


def enter_sandbox(path: Path) -> None:
    """Copy the small files beside `path`, such as settings, to the working directory, and allow writes only there."""
    directory = Path.cwd().resolve()
    for neighbour in itertools.islice(path.parent.iterdir(), MAX_COPIED_FILES):
        with contextlib.suppress(OSError):
            if neighbour.is_file() and neighbour.stat().st_size < MAX_COPIED_BYTES:
                shutil.copyfile(neighbour, directory / neighbour.name)
    tempfile.tempdir = str(directory)
    sys.addaudithook(functools.partial(refuse_outside_writes, directory))
    replacements = [
        (torch, "save", functools.partial(save_through_python, torch.save)),
        (torch, "compile", lambda model=None, **options: (lambda function: function) if model is None else model),
        (torch.backends.mps, "is_available", lambda: False),  # Metal does not work in a forked process
        (torch.accelerator, "current_accelerator", lambda *_, **__: None),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)
