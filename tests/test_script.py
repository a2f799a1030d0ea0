"""dueling_carracing.py as a standalone copy, and as an edited copy beside the toolkit."""

import ast
import inspect
import json
import re
import runpy
import shutil
import signal
import sys

import pytest

from dueling_carracing import Memory
from dueling_toolkit.common.csv_files import read_csv
from dueling_toolkit.evaluation import bare_weights, scoring
from tests.cli.class_flags import CLASS_FLAGS
from tests.helpers import PRETRAINED_POLICY, ROOT, SCRIPT, format_flags, run_python, start_python

SOURCE = SCRIPT.read_text(encoding="utf-8")
STANDALONE_COPY_LAUNCHER = """
import runpy, sys
sys.modules.update(dueling_toolkit=None, cv2=None)
runpy.run_path("dueling_carracing.py", run_name="__main__")
"""
# Appended to the script's definitions: training logs a metric, and every policy's Q-values are zero.
EDIT = """
original_sync = Agent.sync

def sync(self):
    self.metrics["edited"] = 1.0
    original_sync(self)

Agent.sync = sync

def predict_q_values(network, states):
    return torch.zeros(len(states), 2)

"""
PYTHON_API_PROGRAM = """
from my_copy import Run, load_policy, train

from dueling_toolkit.common.processes import create_process_pool
from tests.helpers import TwoStepSettings

train(Run(TwoStepSettings(total_steps=160), "run"))
with create_process_pool(1) as pool:
    print(pool.submit(load_policy("run", TwoStepSettings).q_values, [[255, 0, 0, 0]]).result().tolist())
"""


def test_script_has_at_most_430_lines_and_memory_45():
    assert len(SOURCE.splitlines()) <= 430
    assert len(inspect.getsource(Memory).splitlines()) <= 45


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit",
    [
        ("agent.sync()", "pass"),
        ("            state = next_state\n", ""),
        ("next_state, terminated, truncated)", "next_state, terminated | truncated)"),
        ("np.random.rand(count)", "np.random.rand()"),
    ],
    ids=str,
)
def test_components_fail_after_classic_mistake(tmp_path, edit):
    assert SOURCE.count(edit[0]) == 1
    (tmp_path / SCRIPT.name).write_text(SOURCE.replace(*edit), encoding="utf-8")
    for name in ("test_components.py", "max_bias_demo.py"):
        shutil.copy(ROOT / name, tmp_path)
    process = start_python("-m", "pytest", "-q", "-k", "train or take_action", cwd=tmp_path)
    assert re.search(r"\d failed, \d+ passed", process.communicate()[0])


def test_other_task_imports_no_box2d(tmp_path):
    program = "import sys, dueling_carracing; dueling_carracing.main(); assert 'Box2D' not in sys.modules"
    flags = {"env_id": "CartPole-v1", "preset": "textbook", "total_steps": 1280, "final_episodes": 1, "eval_freq": 1280}
    assert "score" in run_python("-c", program, *format_flags(flags), "--run-dir", tmp_path)


def test_edited_defaults_reach_course_preset_and_edits_are_named(tmp_path):
    edits = {"dueling: bool = True": "dueling: bool = False", "frame_skip: int = 4": "frame_skip: int = 2"}
    source = SOURCE.replace('advantage: str = "mean"', 'advantage: str = "max"')
    for old, new in edits.items():
        source = source.replace(old, new)
    (tmp_path / "my_copy.py").write_text(source, encoding="utf-8")
    program = """
from my_copy import Agent, Racing
from dueling_toolkit.agents.provenance import describe_code
settings = Racing.create("course")
print(settings.dueling, settings.advantage, settings.frame_skip, *describe_code(Racing, Agent)["overridden"])
"""
    stdout = run_python("-c", program, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)})
    assert stdout.split() == ["False", "max", "2", "DuelingDQN.__init__", "wrap_env"]


def test_script_imports_only_standard_library_torch_gymnasium_numpy():
    tree, names = ast.parse(SOURCE), set()
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING:")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names.add(node.module)
    assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names == {"torch", "gymnasium", "numpy"}


def test_standalone_copy_with_flag_exits_2_with_advice(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "dueling_toolkit", None)
    status, stdout, stderr = run_cli("--seed", 1, main=runpy.run_path(str(SCRIPT))["main"])
    assert (status, stdout) == (2, "")
    assert "fast preset" in stderr


