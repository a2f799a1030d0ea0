import numpy as np
import pytest

from dueling_toolkit.evaluation.rollouts import Episode
from dueling_toolkit.tasks.racing import Racing
from dueling_toolkit.training.run import Run
from experiments import ablation, common
from tests.documented_tables import find_mismatched_rows
from tests.helpers import SMOKE_TEST_OVERRIDES, TwoStepSettings


def make_episode(rewards, terminated):
    return Episode(np.array(rewards, float), np.zeros(len(rewards) + 1), terminated)


def test_summarize_episodes_timeout_and_out_of_bounds_are_unfinished():
    episodes = [make_episode([900, 20], True), make_episode([500, -100], True), make_episode([470, 10], False)]
    assert ablation.summarize_episodes(episodes) == pytest.approx({"score": 600, "laps": 1 / 3, "pace": 920})


def test_train_and_validate_scores_the_trained_policy(tmp_path):
    ablation.train_and_validate(Run(TwoStepSettings(), tmp_path))
    assert common.read_rows(tmp_path / "result.csv", ablation.RESULT_COLUMNS) == [{"score": 1, "laps": 1, "pace": 1}]


def test_make_variants_every_configuration_is_distinct():
    variants = ablation.make_variants(1000, 2).values()
    assert len({str(settings.to_dict()) for settings in variants}) == 5


def test_redraw_sorts_by_score_and_skips_seeds_without_a_finished_lap(run_redraw, data_directory):
    rows = ["recipe,seed,score,laps,pace", "a,1,20,0.5,900", "a,0,10,0,nan", "b,0,30,0,nan"]
    (data_directory / "ablation.csv").write_text("\n".join(rows))
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in run_redraw(ablation)[2:]]
    assert cells == [["b", "30.0", "30.0", "0.0%", ""], ["a", "15.0 (-48.5 to 78.5)", "10.0 20.0", "25.0%", "900.0"]]


@pytest.mark.slow
def test_command_short_run_writes_the_columns_of_the_stored_data(run_cli, data_directory, tmp_path, monkeypatch):
    variants = {"no mirror": Racing(**SMOKE_TEST_OVERRIDES, total_steps=64, mirror=False)}
    monkeypatch.setattr(ablation, "make_variants", lambda *_: variants)
    status, _, stderr = run_cli("--seeds", 1, "--jobs", 1, "--out", "out", main=ablation.main)
    assert status == 0, stderr
    [row] = common.read_rows(tmp_path / "out" / "ablation.csv", ablation.RESULT_COLUMNS)
    assert list(row) == list(common.read_rows(data_directory / "ablation.csv", ())[0])


def test_redraw_stored_data_prints_the_documented_table(run_redraw):
    assert find_mismatched_rows(ablation.__name__, run_redraw(ablation)) == []
