import json
import runpy
import subprocess
import sys
import types
from pathlib import Path

import pytest

import dueling_carracing
from dueling_toolkit.common.csv_files import read_csv

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
build_notebook = runpy.run_path(str(NOTEBOOKS / "build.py"))["build_notebook"]


def list_code_cells(is_solved):
    cells = json.loads(build_notebook(is_solved))["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def list_exercises(is_solved):
    return [cell for cell in list_code_cells(is_solved) if cell.startswith("class ")]


@pytest.fixture
def namespace():
    names = {"__name__": "lab", "course": dueling_carracing, "check": dueling_carracing.check}
    exec("import gymnasium as gym, numpy as np, torch", names)
    return names


def test_the_committed_notebook_is_generated_from_its_source():
    assert (NOTEBOOKS / "lab.ipynb").read_text(encoding="utf-8") == build_notebook(is_solved=False)


def test_each_exercise_fails_its_check_until_it_is_solved(namespace, capsys):
    exercises = list(zip(list_exercises(False), list_exercises(True), strict=True))
    assert len(exercises) == 5
    for number, (unsolved, solved) in enumerate(exercises, 1):
        exec(unsolved, namespace)
        output = " ".join(capsys.readouterr().out.split())
        assert "NOT OK" in output
        assert f"not written yet. NotImplementedError: Exercise {number}:" in output
        assert output.count("FAILED") == 1
        exec(solved, namespace)
        assert capsys.readouterr().out.endswith(" passed)\n")


@pytest.mark.parametrize(
    ("index", "old", "new", "cause"),
    [
        (3, "rand(car_count)", "rand()", "one random draw serves the whole batch"),
        (3, ", size=car_count", "", "one random draw serves the whole batch"),
        (3, "argmax(", "max(", "not its index"),
        (4, "return rewards", "return rewards[:, None]", "broadcast to (B, B)"),
        (4, "return rewards", "return self.gamma * self.frozen_net(next_states).max(1) + rewards", "take .values"),
        (4, "if self.double_q", "if not self.double_q", "frozen_net selects"),
    ],
)
def test_a_mistake_in_an_exercise_is_named(namespace, capsys, index, old, new, cause):
    exercises = list_exercises(True)
    exec(exercises[3].removesuffix("check(ExploringAgent)"), namespace)
    exec(exercises[index].replace(old, new), namespace)
    assert cause in " ".join(capsys.readouterr().out.split())


def test_training_refuses_a_memory_that_inverts_the_termination_flag(namespace):
    for exercise in list_exercises(True):
        exec(exercise.replace("s1 / 255, terminated", "s1 / 255, 1 - terminated"), namespace)
    exec(next(cell for cell in list_code_cells(True) if "def train_agent" in cell), namespace)
    with pytest.raises(RuntimeError, match="not tested"):
        namespace["train_agent"](double_q=True)


def test_the_lab_scores_five_episodes():
    assert any('"final_episodes": 5' in cell for cell in list_code_cells(False))


def test_the_setup_cell_unpacks_an_upload_and_installs_only_what_is_missing(tmp_path, monkeypatch):
    def upload_archive():
        project = tmp_path / "source" / "course"
        project.mkdir(parents=True)
        (project / "dueling_carracing.py").touch()
        (project / "requirements.txt").write_text("# comment\nnumpy>=1  # present\nabsent-package>=2\n")
        return [sys.modules["shutil"].make_archive("upload", "zip", project.parent)]

    commands = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(subprocess, "run", lambda command, check: commands.append(command))
    for name in ("google.colab", "google.colab.files"):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(upload=upload_archive))
    exec(list_code_cells(False)[0], {})
    assert Path(sys.path[0]) == tmp_path.resolve() / "project" / "course"
    assert commands[-1][-2:] == ["--quiet", "absent-package>=2"]


COUNT_CALLS = """
import collections, functools
calls = collections.Counter()

def count_calls(owner, name):
    method = getattr(owner, name)
    setattr(owner, name, functools.wraps(method)(lambda *arguments: calls.update([name]) or method(*arguments)))

report = check(SkipFrame)
check = lambda part: report  # so that only training and scoring call the methods
methods = {"step": SkipFrame, "forward": DuelingDQN, "add": Memory, "get": Memory}
methods |= {"take_action": ExploringAgent, "compute_target": Agent}
for name, owner in methods.items():
    count_calls(owner, name)
"""


@pytest.mark.slow
def test_the_solved_notebook_runs_to_the_end_on_the_students_code(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PYTHONPATH", str(NOTEBOOKS.parent))
    text = build_notebook(is_solved=True).replace("STEPS = 150_000", "STEPS = 4096")
    notebook = nbformat.reads(text.replace(r"\"final_episodes\": 5", r"\"final_episodes\": 1, \"eval_freq\": STEPS"), 4)
    last_run_index = next(index for index, cell in enumerate(notebook.cells) if cell.source.startswith("double ="))
    notebook.cells.insert(last_run_index, nbformat.v4.new_code_cell(COUNT_CALLS))
    notebook.cells.append(nbformat.v4.new_code_cell("assert calls.keys() == methods.keys() and calls['add'] == STEPS"))
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    images = [kind for output in outputs for kind in output.get("data", {}) if kind.startswith("image/")]
    assert images == ["image/png", "image/png", "image/gif"]
    assert [read_csv(path, ["step"])[-1]["step"] for path in tmp_path.glob("runs/*/metrics.csv")] == [4096, 4096]
