import random

import pytest

from dueling_toolkit.tasks.racing_presets import TEXTBOOK
from experiments.common import ROOT, write_rows


@pytest.fixture
def data_directory(tmp_path):
    """A copy of docs/data with shuffled rows, since no report may depend on their order."""
    directory = tmp_path / "data"
    directory.mkdir()
    for path in (ROOT / "docs" / "data").glob("*.csv"):
        header, *rows = path.read_text(encoding="utf-8").splitlines()
        random.Random(0).shuffle(rows)
        (directory / path.name).write_text("\n".join([header, *rows]), encoding="utf-8")
    return directory


@pytest.fixture
def run_redraw(run_cli, data_directory, tmp_path):
    """Run an experiment's --redraw into `tmp_path`. The call returns the lines of its table."""

    def get_table_lines(experiment):
        status, stdout, stderr = run_cli("--redraw", data_directory, "--out", tmp_path, main=experiment.main)
        assert status == 0, stderr
        return [line for line in stdout.splitlines() if line.startswith("|")]

    return get_table_lines


@pytest.fixture
def short_textbook_preset(monkeypatch):
    short_values = {"eval_episodes": 1, "frame_skip": 16, "num_envs": 64, "learning_starts": 64, "training_tracks": 1}
    for name, value in short_values.items():
        monkeypatch.setitem(TEXTBOOK, name, value)


@pytest.fixture
def write_biases(data_directory):
    """The call writes NAME.csv with one validation per seed, from each label's list of biases."""

    def write_file(name, biases_by_label):
        rows = [
            {"variant": label, "seed": seed, "step": 1, "validation_score": 0, "predicted_q": bias, "actual_return": 0}
            for label, biases in biases_by_label.items()
            for seed, bias in enumerate(biases)
        ]
        write_rows(data_directory / f"{name}.csv", rows)

    return write_file
