"""Execute one run of a sweep in a worker process, on this machine or on a Dask worker."""

import _thread
import concurrent.futures
import contextlib
import gc
import multiprocessing
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from dueling_carracing import Agent
from dueling_toolkit.checkpoints.records import CodeRecord
from dueling_toolkit.common.files import write_atomically
from dueling_toolkit.common.processes import create_process_pool
from dueling_toolkit.common.signals import interrupt_on_signals
from dueling_toolkit.common.user_code import ScriptSource
from dueling_toolkit.tasks.precedence import MACHINE_SETTINGS
from dueling_toolkit.tasks.settings import Settings
from dueling_toolkit.training.run import Run

LOG_NAME = ".log.txt"  # hidden, since a new run needs an empty directory
STOP_NAME = ".stop"  # its presence asks the run to save and stop
POLL_SECONDS = 0.2

type JobFunction = Callable[[Run], Any]  # trains the run, and writes its results into the run's directory
type Files = dict[str, bytes]


class Variant(NamedTuple):
    settings: Settings
    agent_class: type[Agent] = Agent


def interrupt_on_stop_file(directory: Path, is_done: threading.Event) -> None:
    while not is_done.wait(POLL_SECONDS):
        if (directory / STOP_NAME).exists():
            _thread.interrupt_main(signal.SIGTERM)


def run_job_function(directory: Path, job_function: JobFunction, variant: Variant, code: CodeRecord) -> None:
    settings, agent_class = variant
    if (directory / "last.pt").exists():
        machine_values = {name: getattr(settings, name) for name in MACHINE_SETTINGS}
        run = Run.resume(directory, type(settings), agent_class, **machine_values)
    else:
        run = Run(settings, directory, agent_class)
    run.writer.header["code"] = code  # this process has copies of the classes, and not their files
    job_function(run)


def execute_job(directory: Path, payload: bytes) -> str:
    """In the worker: execute a job that run_sweep pickled. Return the error, or "" on success."""
    is_done = threading.Event()
    with (
        (directory / LOG_NAME).open("a", buffering=1, encoding="utf-8", errors="backslashreplace") as log,
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(log),
    ):
        try:
            with interrupt_on_signals():
                threading.Thread(target=interrupt_on_stop_file, args=[directory, is_done], daemon=True).start()
                run_job_function(directory, *cloudpickle.loads(payload))
        except BaseException as error:
            traceback.print_exc()
            return f"{type(error).__name__}: {error}"
        finally:
            is_done.set()
            gc.collect()  # frees the replay memory before the next job
    return ""


class JobRunner:
    """A worker process that executes jobs in turn, so that PyTorch is imported once. A crash fails only one job."""

    def __init__(self, script: ScriptSource) -> None:
        self.script, self.cleanup = script, contextlib.ExitStack()
        self.pool: Any = None

    def close(self) -> None:
        self.cleanup.close()
        self.pool = None

    def run_job(self, directory: Path, payload: bytes, stop_event: Any) -> str:
        """Return the error, or "" on success. When `stop_event` is set, the run saves and stops."""
        if stop_event.is_set():
            return "stopped"
        directory.mkdir(parents=True, exist_ok=True)
        (directory / STOP_NAME).unlink(missing_ok=True)
        self.pool = self.pool or self.cleanup.enter_context(create_process_pool(1, self.script))
        try:
            future = self.pool.submit(execute_job, directory.resolve(), payload)
            while concurrent.futures.wait([future], POLL_SECONDS).not_done:
                if stop_event.is_set():
                    (directory / STOP_NAME).touch()
            return future.result()
        except concurrent.futures.BrokenExecutor:
            self.close()
            return "its worker exited unexpectedly, from a crash or a lack of memory"
        finally:
            (directory / STOP_NAME).unlink(missing_ok=True)


def read_files(directory: Path) -> Files:
    return {path.name: path.read_bytes() for path in directory.glob("*") if path.is_file() and path.name != ".lock"}


def write_files(directory: Path, files: Files) -> None:
    for name, data in files.items():
        write_atomically(directory / Path(name).name, data)


def run_remote_job(files: Files, script: tuple[str, bytes], payload: bytes, stop_name: str) -> tuple[str, Files]:
    """Execute a job on a Dask worker, which shares no disk with the client: the run's files are copied both ways."""
    from distributed import Event

    multiprocessing.current_process().daemon = False  # Dask's workers are daemons, which may not start processes
    with tempfile.TemporaryDirectory() as name, contextlib.closing(JobRunner(ScriptSource(*script))) as runner:
        write_files(Path(name), files)
        error = runner.run_job(Path(name), payload, Event(stop_name))
        return error, read_files(Path(name))
