"""Execute a set of runs on this machine's cores or on a Dask cluster, and resume it after an interruption."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import queue
import sys
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from dueling_toolkit.agents.provenance import describe_code, find_changed_sources
from dueling_toolkit.agents.replay import estimate_buffer_bytes
from dueling_toolkit.checkpoints.config import read_config
from dueling_toolkit.checkpoints.records import CodeRecord
from dueling_toolkit.common.console import print_status, print_warning
from dueling_toolkit.common.errors import UsageError, format_flag, prefix_errors
from dueling_toolkit.common.locks import lock_directory
from dueling_toolkit.common.signals import check_interrupt
from dueling_toolkit.common.system import CORE_COUNT, get_memory_limit_bytes
from dueling_toolkit.common.user_code import ScriptSource, capture_script, require_extra
from dueling_toolkit.tasks.construction import get_env_shapes
from dueling_toolkit.tasks.precedence import MACHINE_SETTINGS
from dueling_toolkit.tasks.registry import check_agent_class
from dueling_toolkit.tasks.settings import Settings
from dueling_toolkit.training.jobs import (
    LOG_NAME,
    POLL_SECONDS,
    Files,
    JobFunction,
    JobRunner,
    Variant,
    read_files,
    write_files,
)
from dueling_toolkit.training.session import check_run_length

DEFAULT_JOB_COUNT = min(CORE_COUNT, 8)  # a container can see many more cores than its quota allows
PROCESS_BYTES = 8e8  # a run's memory, apart from the replay memory
STOP_TIMEOUT_SECONDS = 60

type Submitted = tuple[dict[Any, Path], Any]  # each future's directory, and the event that stops the runs


def submit_local_jobs(
    payloads: dict[Path, bytes], script: ScriptSource, job_count: int, cleanup: contextlib.ExitStack
) -> Submitted:
    idle_runners, stop_event = queue.SimpleQueue[JobRunner](), threading.Event()
    threads = cleanup.enter_context(concurrent.futures.ThreadPoolExecutor(job_count))
    for _ in range(job_count):  # closed before `threads`, which would wait indefinitely for a run that does not stop
        idle_runners.put(cleanup.enter_context(contextlib.closing(JobRunner(script))))

    def run_local_job(directory: Path, payload: bytes) -> tuple[str, Files]:
        runner = idle_runners.get()
        try:
            return runner.run_job(directory, payload, stop_event), {}
        finally:
            idle_runners.put(runner)

    futures = {threads.submit(run_local_job, directory, payload): directory for directory, payload in payloads.items()}
    return futures, stop_event


def submit_remote_jobs(
    payloads: dict[Path, bytes], script: ScriptSource, address: str, cleanup: contextlib.ExitStack
) -> Submitted:
    require_extra("distributed", "cluster", "--scheduler")
    from distributed import Client, Event

    try:
        client = cleanup.enter_context(Client(address, timeout=10))
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot connect to the Dask scheduler at {address}: {error}") from None

    def run_job(*arguments: Any) -> Any:  # a nested function pickles by value, so the scheduler needs only Dask
        from dueling_toolkit.training.jobs import run_remote_job

        return run_remote_job(*arguments)

    executor, stop_name = client.get_executor(pure=False), uuid.uuid4().hex
    futures = {
        executor.submit(run_job, read_files(directory), tuple(script), payload, stop_name): directory
        for directory, payload in payloads.items()
    }
    return futures, Event(stop_name, client)


def limit_jobs_by_memory(job_count: int, settings: Settings) -> int:
    run_bytes = estimate_buffer_bytes(settings.buffer_size, get_env_shapes(settings).input_shape) + PROCESS_BYTES
    return max(int(min(job_count, get_memory_limit_bytes() / run_bytes)), 1)


def check_same_variant(directory: Path, variant: Variant, code: CodeRecord) -> list[str]:
    """Raise UsageError if `directory` has a run of another variant. Return the sources that have changed since."""
    if not (directory / "config.json").exists():
        return []
    config, settings = read_config(directory), variant.settings
    with prefix_errors(directory):
        settings.check_task(config["task"])
        check_agent_class(config, variant.agent_class)
        if (name := config.get("settings_class", type(settings).__name__)) != type(settings).__name__:
            raise UsageError(f"it was run with the settings class {name}; choose another output directory")
        saved_values = settings.from_dict(config["settings"]).to_dict()
        excluded_names = (*MACHINE_SETTINGS, *settings.find_inactive_settings())
        for name, value in settings.to_dict().items():
            if name not in excluded_names and saved_values[name] != value:
                difference = f"{format_flag(name)} {saved_values[name]}, not {value}"
                raise UsageError(f"it was run with {difference}; choose another output directory")
    return find_changed_sources(config, code)


def collect_job_result(future: Any, partial_directory: Path) -> str:
    """Store a run's files, give a finished run its final name, and return the error, or "" on success."""
    try:
        error, files = future.result()
        write_files(partial_directory, files)
        if not error:
            (partial_directory / LOG_NAME).replace(partial_directory / "log.txt")
            partial_directory.rename(partial_directory.with_suffix(""))
        return error
    except Exception as error:  # a cluster has many failure modes, and the other runs should continue
        return str(error) or repr(error)


