"""A run's closing lines."""

import json

import pytest
import torch

from dueling_carracing import Agent
from dueling_toolkit.evaluation.policy import Policy
from dueling_toolkit.evaluation.scoring import evaluate
from dueling_toolkit.tasks.racing import Racing
from dueling_toolkit.training.diagnosis import compare_with_idle_policy
from dueling_toolkit.training.finishing import finish
from dueling_toolkit.training.metrics import format_metrics
from dueling_toolkit.training.run import Run
from tests.helpers import ROOT, TwoStepSettings, train_run
from tests.training.support import call_at_step, train_briefly


class NeverSyncingAgent(Agent):
    def sync(self):
        pass


class InflatedAgent(Agent):
    def compute_target(self, batch):
        return super().compute_target(batch) + 50


def test_run_that_learns_ends_with_its_files_and_returns_its_score(tmp_path, capsys):
    score = finish(train_run(TwoStepSettings(), tmp_path))
    assert score == json.loads((tmp_path / "score.json").read_text())["mean"] == 1
    assert capsys.readouterr().out.splitlines()[-1].startswith(f"files in {tmp_path}: best.pt, last.pt, curve.png")


@pytest.mark.parametrize(
    ("agent_class", "expected"),
    [(NeverSyncingAgent, "target network did not change in 96 updates"), (InflatedAgent, "allow returns of 0 to 2")],
)
def test_failed_run_states_measurement_and_names_page(tmp_path, capsys, agent_class, expected):
    finish(train_briefly(tmp_path, agent_class, total_steps=800))
    stdout = capsys.readouterr().out
    assert expected in stdout
    assert (ROOT / stdout.split()[-1].rstrip(".")).exists()


def test_car_that_only_brakes_is_compared_with_one_that_never_moves(tmp_path):
    run = Run(Racing(frame_skip=16), tmp_path)
    run.average.network.advantage_stream[2].bias.copy_(torch.tensor([0, 0, 0, 0, 99]))
    report = evaluate(Policy(run.settings, run.average.network), 1)
    expected = "the policy scores -93.7 on 1 episode(s), and a car that never moves scores -93.7"
    assert compare_with_idle_policy(run, report) == expected


def test_stop_ends_run_with_validation(tmp_path):
    last_row = train_briefly(tmp_path, on_step=call_at_step(80, Run.stop)).log.rows[-1]
    assert (last_row["step"], last_row["validation_score"] is None) == (80, False)


def test_default_validations_start_at_one_percent(tmp_path):
    rows = train_briefly(tmp_path, total_steps=8000, eval_freq=0, train_frequency=40).log.rows
    assert [row["step"] for row in rows if row["validation_score"] is not None][:5] == [80, 200, 400, 800, 1600]


def test_progress_lines_align():
    first = format_metrics({"step": 384, "td_loss": None, "q_values": -0.00123, "epsilon": 1.0})
    second = format_metrics({"step": 10**6, "td_loss": 0.25, "q_values": 120.0, "epsilon": 0.01})
    assert first.index("epsilon") == second.index("epsilon")
