"""Run a function on each student's file, in a process of its own with a timeout.

This contains accidents, not attacks: the file runs with the user's permissions.
"""

import contextlib
import importlib
import math
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from tqdm import tqdm

from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.common.signals import block_sigint
from dueling_toolkit.common.user_code import SCRIPT_NAME

type FileFunction = Callable[[Path], Iterable[Any]]

PRELOADED_MODULES = [__name__, "torch._dynamo", "gymnasium", "cv2"]  # the first optimizer imports torch._dynamo
POLL_SECONDS = 0.2  # Ctrl-C does not interrupt a wait on Windows


class Outcome(NamedTuple):
    results: list[Any]  # what the function yielded, also before an error or the timeout
    error: str  # empty if the function finished


def format_exception(error: BaseException, directory: Path | None = None) -> str:
    """Return one line, which ends with the innermost source line under `directory`, if the traceback has one."""
    if isinstance(error, UsageError):
        return str(error)
    text = " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")[:300]
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if directory and Path(frame.filename).is_relative_to(directory) and "site-packages" not in frame.filename
    ]
    frames = [frame for frame in frames if not Path(frame.filename).is_relative_to(Path(__file__).parents[1])]
    return f"{text} ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else text


def kill_process_tree(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
    if hasattr(os, "killpg"):
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)  # also reaches the children of a process that has exited


def exit_with_children() -> None:
    """Exit without waiting for the file's threads or running its atexit handlers."""
    kill_process_tree(os.getpid())
    os._exit(0)


def exit_after_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        exit_with_children()


def prepare_process(path: Path, working_directory: Path) -> None:
    """Imitate `python path` with no terminal, no windows and one thread."""
    if hasattr(os, "setsid"):
        os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=exit_after_parent, daemon=True).start()
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    sys.stdin = open(os.devnull, encoding="utf-8")  # noqa: SIM115
    sys.stdout = sys.stderr = open(os.devnull, "w", encoding="utf-8", errors="replace")  # noqa: SIM115
    os.environ.update(MPLBACKEND="agg", SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy")
    os.chdir(working_directory)
    sys.argv, sys.dont_write_bytecode = [str(path)], True
    sys.path.insert(0, str(path.parent))
    if path.with_name(f"{SCRIPT_NAME}.py").exists():  # the chapter gives its file the name of our script
        sys.modules.pop(SCRIPT_NAME, None)
    torch.set_num_threads(1)
    tqdm.set_lock(threading.RLock())  # its default lock is a named semaphore, which a killed process would leak


def run_child(function: FileFunction, path: Path, working_directory: Path, record_path: Path) -> None:
    """Append a pickled (is_last, value) to `record_path` for each result, and then one for the error message."""
    for name in PRELOADED_MODULES:  # Windows has no forkserver, and this is not the file's time
        importlib.import_module(name)
    prepare_process(path, working_directory)
    with record_path.open("ab", buffering=0) as records:
        message = ""
        try:
            for result in function(path):
                records.write(pickle.dumps((False, result)))
        except BaseException as error:
            message = format_exception(error, path.parent)
        records.write(pickle.dumps((True, message)))
    exit_with_children()


class IsolatedProcess:
    def __init__(self, function: FileFunction, path: Path, timeout: float, use_file_directory: bool) -> None:
        self.timeout = timeout
        self.directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.record_path = Path(self.directory.name, "records")
        working_directory = path.parent if use_file_directory else Path(tempfile.mkdtemp(dir=self.directory.name))
        context: Any = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
        context.set_forkserver_preload(PRELOADED_MODULES)
        self.process = context.Process(target=run_child, args=(function, path, working_directory, self.record_path))
        with block_sigint():  # the process imports modules before prepare_process ignores SIGINT
            self.process.start()
        self.deadline = math.inf

    def is_finished(self) -> bool:
        if self.record_path.exists():  # the process has started its function
            self.deadline = min(self.deadline, time.monotonic() + self.timeout)
        return not self.process.is_alive() or time.monotonic() > self.deadline

    def collect_outcome(self) -> Outcome:
        """Kill the process and its children, and read what it recorded."""
        error = f"the process exited unexpectedly, with status {self.process.exitcode}"
        if self.process.is_alive():
            error = f"timed out after {self.timeout:g} s; look for an endless loop, or raise --timeout"
        kill_process_tree(self.process.pid)
        self.process.kill()
        self.process.join()
        self.process.close()
        self.record_path.touch()
        results = []
        with self.directory, self.record_path.open("rb") as records:
            with contextlib.suppress(EOFError, pickle.UnpicklingError):  # a killed process writes no last record
                while not (record := pickle.load(records))[0]:
                    results.append(record[1])
                error = record[1]
            return Outcome(results, error)


def run_isolated(
    function: FileFunction,
    paths: Iterable[Path],
    timeout: float,
    worker_count: int = 1,
    use_file_directory: bool = False,
) -> Generator[Outcome]:
    """Yield the outcome of `function(path)` for each path, in order. Closing the generator kills the processes.

    `function` is a module-level generator function, or a functools.partial of one, and yields picklable results.
    Each call has `timeout` seconds. It runs in an empty directory, or with `use_file_directory` in that of the file.
    """
    pending = list(enumerate(path.resolve() for path in paths))
    running: dict[int, IsolatedProcess] = {}
    outcomes: dict[int, Outcome] = {}
    try:
        for index in range(len(pending)):
            while index not in outcomes:
                while pending and len(running) < max(worker_count, 1):
                    path_index, path = pending.pop(0)
                    running[path_index] = IsolatedProcess(function, path, timeout, use_file_directory)
                multiprocessing.connection.wait([child.process.sentinel for child in running.values()], POLL_SECONDS)
                for path_index in [key for key, child in running.items() if child.is_finished()]:
                    outcomes[path_index] = running.pop(path_index).collect_outcome()
            yield outcomes.pop(index)
    finally:
        for child in running.values():
            child.collect_outcome()
