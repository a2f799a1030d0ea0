import gc
import shutil
import signal
import sys

import pytest
import torch
from hypothesis import settings

import dueling_carracing
from dueling_toolkit.tasks.racing import Racing
from dueling_toolkit.training.finishing import finish
from tests.helpers import SMOKE_TEST_OVERRIDES, train_run

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with SIGINT ignored
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def limit_torch_threads():
    torch.set_num_threads(1)


@pytest.fixture
def run_cli(monkeypatch, capsys, tmp_path):
    """Call main() in this process, from an empty directory. The call returns (exit status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gc, "freeze", lambda: None)

    def call_main(*arguments, main=dueling_carracing.main):
        monkeypatch.setattr(sys, "argv", ["dueling_carracing.py", *map(str, arguments)])
        capsys.readouterr()
        status = 0
        try:
            main()
        except SystemExit as system_exit:
            status = system_exit.code or 0
        return status, *capsys.readouterr()

    return call_main


@pytest.fixture(scope="session")
def shared_run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shared") / "run"
    finish(train_run(Racing(**SMOKE_TEST_OVERRIDES, total_steps=400), directory))
    return directory


@pytest.fixture
def finished_run_directory(shared_run_directory, tmp_path):
    """A copy of a finished 400-step CarRacing run, which the test may modify."""
    return shutil.copytree(shared_run_directory, tmp_path / "finished")
