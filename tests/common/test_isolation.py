import contextlib
import runpy

import psutil
import pytest

from dueling_toolkit.common.isolation import run_isolated

START_CHILD = """
import pathlib, subprocess, sys
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
pathlib.Path(__file__).with_suffix(".pid").write_text(str(child.pid))
"""


def run_file(path):
    yield "started"
    yield runpy.run_path(str(path)).get("result")


def write_files(directory, *sources):
    paths = [directory / f"student{index}.py" for index in range(len(sources))]
    for path, source in zip(paths, sources, strict=True):
        path.write_text(source, encoding="utf-8")
    return paths


def wait_until_dead(pid_path):
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(int(pid_path.read_text()))
        psutil.wait_procs([process], timeout=0.5)
        assert process.status() == psutil.STATUS_ZOMBIE


def test_a_faulty_file_affects_only_its_own_outcome(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "neighbour.py").write_text("value = 7")
    expected_errors = {
        "import os; print('шум'); os.write(1, b'noise'); open('litter', 'w').close()": "",
        "\ninput()": "EOFError: EOF when reading a line (student1.py, line 2)",
        "import sys; sys.exit(3)": "SystemExit: 3 (student2.py, line 1)",
        "import os; os._exit(4)": "the process exited unexpectedly, with status 4",
        "import threading; threading.Thread(target=threading.Event().wait).start()": "",
        "from neighbour import value as result": "",
    }
    outcomes = list(run_isolated(run_file, write_files(tmp_path, *expected_errors), 120, worker_count=2))
    assert [outcome.error for outcome in outcomes] == list(expected_errors.values())
    assert outcomes[3].results == ["started"]
    assert outcomes[-1].results == ["started", 7]
    assert {path.suffix for path in tmp_path.iterdir()} == {".py"}
    assert capfd.readouterr() == ("", "")


def test_the_working_directory_can_be_that_of_the_file(tmp_path):
    (tmp_path / "weights.txt").write_text("0.5")
    paths = write_files(tmp_path, "import pathlib; result = pathlib.Path('weights.txt').read_text()")
    assert list(run_isolated(run_file, paths, 120, use_file_directory=True)) == [(["started", "0.5"], "")]


@pytest.mark.slow
def test_a_timeout_keeps_earlier_results_and_kills_child_processes(tmp_path):
    [outcome] = run_isolated(run_file, write_files(tmp_path, START_CHILD + "while True: pass"), 20)
    assert outcome.results == ["started"]
    assert outcome.error.startswith("timed out after 20 s")
    wait_until_dead(tmp_path / "student0.pid")


def test_closing_the_generator_kills_running_processes(tmp_path):
    wait_for_pid = "import pathlib, time\nwhile not list(pathlib.Path(__file__).parent.glob('*.pid')): time.sleep(0.05)"
    paths = write_files(tmp_path, wait_for_pid + "\ntime.sleep(0.1)", START_CHILD + "import time; time.sleep(600)")
    with contextlib.closing(run_isolated(run_file, paths, 120, worker_count=2)) as outcomes:
        assert next(outcomes).error == ""
    wait_until_dead(tmp_path / "student1.pid")
