import json
import zipfile
from pathlib import Path

import pytest

import dueling_carracing
from dueling_toolkit.common.csv_files import read_csv
from tests.checks.variants import GUARD, PRINT, SOURCE, edit_source


def test_a_class_gets_one_row_per_student(run_cli):
    files = {
        "anna/dqn.py": SOURCE,
        "boris/dqn.py": edit_source("following, terminated)", "following, done)"),
        "chen/dqn.py": "def broken(:",
        "dana/notes.txt": "late",
        "emil/dqn.py": "import os; os._exit(3)",
    }
    with zipfile.ZipFile("class.zip", "w") as archive:
        for name, source in files.items():
            archive.writestr(name, source)
    status, output, _ = run_cli("--check", "class.zip", "--entry", "dqn.py", "--json", "--csv", "checks.csv")
    rows = [json.loads(line) for line in output.splitlines()]
    assert status == 1
    failed_names = [[failure["check"] for failure in row["failures"]] for row in rows]
    assert failed_names == [[], ["loop.termination"], ["file"], ["file"], ["file"]]
    assert "SyntaxError" in rows[2]["failures"][0]["message"]
    table = read_csv(Path("checks.csv"), text_columns=["file", "passed"])
    assert [(row["file"], row["passed"]) for row in table] == [(row["file"], str(row["passed"])) for row in rows]


def test_a_checked_program_reads_its_settings_and_cannot_overwrite_its_weights(run_cli, tmp_path):
    weights = tmp_path / "trained.pt"
    weights.write_bytes(b"hours of training")
    Path("settings.txt").write_text("32")
    saves = f"torch.save(0, __file__.replace('dqn.py', 'trained.pt')); torch.save(0, {str(weights)!r})"
    Path("dqn.py").write_text(edit_source(GUARD, f"open('settings.txt').close()\n{GUARD}", PRINT, saves), "utf-8")
    status, output, _ = run_cli("--check", "dqn.py")
    assert status == 0
    assert "may not write" in " ".join(output.split())
    assert weights.read_bytes() == b"hours of training"


@pytest.mark.parametrize(("name", "message"), [("absent.py", "no such file"), (".", "--entry NAME.py")])
def test_bad_input_is_refused_in_one_line(run_cli, name, message):
    status, output, error = run_cli("--check", name)
    assert (status, output, error.count("\n")) == (2, "", 1)
    assert message in error


@pytest.mark.slow
def test_the_script_passes_with_its_own_loop(run_cli):
    status, output, _ = run_cli("--check", dueling_carracing.__file__, "--json", "--timeout", 120)
    assert json.loads(output) == {"file": dueling_carracing.__file__, "passed": True, "failures": [], "untested": []}
    assert status == 0


@pytest.mark.slow
def test_an_endless_loop_times_out(run_cli):
    Path("endless.py").write_text("while True: pass")
    status, output, _ = run_cli("--check", "endless.py", "--timeout", 1)
    assert status == 1
    assert "timed out after 1 s" in output
