"""Run directories: one writer, nothing overwritten, and every stop saved."""

import errno
import json
import os
import signal
import sys

import pytest
from gymnasium.envs.box2d.car_racing import FrictionDetector

from dueling_carracing import train
from dueling_toolkit.common import signals
from dueling_toolkit.common.csv_files import read_csv
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.common.locks import lock_directory
from dueling_toolkit.common.signals import interrupt_on_signals
from dueling_toolkit.envs.single import make_env
from dueling_toolkit.training.finishing import finish
from dueling_toolkit.training.run import Run
from tests.helpers import (
    SCRIPT,
    SMOKE_TEST_OVERRIDES,
    TwoStepSettings,
    format_flags,
    load_checkpoint,
    read_directory,
    start_python,
    wait_until,
)
from tests.training.support import call_at_step, fail_rename, train_briefly, train_until_interrupted

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and renames of open directories")


@pytest.fixture
def disable_flock(monkeypatch):
    def raise_enolck(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", raise_enolck)


def test_stale_run_objects_do_not_overwrite_directory(tmp_path):
    settings = TwoStepSettings(total_steps=160)
    unstarted = Run(settings, tmp_path)
    train_until_interrupted(80, settings, tmp_path)
    stale = Run.resume(tmp_path, TwoStepSettings)
    train(Run.resume(tmp_path, TwoStepSettings))
    files = read_directory(tmp_path)
    for attempt in (lambda: Run(settings, tmp_path), lambda: train(unstarted), lambda: train(stale)):
        with pytest.raises(UsageError, match="not empty|changed after it was loaded"):
            attempt()
    assert read_directory(tmp_path) == files


def test_live_run_rejects_second_writer(tmp_path):
    with pytest.raises(UsageError, match="in use"):
        train_briefly(tmp_path, on_step=call_at_step(80, lambda _: train(Run.resume(tmp_path, TwoStepSettings))))


@posix_only
def test_renamed_run_does_not_write_to_new_run_under_old_name(tmp_path):
    directory, files = tmp_path / "run", {}

    def replace_directory(_):
        directory.rename(tmp_path / "renamed")
        train_briefly(directory, seed=1)
        files.update(read_directory(directory))

    with pytest.raises(UsageError, match="renamed"):
        train_briefly(directory, on_step=call_at_step(80, replace_directory))
    assert read_directory(directory) == files


@posix_only
@pytest.mark.parametrize("tensorboard", [False, True])
def test_renamed_run_stops_and_saves_under_new_name(tmp_path, tensorboard):
    if tensorboard:
        pytest.importorskip("tensorboard")
    rename_directory = call_at_step(88, lambda run: run.directory.path.rename(tmp_path / "renamed"))
    with pytest.raises(UsageError, match="renamed.*--resume"):
        train_briefly(tmp_path / "run", on_step=rename_directory, log_every=40, tensorboard=tensorboard)
    assert os.listdir(tmp_path) == ["renamed"]
    assert Run.resume(tmp_path / "renamed", TwoStepSettings).step == 120


def test_one_permission_error_on_rename_does_not_end_training(tmp_path, monkeypatch):
    failures = fail_rename(monkeypatch, "last.pt", PermissionError(errno.EACCES, "in use"), lambda: not failures)
    train_briefly(tmp_path)
    assert (len(failures), load_checkpoint(tmp_path / "last.pt")["step"]) == (1, 160)


def test_unwritable_log_only_warns_during_training(tmp_path, monkeypatch, capsys):
    fail_rename(monkeypatch, "metrics.csv", PermissionError(errno.EACCES, "open in Excel"))
    assert train_briefly(tmp_path).step == 160
    assert "metrics.csv: open in Excel" in capsys.readouterr().err


def test_unwritable_log_raises_after_score_is_saved(tmp_path, monkeypatch):
    run = train_briefly(tmp_path, final_episodes=2)
    fail_rename(monkeypatch, "metrics.csv", OSError(errno.EIO, "I/O error"))
    with pytest.raises(OSError, match="metrics.csv"):
        finish(run)
    assert json.loads((tmp_path / "score.json").read_text())["episodes"] == 2


@pytest.mark.parametrize("name", ["last.pt", "config.json"])
def test_full_disk_at_start_leaves_directory_usable(tmp_path, monkeypatch, name):
    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"{name}: No space"):
        fail_rename(patch, name, OSError(errno.ENOSPC, "No space"))
        train_briefly(tmp_path)
    assert train_briefly(tmp_path).step == 160


