import json
import shutil
import sys
from pathlib import Path

import pytest

from dueling_toolkit.common.csv_files import read_csv
from dueling_toolkit.training import study, study_summary
from tests.cli.class_flags import CLASS_FLAGS, SETTINGS_FLAGS, USER_FILE
from tests.helpers import TwoStepSettings, read_directory
from tests.training.test_sweep import run_jobs_in_process


@pytest.fixture
def captured_figures(monkeypatch):
    """Collect the figures instead of rendering them."""
    collected = []
    monkeypatch.setattr(study_summary, "save_figure", lambda figure, path: collected.append(figure))
    return collected


@pytest.fixture
def run_study(run_cli, monkeypatch, captured_figures):
    run_jobs_in_process(monkeypatch)
    return lambda *arguments: run_cli(*arguments, "--run-dir", "study", "--jobs", 1)


@pytest.fixture
def scored_study(tmp_path, monkeypatch):
    """A study whose variant "a" scored 10, 20 and 30, and whose variant "b" finished only seed 0."""
    monkeypatch.setattr(study_summary, "find_confounds", lambda _, scores: dict.fromkeys(scores, ""))
    result = study.Study({"a": TwoStepSettings(), "b": TwoStepSettings()}, [0, 1, 2], tmp_path)
    for label, seed, score in [("a", 0, 10), ("a", 1, 20), ("a", 2, 30), ("b", 0, 5)]:
        result.get_run_directory(label, seed).mkdir()
        (result.get_run_directory(label, seed) / "score.json").write_text(json.dumps({"mean": score}))
        (result.get_run_directory(label, seed) / "metrics.csv").write_text(f"step,validation_score\n100,{score}\n")
    return result


def test_summary_table_has_mean_interval_and_every_seed(scored_study, captured_figures, capsys):
    study_summary.summarize_study(scored_study, {"a": {}, "b": {}})
    lines = capsys.readouterr().out.splitlines()[2:4]
    assert [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines] == [
        ["a", "20.0", "-4.8 to 44.8", "", "10.0", "20.0", "30.0", ""],
        ["b", "5.0", "", "-15.0", "5.0", "failed", "failed", ""],
    ]


def test_summary_csv_has_grid_values_and_numbers(scored_study, captured_figures):
    study_summary.summarize_study(scored_study, {"a": {"gamma": 0.5}, "b": {"gamma": 0.9}})
    assert (scored_study.directory / "summary.csv").read_text(encoding="utf-8-sig").splitlines() == [
        "variant,gamma,mean,ci95_low,ci95_high,seed_0,seed_1,seed_2,difference,difference_ci95_low,difference_ci95_high,note",
        "a,0.5,20.0,-4.841,44.841,10,20,30,,,,",
        "b,0.9,5.0,,,5,,,-15.0,,,",
    ]


def test_summary_figure_labels_each_variant(scored_study, captured_figures):
    study_summary.summarize_study(scored_study, {"a": {}, "b": {}})
    assert [label.get_text().strip() for label in captured_figures[0].axes[1].get_yticklabels()] == ["a", "b"]


def test_study_grid_trains_every_combination_on_every_seed(run_study):
    assert run_study(*SETTINGS_FLAGS, "--seeds", 0, 1, "--grid", "double-q=true,false", "dueling=true,false")[0] == 0
    configs = [json.loads(path.read_text()) for path in Path("study").glob("*/config.json")]
    expected = [(double_q, dueling, seed) for double_q in (False, True) for dueling in (False, True) for seed in (0, 1)]
    assert sorted((config["double_q"], config["dueling"], config["seed"]) for config in configs) == expected
    assert len(read_csv(Path("study/summary.csv"), ["mean", "seed_0", "seed_1"])) == 4


def test_study_grid_of_user_field_reaches_user_agent(run_study):
    run_study(*CLASS_FLAGS, "--grid", "bonus=0.25,0.5")
    assert [read_csv(path)[-1]["bonus"] for path in sorted(Path("study").glob("*/metrics.csv"))] == [0.25, 0.5]


