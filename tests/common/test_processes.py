import os
import runpy
import signal
import sys

import pytest

from dueling_toolkit.common import system
from tests.helpers import PRETRAINED_POLICY, SCRIPT, start_python


def test_default_core_count_on_large_host_is_four(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert runpy.run_path(system.__file__)["DEFAULT_CORE_COUNT"] == 4


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_sigint_while_worker_imports_prints_no_traceback():
    arguments = [SCRIPT, "--evaluate", PRETRAINED_POLICY, "--workers", 1]
    with start_python(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"}, start_new_session=True) as process:
        for _ in ("the command", "its worker"):
            next(line for line in process.stderr if line.endswith(" numpy\n"))
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert "Traceback" not in process.stderr.read()
        assert process.wait() == 130


@pytest.mark.slow
def test_finished_study_prints_no_warning(tmp_path):
    flags = ["--env-id", "CartPole-v1", "--total-steps", 1280, "--final-episodes", 1, "--seeds", 0]
    with start_python(SCRIPT, *flags, "--run-dir", tmp_path) as process:
        _, stderr = process.communicate()
    assert (process.returncode, stderr) == (0, "")
