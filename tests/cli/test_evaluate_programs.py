"""--evaluate of students' programs, in real processes."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOT, load_checkpoint

# Ends the lap after a few frames, by way of the environment's internals, to keep the tests short.
SHORT_PROGRAM = """
import pickle
import helper

class Model: ...
pickle.loads(b"c__main__\\nModel\\n.")  # as torch.load of a whole model that a script saved
print("output that would corrupt --json")

def make_policy(env):
    def act(state):
        env.unwrapped.new_lap = env.unwrapped.t > 0.1
        return helper.ACTION
    return env, act

if __name__ == "__main__":
    raise SystemExit("the main block ran")
"""


def write_files(sources):
    for name, source in sources.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(source, encoding="utf-8")


def evaluate_as_json(run_cli, *arguments):
    status, stdout, _ = run_cli("--evaluate", *arguments, "--json")
    return status, [json.loads(line) for line in stdout.splitlines()]


def test_evaluate_entry_gives_each_student_a_score_or_the_cause(run_cli):
    write_files(
        {
            "class/a/agent.py": SHORT_PROGRAM,
            "class/a/helper.py": "ACTION = 3",
            "class/b/agent.py": "def make_policy(env):\n    return 1 / 0",
            "class/c/other.py": "",
            "class/d/agent.py": "while True: pass",
        }
    )
    archive = shutil.make_archive("class", "zip", "class")
    status, rows = evaluate_as_json(run_cli, archive, "--entry", "agent.py", "--episodes", 3, "--seed", 5)
    assert (status, [result["seed"] for result in rows[0]["results"]]) == (2, [5, 6, 7])
    expected_errors = [
        "ZeroDivisionError: division by zero (agent.py, line 2)",
        "no agent.py",
        "must define make_policy",
    ]
    assert [error for error, row in zip(expected_errors, rows[1:], strict=True) if error not in row["error"]] == []


def test_evaluate_without_entry_runs_nothing_in_a_directory(run_cli, tmp_path):
    source = f"open({str(tmp_path / 'executed')!r}, 'w')\nmake_policy = None"
    write_files({"class/a.py": source, "class/b/agent.py": source})
    _, rows = evaluate_as_json(run_cli, "class")
    assert (len(rows), Path("executed").exists()) == (2, False)
    assert "--entry" in rows[0]["error"]


@pytest.mark.slow
def test_evaluate_timeout_or_crash_affects_only_its_row(run_cli):
    write_files(
        {
            "loop.py": "import time\ndef make_policy(env):\n    return env, lambda _: time.sleep(999)",
            "crash.py": "import os\nmake_policy = os._exit(7)",
            "short.py": SHORT_PROGRAM,
            "helper.py": "ACTION = 3",
        }
    )
    paths = ["loop.py", "crash.py", "short.py", "short.py"]
    _, rows = evaluate_as_json(run_cli, *paths, "--episodes", 1, "--timeout", 5)
    assert "an episode timed out after 5 s" in rows[0]["error"]
    assert "status 7" in rows[1]["error"]
    assert rows[2]["laps_finished"] == rows[3]["laps_finished"] == 1


@pytest.mark.slow
def test_manual_example_scores_as_its_weights_do(run_cli):
    [example] = re.findall("```python\n(.*?)```", (ROOT / "docs" / "grading.md").read_text(encoding="utf-8"), re.DOTALL)
    write_files({"student/agent.py": example})
    torch.save(load_checkpoint(ROOT / "pretrained" / "conv.pt")["driver"], "student/weights.pt")
    _, (program, weights) = evaluate_as_json(run_cli, "student/agent.py", "student/weights.pt", "--episodes", 1)
    assert program["mean"] == pytest.approx(weights["mean"])
    assert program["mean"] > 850
