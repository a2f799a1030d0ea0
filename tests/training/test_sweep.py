import concurrent.futures
import contextlib
import dataclasses
import json
import math
import os
import socket
import subprocess
import sys
import time

import pytest

from dueling_carracing import Agent, train
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.common.locks import lock_directory
from dueling_toolkit.tasks.racing import Racing
from dueling_toolkit.training import jobs, sweep
from dueling_toolkit.training.sweep import limit_jobs_by_memory, run_sweep
from tests.cli.class_flags import CLASS_FLAGS
from tests.helpers import ROOT, TwoStepSettings, load_checkpoint, start_python, train_run, wait_until

SHORT_SETTINGS = TwoStepSettings(total_steps=80)


def run_jobs_in_process(monkeypatch):
    """Replace each worker process with a thread. Use one job at a time, since a job redirects sys.stdout."""
    monkeypatch.setattr(jobs, "create_process_pool", lambda *_: concurrent.futures.ThreadPoolExecutor(1))
    monkeypatch.setattr(jobs.gc, "collect", lambda: None)


def write_seed(run):
    if run.settings.seed == 13:
        os._exit(1)
    (run.directory.path / "seed.txt").write_text(str(run.settings.seed))


def write_resumed_state(run):
    (run.directory.path / "state.json").write_text(json.dumps([run.step, run.settings.device]))


@pytest.mark.slow
def test_sweep_crashed_process_fails_only_its_run(tmp_path, capsys):
    runs = {"bad": TwoStepSettings(seed=13), "good 0.5": TwoStepSettings(seed=1)}
    assert run_sweep(write_seed, runs, tmp_path, 1) == ["bad"]
    assert "FAILED bad: its worker exited" in capsys.readouterr().err
    assert not (tmp_path / "bad").exists()
    assert (tmp_path / "good 0.5" / "seed.txt").read_text() == "1"


def test_sweep_finished_run_is_not_repeated(tmp_path, monkeypatch):
    run_jobs_in_process(monkeypatch)
    train_run(SHORT_SETTINGS, tmp_path / "a")
    assert run_sweep(write_seed, {"a": SHORT_SETTINGS, "b": SHORT_SETTINGS}, tmp_path, 1) == []
    assert [path.parent.name for path in tmp_path.rglob("seed.txt")] == ["b"]


def test_sweep_partial_run_resumes_on_new_device(tmp_path, monkeypatch):
    run_jobs_in_process(monkeypatch)
    train_run(SHORT_SETTINGS, tmp_path / "a.partial")
    run_sweep(write_resumed_state, {"a": dataclasses.replace(SHORT_SETTINGS, device="auto")}, tmp_path, 1)
    assert json.loads((tmp_path / "a" / "state.json").read_text()) == [80, "auto"]


@pytest.mark.parametrize("name", ["a", "a.partial"])
@pytest.mark.parametrize(
    ("variant", "expected_message"),
    [
        (dataclasses.replace(SHORT_SETTINGS, gamma=0.25), "--gamma 0.5, not 0.25"),
        (jobs.Variant(SHORT_SETTINGS, type("Soft", (Agent,), {})), "Agent, not Soft"),
    ],
)
def test_sweep_existing_run_of_other_variant_is_rejected(tmp_path, name, variant, expected_message):
    train_run(SHORT_SETTINGS, tmp_path / name)
    with pytest.raises(UsageError, match=expected_message):
        run_sweep(write_seed, {"a": variant}, tmp_path)


def test_sweep_locked_directory_is_rejected(tmp_path):
    with lock_directory(tmp_path), pytest.raises(UsageError, match="in use"):
        run_sweep(write_seed, {"a": SHORT_SETTINGS}, tmp_path)


@pytest.mark.parametrize(("limit_bytes", "expected"), [(8e9, 1), (30e9, 3), (math.inf, 8)])
def test_limit_jobs_by_memory_fits_replay_memories(monkeypatch, limit_bytes, expected):
    monkeypatch.setattr(sweep, "get_memory_limit_bytes", lambda: limit_bytes)
    assert limit_jobs_by_memory(8, Racing(glance=False, buffer_size=10**6)) == expected