def poll_completed(futures: Iterable[Any]) -> Iterator[Any]:
    """Like as_completed, whose wait Ctrl-C cannot interrupt on Windows."""
    pending = set(futures)
    while pending:
        done, pending = concurrent.futures.wait(pending, POLL_SECONDS, concurrent.futures.FIRST_COMPLETED)
        yield from done
        check_interrupt()


def run_sweep(
    job_function: JobFunction,
    runs: Mapping[str, Settings | Variant],
    output_directory: Path,
    job_count: int = DEFAULT_JOB_COUNT,
    scheduler: str | None = None,
) -> list[str]:
    """Execute each run into `output_directory`/NAME, and return the names of those that failed.

    An unfinished run is in NAME.partial, from which a later sweep resumes it. A finished run is never repeated.
    """
    script, payloads, failed_names = capture_script(), {}, []
    variants = {name: run if isinstance(run, Variant) else Variant(run) for name, run in runs.items()}
    if (output_directory / "last.pt").exists():
        raise UsageError(f"{output_directory} holds a single run; choose another output directory")
    get_code: Any = functools.cache(describe_code)
    changed_names = set()
    for name, variant in variants.items():
        check_run_length(variant.settings)
        code = get_code(type(variant.settings), variant.agent_class)
        partial_directory = output_directory / f"{name}.partial"
        for directory in (output_directory / name, partial_directory):
            changed_names.update(check_same_variant(directory, variant, code))
        if not (output_directory / name).exists():
            payloads[partial_directory] = cloudpickle.dumps((job_function, variant, code))
    if changed_names:
        change = f"{', '.join(sorted(changed_names))} changed after the runs in {output_directory} were made"
        if payloads:
            raise UsageError(f"{change}, and a study must not mix versions; undo that, or choose another directory")
        print_warning(f"{change}; these results are those of the earlier code")
    if not scheduler:  # this also builds each variant's environment, so an invalid one is rejected before any run
        distinct_settings = {repr(dataclasses.replace(settings, seed=0)): settings for settings, _ in variants.values()}
        for settings in distinct_settings.values():
            settings.check_environment()
            job_count = limit_jobs_by_memory(job_count, settings)
    print(f"{len(runs) - len(payloads)} of {len(runs)} runs are already in {output_directory}", flush=True)
    with lock_directory(output_directory), contextlib.ExitStack() as cleanup:
        if scheduler:
            futures, stop_event = submit_remote_jobs(payloads, script, scheduler, cleanup)
        else:
            futures, stop_event = submit_local_jobs(payloads, script, job_count, cleanup)
        try:
            for future in poll_completed(futures):
                partial_directory = futures.pop(future)
                if error := collect_job_result(future, partial_directory):
                    failed_names.append(partial_directory.stem)
                    print_status(f"FAILED {partial_directory.stem}: {error}", sys.stderr)
                else:
                    print_status(f"finished {partial_directory.stem}; {len(futures)} remaining")
        finally:
            stop_event.set()
            if futures:
                print_status(f"stopping; waiting up to {STOP_TIMEOUT_SECONDS} seconds for the runs to save", sys.stderr)
            for future in concurrent.futures.wait(futures, timeout=STOP_TIMEOUT_SECONDS).done:
                collect_job_result(future, futures[future])
    return failed_names


def raise_on_failures(failed_names: list[str]) -> None:
    if failed_names:
        raise UsageError(
            f"{len(failed_names)} run(s) failed: {', '.join(failed_names)}. The same command retries only those"
        )
