"""What all the CarRacing studies share: the manual shows their stored data, and a new run writes the same columns."""

import pytest

from experiments import action_bias, actions, advantage, common, compare, loss
from tests.documented_tables import find_mismatched_rows

EXPERIMENTS = [compare, actions, action_bias, advantage, loss]


def get_name(experiment):
    return experiment.__name__.removeprefix("experiments.")


@pytest.mark.parametrize("experiment", EXPERIMENTS, ids=get_name)
def test_redraw_stored_data_prints_documented_table_and_writes_figure(experiment, run_redraw, tmp_path):
    assert find_mismatched_rows(experiment.__name__, run_redraw(experiment)) == []
    assert (tmp_path / f"{get_name(experiment)}.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize("experiment", EXPERIMENTS, ids=get_name)
def test_command_short_runs_write_the_columns_of_the_stored_data(
    experiment, run_cli, data_directory, tmp_path, short_textbook_preset
):
    status, _, stderr = run_cli("--seeds", 1, "--steps", 768, "--jobs", 1, "--out", "out", main=experiment.main)
    assert status == 0, stderr
    paths = list((tmp_path / "out").glob("*.csv"))
    assert paths
    for path in paths:
        assert list(common.read_rows(path, ())[0]) == list(common.read_rows(data_directory / path.name, ())[0])
