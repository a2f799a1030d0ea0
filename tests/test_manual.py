"""The manual's code blocks, shortened, and its links."""

import ast
import dataclasses
import json
import re
import shlex
import shutil
import sys
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import dueling_carracing
from dueling_toolkit.common.csv_files import read_csv
from dueling_toolkit.tasks.gym_task import GymTask
from dueling_toolkit.tasks.racing import Racing
from experiments import speed
from tests.documented_tables import find_mismatched_rows
from tests.helpers import ROOT, SMOKE_TEST_OVERRIDES, flatten_weights, format_flags, run_python

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
STORED_PARTS = {path.stem.removeprefix("speed_") for path in ROOT.glob("docs/data/speed_*.csv")}
SHORT_FIELDS = [(name, int, value) for name, value in SMOKE_TEST_OVERRIDES.items()]


def read_blocks(page_name, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page_name).read_text(encoding="utf-8"), re.DOTALL)


def reduce_step_count(block):
    return re.sub("^STEPS = .*", "STEPS = 200", block, flags=re.MULTILINE)


@pytest.fixture(scope="module")
def homework(tmp_path_factory):
    """Execute the page's Python blocks as one module, with short runs. Return that module."""
    module = types.ModuleType("homework")
    module.directory = tmp_path_factory.mktemp("homework")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(module.directory)
        patch.setitem(sys.modules, "homework", module)
        short_racing = dataclasses.make_dataclass("Racing", SHORT_FIELDS, bases=(Racing,), frozen=True)
        patch.setattr("dueling_toolkit.api.Racing", short_racing)
        for block in read_blocks("homework.md", "python"):
            if "IPython" not in block:  # test_homework_in_jupyter_shows_images runs that one
                exec(reduce_step_count(block), vars(module))
    return module


def test_homework_variants_change_training(homework):
    runs = [homework.baseline, homework.soft, homework.boltzmann, homework.munchausen, homework.noisy]
    assert len({flatten_weights(run).sum().item() for run in runs}) == len(runs)

    # One test covers the page, since each pytest worker would otherwise repeat its eight runs.
    agent = homework.soft.agent
    target, online = (next(network.parameters()) for network in (agent.frozen_net, agent.updating_net))
    expected = 0.9 * target + 0.1 * online
    agent.sync()
    torch.testing.assert_close(target, expected)

    assert type(homework.policy.network) is homework.TwoLayers
    assert homework.seven.agent.buffer.A0.max() == 6
    assert (homework.directory / "agents.png").exists()

    bonuses = [row["bonus"] for row in read_csv(homework.directory / "runs/munchausen/metrics.csv")]
    assert bonuses
    assert all(-0.9 <= bonus < 0 for bonus in bonuses)

    states = torch.rand(1, 1, 27, 28)
    online_network, policy_network = homework.noisy.agent.updating_net, homework.noisy.average.network
    assert not torch.equal(online_network(states), online_network(states))
    assert torch.equal(policy_network(states), policy_network(states))


@pytest.mark.slow
def test_homework_commands_succeed(homework, run_cli, monkeypatch):
    monkeypatch.chdir(homework.directory)
    statements = ast.parse("".join(read_blocks("homework.md", "python"))).body
    definitions = [node for node in statements if isinstance(node, ast.Import | ast.ImportFrom | ast.ClassDef)]
    Path("variants.py").write_text(
        "\n".join(ast.unparse(node) for node in definitions if "IPython" not in ast.dump(node))
    )
    for _, _, *arguments in map(shlex.split, "".join(read_blocks("homework.md", "sh")).splitlines()):
        if "--run-dir" in arguments:
            arguments += [*format_flags(SMOKE_TEST_OVERRIDES), "--total-steps", 200]
        status, _, stderr = run_cli(*arguments, *["--episodes", 1] * ("--evaluate" in arguments))
        assert status == 0, stderr
    assert all(Path(name).exists() for name in ("bonus.png", "dqn_vs_double.png", "runs/exploration/summary.csv"))


