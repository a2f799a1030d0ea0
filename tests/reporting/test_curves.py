import json
from pathlib import Path

import pytest

from dueling_toolkit.checkpoints.records import FORMAT
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.reporting import curves
from dueling_toolkit.reporting.curves import group_runs, make_curves_figure, read_metrics

HEADER = "step,validation_score,td_loss,entropy\n"
BASE_CONFIG = {"seed": 0, "double_q": True, "agent_class": "Agent", "actions": "stock", "controls": [[0, 0, 0]]}


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_run(name, overrides, rows="100,1,0.5,7\n200,2,0.25,8\n"):
    Path(name).mkdir(parents=True)
    if overrides is not None:
        Path(name, "config.json").write_text(json.dumps(BASE_CONFIG | overrides))
    Path(name, "metrics.csv").write_text(HEADER + rows)
    return Path(name, "metrics.csv")


def get_plotted_values(axes):
    return [line.get_ydata().tolist() for line in axes.lines if len(line.get_ydata()) and line.get_marker() == "."]


INACTIVE = {"inactive": {"double_q": {"requested": True, "effective": False, "reason": ""}}, "double_q": False}


@pytest.mark.parametrize(
    ("configs", "expected"),
    [
        ([{}, {"seed": 1}, {"double_q": False}], {"double_q True": "ab", "double_q False": "c"}),
        ([{}, INACTIVE], {"double_q True": "a", "double_q False": "b"}),
        ([{}, {"agent_class": "Soft"}], {"agent_class Agent": "a", "agent_class Soft": "b"}),
        ([{}, {"actions": "fine", "controls": [[0, 1, 0]]}], {"actions stock": "a", "actions fine": "b"}),
        ([{}, {}], {"a": "a", "b": "b"}),
        ([{}, {"seed": 1}, None], {"all": "ab", "c": "c"}),
        ([{}, {"seed": 1, "tau": 1}, {"seed": 2, "tau": 2}], {"a": "a", "tau 1": "b", "tau 2": "c"}),
    ],
)
def test_group_runs_merges_only_seeds_of_one_configuration(configs, expected):
    groups = group_runs(list(map(write_run, "abc", configs)))
    assert {label: "".join(path.parent.name for path in paths) for label, paths in groups.items()} == expected


def test_group_runs_one_name_for_two_tables_keeps_them_apart():
    configs = [{}, {"seed": 1, "controls": [[0, 1, 0]]}, {"actions": "other", "controls": [[0, 0, 1]]}]
    assert len(group_runs(list(map(write_run, "abc", configs)))) == 3


@pytest.mark.parametrize("header", [HEADER.upper(), HEADER.replace("_", " ").title()])
def test_read_metrics_respelled_header_reads_all_columns(header):
    Path("metrics.csv").write_text(header + "100,1,0.5,7\n")
    expected = [{"step": 100, "validation_score": 1, "td_loss": 0.5, "entropy": 7}]
    assert read_metrics(Path("metrics.csv"), ["entropy"]) == expected


def test_curves_figure_named_file_ignores_adjacent_metrics():
    write_run("a", {})
    Path("a/metrics (1).csv").write_text(HEADER + "100,42,1,1\n")
    assert get_plotted_values(make_curves_figure(["a/metrics (1).csv"]).axes[0]) == [[42]]


def test_curves_figure_columns_get_one_panel_each():
    figure = make_curves_figure([write_run("a", {})], ["entropy", "TD_LOSS"])
    assert list(map(get_plotted_values, figure.axes)) == [[[7, 8]], [[0.5, 0.25]]]


def test_curves_figure_unknown_column_lists_available_columns():
    with pytest.raises(UsageError, match="'entropi'.*td_loss, entropy"):
        make_curves_figure([write_run("a", {})], ["entropi"])


def test_curves_figure_seed_without_rows_is_named_and_skipped(capsys):
    figure = make_curves_figure([write_run("a", {}), write_run("b", {"seed": 1}, rows="")])
    assert get_plotted_values(figure.axes[0]) == [[1, 2]]
    assert f"skipping {Path('b/metrics.csv')}" in capsys.readouterr().err


def test_curves_figure_30_runs_has_legible_legend():
    figure = make_curves_figure([write_run(f"run{index}", {"gamma": index / 30}) for index in range(30)])
    figure.draw_without_rendering()
    [legend] = figure.legends
    box = legend.get_window_extent()
    assert len({handle.get_color() for handle in legend.legend_handles}) == 30
    assert not any(box.overlaps(axes.get_tightbbox()) for axes in figure.axes)
    assert 0 <= box.x0 < box.x1 <= figure.bbox.x1


def test_plot_command_directory_of_runs_writes_labelled_figure(run_cli):
    write_run("runs/a", {})
    write_run("runs/b", {"double_q": False})
    assert run_cli("--plot", "runs", "--columns", "entropy", "--figure", "new/all.svg")[0] == 0
    assert "double_q False" in Path("new/all.svg").read_text()


def test_plot_command_checkpoint_plots_its_run(run_cli, shared_run_directory):
    assert run_cli("--plot", shared_run_directory / "best.pt")[0] == 0
    assert Path("comparison.png").read_bytes() == (shared_run_directory / "curve.png").read_bytes()


CARTPOLE = {"task": "Gymnasium", "env_id": "CartPole-v1"}


@pytest.mark.parametrize(
    ("configs", "expected"),
    [
        ([{"task": "CarRacing"}], [900]),
        ([{"task": "CarRacing", "settings_class": "BonusRacing", "bonus": 1}], [900]),
        ([CARTPOLE], [475]),
        ([CARTPOLE, {"task": "CarRacing"}], []),
        ([CARTPOLE | {"env_id": "absent_module:Absent-v0"}], []),
        ([{"task": "Custom"}], []),
    ],
)
def test_curves_figure_marks_the_reward_threshold_that_all_runs_share(configs, expected):
    for name, config in zip("ab", configs, strict=False):
        write_run(name, None).with_name("config.json").write_text(json.dumps({"format": FORMAT} | config))
    figure = make_curves_figure(list("ab"[: len(configs)]))
    assert [line.get_ydata()[0] for line in figure.axes[0].lines if line.get_linestyle() == "-."] == expected
    assert all(axes.get_xlabel() and axes.get_ylabel() for axes in figure.axes)


def test_seeds_of_different_code_are_not_averaged(shared_run_directory, tmp_path):
    config = json.loads((shared_run_directory / "config.json").read_text())
    for seed, digest in enumerate("aab"):
        (tmp_path / str(seed)).mkdir()
        code = {"overridden": [], "sources": {"dueling_carracing.py": digest}}
        (tmp_path / str(seed) / "config.json").write_text(json.dumps(config | {"seed": seed, "code": code}))
    groups = curves.group_runs(sorted(path / "metrics.csv" for path in tmp_path.iterdir()))
    assert [len(paths) for paths in groups.values()] == [2, 1]