@pytest.mark.parametrize("arguments", ["--resume .", "--watch . --video lap.gif", "--watch . --video lap.mp4"])
def test_full_disk_keeps_existing_files(finished_run_directory, run_cli, monkeypatch, arguments):
    resource = pytest.importorskip("resource")
    monkeypatch.chdir(finished_run_directory)
    (finished_run_directory / "lap.mp4").write_text("original")
    files, limits = read_directory(finished_run_directory), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        status, _, stderr = run_cli(*arguments.split())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2
    assert "cannot write" in stderr
    assert read_directory(finished_run_directory) == files


def test_run_without_flock_trains_under_soft_lock(tmp_path, disable_flock):
    is_locked = []
    train_briefly(tmp_path, on_step=lambda _: is_locked.append((tmp_path / ".lock.soft").exists()))
    assert is_locked == [True] * 20
    assert not (tmp_path / ".lock.soft").exists()


def test_stale_soft_lock_is_named_in_error(tmp_path, disable_flock):
    (tmp_path / ".lock.soft").write_text("123\nanother-host\n")
    with pytest.raises(UsageError, match=r"delete .*\.lock\.soft"), lock_directory(tmp_path):
        pass


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_signal_saves_checkpoint(tmp_path, name):
    number = getattr(signal, name)
    previous_handler = signal.signal(number, lambda *_: None)  # under nohup, SIGHUP would be ignored
    try:
        with pytest.raises(KeyboardInterrupt):
            train_briefly(tmp_path, on_step=call_at_step(80, lambda _: signal.raise_signal(number)))
    finally:
        signal.signal(number, previous_handler)
    assert load_checkpoint(tmp_path / "last.pt")["step"] == 80


def test_repeated_sigint_is_ignored_during_save():
    interrupt_count = 0
    with interrupt_on_signals():
        for _ in range(3):
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                interrupt_count += 1
    assert interrupt_count == 1


@pytest.mark.parametrize("module_name", ["__main__", "box2d_homework", "Box2D_homework"])
def test_sigint_in_script_named_like_box2d_interrupts(module_name):
    code = compile("signal.raise_signal(signal.SIGINT)", "box2d_homework.py", "exec")
    with pytest.raises(KeyboardInterrupt), interrupt_on_signals():
        exec(code, {"__name__": module_name, "signal": signal})


def test_sigint_inside_optimizer_step_completes_the_update(tmp_path):
    run = Run(TwoStepSettings(), tmp_path)
    run.agent.optimizer.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(run)
    state = load_checkpoint(tmp_path / "last.pt")["training"]
    assert state["updates"] == 1 == state["agent"]["optimizer"]["state"][0]["step"]


def test_later_sigint_interrupts_code_that_never_polls(monkeypatch):
    monkeypatch.setattr(signals, "SAVE_TIMEOUT_SECONDS", -1)
    sent_count = 0
    with pytest.raises(KeyboardInterrupt), interrupt_on_signals(), signals.defer_interrupts():
        while sent_count < 5:
            sent_count += 1
            signal.raise_signal(signal.SIGINT)
    assert sent_count == 2


def test_sigint_inside_box2d_callback_leaves_world_usable(monkeypatch):
    def begin_contact(detector, contact, original=FrictionDetector.BeginContact):
        signal.raise_signal(signal.SIGINT)
        original(detector, contact)

    monkeypatch.setattr(FrictionDetector, "BeginContact", begin_contact)
    with make_env("stock") as env:
        with pytest.raises(KeyboardInterrupt), interrupt_on_signals():
            env.reset(seed=0)
        assert not env.unwrapped.world.locked


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_signalled_process_leaves_resumable_run(tmp_path, run_cli, name):
    directory, log_path = tmp_path / "run", tmp_path / "run" / "metrics.csv"
    flags = [*format_flags(SMOKE_TEST_OVERRIDES), "--total-steps", 10**6, "--run-dir", directory]
    with start_python(SCRIPT, *flags) as process:
        try:
            wait_until(lambda: log_path.exists() and read_csv(log_path))
            assert "in use" in run_cli("--resume", directory)[2]
        finally:
            for _ in range(3):
                process.send_signal(getattr(signal, name))
        _, stderr = process.communicate(timeout=60)
    assert "Traceback" not in stderr
    assert (f"--resume {directory}" in stderr) == (name == "SIGINT")
    total_steps = load_checkpoint(directory / "last.pt")["step"] // 100 * 100 + 200
    train(Run.resume(directory, total_steps=total_steps))
    assert [row["step"] for row in read_csv(log_path)] == list(range(100, total_steps + 1, 100))