@pytest.mark.slow
def test_homework_in_jupyter_shows_images(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    short_racing = f"import dataclasses, dueling_carracing as dc; dc.Racing = dataclasses.make_dataclass('Racing', [(name, int, value) for name, value in {SMOKE_TEST_OVERRIDES}.items()], bases=(dc.Racing,), frozen=True)"  # noqa: E501
    worker_scoring = "assert dc.evaluate(policy, 30, worker_count=1)['episodes'] == 30"
    sources = [short_racing, *map(reduce_step_count, read_blocks("homework.md", "python")), worker_scoring]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    nbclient.NotebookClient(notebook, timeout=200).execute()
    media_types = {name for cell in notebook.cells for output in cell.outputs for name in output.get("data", ())}
    assert {"image/png", "image/gif"} <= media_types


@pytest.mark.slow
def test_research_blocks_tune_keep_priorities_and_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "pretrained", "pretrained")
    fields = [field for field in SHORT_FIELDS if field[0] != "eval_freq"] + [("eval_freq", int, 100)]
    for base in (Racing, GymTask):
        own_fields = [field for field in fields if hasattr(base, field[0])]
        short_class = dataclasses.make_dataclass(base.__name__, own_fields, bases=(base,), frozen=True)
        monkeypatch.setattr(f"dueling_toolkit.api.{base.__name__}", short_class)
    module = types.ModuleType("research")
    monkeypatch.setitem(sys.modules, "research", module)
    source = reduce_step_count("".join(read_blocks("research.md", "python")))
    exec(source.replace("] - 100", "] + 1"), vars(module))  # so that every trial counts as behind
    assert [run.step for run in module.trials] == [100, 100, 100]
    assert module.score == json.loads((module.best.directory.path / "score.json").read_text())["mean"]
    assert (module.quantile.agent.buffer.has_td_errors, module.quantile.inactive) == (True, {})

    states = {"cartpole.pt2": torch.rand(1, 4), "conv.pt2": torch.rand(1, 4, 84, 84)}
    torch.save(states, "states.pt")
    program = """
import sys, torch
sys.modules.update(dueling_carracing=None, dueling_toolkit=None)
print([torch.export.load(name).module()(state)[0].tolist() for name, state in torch.load("states.pt").items()])
"""
    exported_q = json.loads(run_python("-c", program, cwd=tmp_path))
    for path, state, q in zip(("runs/cartpole", "pretrained/conv.pt"), states.values(), exported_q, strict=True):
        assert module.load_policy(path, module.GymTask).network(state)[0].tolist() == pytest.approx(q, abs=1e-4)


def test_usage_python_block_steps_a_pretrained_policy(monkeypatch):
    monkeypatch.chdir(ROOT)
    namespace = {}
    exec("".join(read_blocks("usage.md", "python")), namespace)
    assert namespace["state"].shape == (4, 84, 84)
    assert isinstance(namespace["policy"], dueling_carracing.Policy)


def get_anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in get_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


@pytest.mark.parametrize("part", sorted(STORED_PARTS - {"viewer"}))  # the viewer's figures are in a sentence
def test_results_tables_match_stored_data(run_cli, tmp_path, part):
    status, stdout, _ = run_cli(part, "--redraw", ROOT / "docs" / "data", "--out", tmp_path, main=speed.main)
    assert status == 0
    table_lines = [line for line in stdout.splitlines() if line.startswith("|")]
    assert find_mismatched_rows(f"experiments.speed {part}", table_lines) == []


def test_viewer_figures_match_stored_data():
    multiples = [row["multiple of real time"] for row in read_csv(ROOT / "docs" / "data" / "speed_viewer.csv")]
    expected = f"{min(multiples):g} to {max(multiples):g} times faster than real time"
    assert expected in (ROOT / "docs" / "results.md").read_text(encoding="utf-8")


def test_course_page_edits_give_the_scripts_pipeline():
    [diff] = read_blocks("course.md", "diff")
    namespace = {"gym": gym, "gym_wrap": gym.wrappers, "SkipFrame": dueling_carracing.SkipFrame}
    exec("\n".join(line[1:] for line in diff.splitlines() if not line.startswith("-")), namespace)
    states = []
    for env in (namespace["env"], dueling_carracing.make_course_env()):
        env.reset(seed=0)
        states.append(env.step(3)[0])
    np.testing.assert_array_equal(*states)


def test_course_page_names_exist_in_the_script():
    rows = re.findall(r"^\|.*\|(.*)\|$", (ROOT / "docs" / "course.md").read_text(encoding="utf-8"), re.MULTILINE)
    names = re.findall(r"\w+", " ".join(re.findall("`(.*?)`", "".join(rows))))
    assert len(names) > 20
    assert set(names) - set(re.findall(r"\w+", Path(dueling_carracing.__file__).read_text(encoding="utf-8"))) == set()