def test_study_repeated_with_more_seeds_runs_only_missing_ones(run_study):
    run_study(*SETTINGS_FLAGS, "--seeds", 0, 1)
    expected, scores = read_directory(Path("study/seed0")), read_csv(Path("study/summary.csv"))[0]
    shutil.rmtree("study/seed1")
    assert "1 of 3 runs are already" in run_study(*SETTINGS_FLAGS, "--seeds", 0, 1, 2)[1]
    assert read_directory(Path("study/seed0")) == expected
    assert read_csv(Path("study/summary.csv"), ["seed_2"])[0]["seed_1"] == scores["seed_1"]


def test_study_failed_variant_keeps_summary_of_others(run_study):
    status, _, stderr = run_study(*SETTINGS_FLAGS, "--grid", f"agent-class=Agent,{USER_FILE}:DivergingAgent")
    assert status == 2
    assert "1 run(s) failed" in stderr
    assert [row["variant"] for row in read_csv(Path("study/summary.csv"))] == ["agent-class=Agent"]


def test_summary_difference_has_welch_interval():
    numbers = study_summary.compute_statistics([4, 5, 6], [1, 2, 3])  # t is 2.776 for 4 degrees of freedom
    expected = [3, 3 - 2.776 * (2 / 3) ** 0.5, 3 + 2.776 * (2 / 3) ** 0.5]
    assert [numbers[f"difference{end}"] for end in ("", "_ci95_low", "_ci95_high")] == pytest.approx(expected, abs=1e-3)


def read_notes():
    return [row["note"] for row in read_csv(Path("study/summary.csv"))]


def test_study_axis_without_effect_is_reported_as_identical_weights(run_study):
    run_study(*SETTINGS_FLAGS, "--grid", "bonus=0.25,0.5")
    assert read_notes() == ["trained identical weights to bonus=0.5", "trained identical weights to bonus=0.25"]


def test_study_variant_with_uniform_replay_is_reported(run_study):
    run_study(*SETTINGS_FLAGS, "--grid", "agent-class=Agent,tests.training.support:CourseUpdateAgent")
    first_note, second_note = read_notes()
    assert (first_note, second_note[:19]) == (None, "priority ran as 0.0")


def test_study_grid_with_inactive_cell_runs(run_study):
    assert run_study(*SETTINGS_FLAGS, "--grid", "dueling=true,false", "advantage=mean,max")[0] == 0
    assert "advantage ran as mean" in read_notes()[3]


def test_study_grid_varies_settings_class(run_study):
    classes = f"settings-class={USER_FILE}:BonusSettings,tests.helpers:TwoStepSettings"
    assert run_study("--grid", classes, "--total-steps", 160)[0] == 0
    names = {json.loads(path.read_text())["settings_class"] for path in Path("study").glob("*/config.json")}
    assert names == {"BonusSettings", "TwoStepSettings"}


def test_study_over_run_limit_builds_no_variant(run_cli, monkeypatch):
    monkeypatch.setattr("dueling_toolkit.cli.train.make_variant", None)
    values = ",".join(map(str, range(1, 31)))
    assert "not 27,000" in run_cli("--grid", f"n-steps={values}", f"num-envs={values}", f"batch-size={values}")[2]


@pytest.mark.parametrize("edited_name", ["edited_agent.py", "edited_helper.py"])
def test_study_after_edit_is_rejected_and_resume_only_notes_it(run_study, run_cli, edited_name):
    Path("edited_helper.py").write_text("BONUS = 1\n")
    source = "import edited_helper\nfrom dueling_carracing import Agent\nclass Mine(Agent): pass\n"
    Path("edited_agent.py").write_text(source)
    flags = [*SETTINGS_FLAGS, "--agent-class", "edited_agent.py:Mine"]
    try:
        assert run_study(*flags, "--seeds", 0)[0] == 0
        Path(edited_name).write_text(Path(edited_name).read_text() + "print()\n")
        status, _, stderr = run_study(*flags, "--seeds", 0, 1)
        assert (status, edited_name in stderr, Path("study/seed1").exists()) == (2, True, False)
        status, stdout, _ = run_cli(*flags, "--resume", "study/seed0")
        assert (status, f"{edited_name} changed" in stdout) == (0, True)
    finally:
        for name in ("edited_agent", "edited_helper"):
            sys.modules.pop(name, None)
        sys.path.remove(str(Path.cwd()))