def train_until_released(run):
    """Send the parent's pid and the first step to the test, whose port is the seed, and train until it replies."""

    def poll_connection(run):
        if run.updates == run.first_update:
            connection.sendall(f"{os.getppid()} {first_step}\n".encode())
        try:
            if connection.recv(2) == b"go":
                run.step = run.settings.total_steps
        except BlockingIOError:
            time.sleep(0.01)

    first_step, run.on_step = run.step, poll_connection
    with socket.create_connection(("127.0.0.1", run.settings.seed)) as connection:
        connection.setblocking(False)
        train(run)


@contextlib.contextmanager
def start_cluster(directory, worker_count):
    """Yield the scheduler's address and the workers. The scheduler starts outside the clone."""
    pytest.importorskip("distributed")
    scheduler_file, processes = directory / "scheduler.json", []

    def start_dask(*arguments, **options):
        local_flags = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        options |= {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        processes.append(start_python("-m", "dask", *arguments, *local_flags, **options))

    try:
        start_dask("scheduler", "--port", 0, "--scheduler-file", scheduler_file, cwd=directory)
        address = json.loads(wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text()))["address"]
        for _ in range(worker_count):
            start_dask("worker", address, "--nthreads", 1, "--no-nanny")
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.slow
def test_cluster_study_uses_user_classes(run_cli, tmp_path):
    with start_cluster(tmp_path, 1) as (address, _):
        status, _, stderr = run_cli(*CLASS_FLAGS, "--grid", "bonus=0.5", "--scheduler", address, "--run-dir", "study")
    assert status == 0, stderr
    assert (tmp_path / "study" / "bonus=0.5-seed0" / "metrics.csv").read_text().endswith(",0.5\n")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="a worker's parent is a launcher on Windows")
@pytest.mark.parametrize("worker_count", [0, 2])
def test_sweep_after_interrupt_resumes_and_survives_killed_dask_worker(tmp_path, monkeypatch, worker_count):
    output_directory, connections = tmp_path / "output", []

    def accept_worker():
        connections.append(cleanup.enter_context(server_socket.accept()[0]))
        connections[-1].settimeout(120)
        with connections[-1].makefile() as file:
            return [int(field) for field in file.readline().split()]

    def interrupt_after_first_update(futures):
        accept_worker()
        raise KeyboardInterrupt

    with concurrent.futures.ThreadPoolExecutor(1) as executor, contextlib.ExitStack() as cleanup:
        server_socket = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        server_socket.settimeout(120)
        address, workers = cleanup.enter_context(start_cluster(tmp_path, worker_count)) if worker_count else (None, [])
        runs = {"a": TwoStepSettings(seed=server_socket.getsockname()[1], total_steps=10**6, eval_freq=10**7)}
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(concurrent.futures, "as_completed", interrupt_after_first_update)
            run_sweep(train_until_released, runs, output_directory, scheduler=address)
        assert connections[0].recv(1) == b""
        failed_names = executor.submit(run_sweep, train_until_released, runs, output_directory, scheduler=address)
        parent_pid, first_step = accept_worker()
        assert first_step > 0
        if workers:
            {worker.pid: worker for worker in workers}[parent_pid].kill()
            assert accept_worker()[0] != parent_pid
            assert connections[1].recv(1) == b""  # the run stopped with its worker
        connections[-1].sendall(b"go")
        assert failed_names.result(120) == []
        assert (output_directory / "a" / "best.pt").exists()


INTERRUPTING_LAUNCHER = """
import pathlib, signal, threading, time, dueling_carracing

def interrupt_after_first_update():
    while not any(len(path.read_text().splitlines()) > 1 for path in pathlib.Path("study").glob("*/metrics.csv")):
        time.sleep(0.2)
    signal.raise_signal(signal.SIGINT)  # from another thread, as Windows delivers Ctrl-C

threading.Thread(target=interrupt_after_first_update, daemon=True).start()
dueling_carracing.main()
"""


@pytest.mark.slow
def test_ctrl_c_in_study_saves_and_stops(tmp_path):
    flags = ["--env-id", "CartPole-v1", "--total-steps", 10**9, "--seeds", 0, "--run-dir", "study"]
    with start_python("-c", INTERRUPTING_LAUNCHER, *flags, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}) as process:
        try:
            _, stderr = process.communicate(timeout=120)
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in stderr) == (130, False)
    assert load_checkpoint(tmp_path / "study" / "seed0.partial" / "last.pt")["step"] >= 10_000