def test_renamed_copy_imported_after_original_raises():
    get_attribute = runpy.run_path(str(SCRIPT), run_name=__name__)["__getattr__"]
    with pytest.raises(ImportError, match="imported before"):
        get_attribute("Run")


@pytest.fixture(scope="module")
def interrupted_standalone_copy(tmp_path_factory):
    """Press Ctrl-C after a standalone copy's first episode. Return its directory, output lines, status and stderr."""
    if sys.platform == "win32":
        pytest.skip("sends POSIX signals")
    directory = tmp_path_factory.mktemp("lone")
    shutil.copy(SCRIPT, directory)
    with start_python("-c", STANDALONE_COPY_LAUNCHER, cwd=directory, env={"OMP_NUM_THREADS": "1"}) as process:
        try:
            lines = [process.stdout.readline() for _ in range(3)]
            process.send_signal(signal.SIGINT)
            stdout, stderr = process.communicate(timeout=90)
        finally:
            process.kill()
    return directory, lines + stdout.splitlines(), process.returncode, stderr


def test_standalone_copy_prints_advice_then_episodes(interrupted_standalone_copy):
    _, lines, _, stderr = interrupted_standalone_copy
    assert re.search("course's settings.*fast preset", lines[0]), stderr
    assert re.fullmatch(r"episode 1  return -?\d+\.\d  epsilon 0\.99\d  loss \d+\.\d+\n", lines[2]), stderr


def test_standalone_copy_interrupt_exits_without_traceback(interrupted_standalone_copy):
    assert interrupted_standalone_copy[2:] == (0, "")


def test_standalone_copy_interrupt_saves_weights_that_evaluate_accepts(
    interrupted_standalone_copy, run_cli, monkeypatch
):
    directory, lines, *_ = interrupted_standalone_copy
    monkeypatch.setattr(bare_weights, "select_pixel_range", lambda *_: "0 to 1")
    monkeypatch.setattr(scoring, "score_episode", lambda *_: {"score": 5.0, "ending": "", "coverage": 0})
    path = directory / lines[1].split()[-1]
    assert json.loads(run_cli("--evaluate", path, "--episodes", 1, "--json")[1])["mean"] == 5


@pytest.fixture
def run_beside_edited_copy(tmp_path):
    marker = "def main() -> None:"
    (tmp_path / "my_copy.py").write_text(SOURCE.replace(marker, EDIT + marker), encoding="utf-8")
    return lambda *arguments: run_python(*arguments, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)})


@pytest.mark.slow
def test_edited_copy_as_command_takes_effect_in_sweep_worker(run_beside_edited_copy, tmp_path):
    run_beside_edited_copy("my_copy.py", *CLASS_FLAGS, "--grid", "bonus=0.5", "--run-dir", "study")
    [row] = read_csv(tmp_path / "study" / "bonus=0.5-seed0" / "metrics.csv")
    assert (row["edited"], row["bonus"]) == (1, 0.5)


@pytest.mark.slow
def test_edited_copy_as_command_takes_effect_in_single_run(run_beside_edited_copy, tmp_path):
    run_beside_edited_copy("my_copy.py", *CLASS_FLAGS, "--run-dir", "run")
    assert read_csv(tmp_path / "run" / "metrics.csv")[-1]["edited"] == 1


@pytest.mark.slow
def test_edited_copy_as_module_takes_effect_in_training_and_scoring_worker(run_beside_edited_copy, tmp_path):
    assert run_beside_edited_copy("-c", PYTHON_API_PROGRAM).splitlines()[-1] == "[[0.0, 0.0]]"
    assert read_csv(tmp_path / "run" / "metrics.csv")[-1]["edited"] == 1


def test_policy_from_script_as_command_reaches_scoring_worker(run_beside_edited_copy, tmp_path):
    program = """
def main():
    policy = __getattr__("load_policy")(sys.argv[1])
    from dueling_toolkit.common.processes import create_process_pool
    with create_process_pool(1) as pool:
        print(pool.submit(getattr, policy, "controls").result().shape)

"""
    marker = 'if __name__ == "__main__":'
    (tmp_path / "my_copy.py").write_text(SOURCE.replace(marker, program + marker), encoding="utf-8")
    assert run_beside_edited_copy("my_copy.py", PRETRAINED_POLICY).strip() == "(5, 3)"
