"""Run directories of formats 1 to 3, which the scripts in tests/released wrote."""

import json
import shutil
import sys
import tarfile

import numpy as np
import pytest
import torch

from dueling_carracing import train
from dueling_toolkit.cli.main import parse_arguments
from dueling_toolkit.cli.train import make_settings
from dueling_toolkit.common.csv_files import read_csv
from dueling_toolkit.evaluation.policy import load_policy
from dueling_toolkit.evaluation.scoring import evaluate
from dueling_toolkit.tasks.precedence import HARDWARE_SETTINGS
from dueling_toolkit.tasks.racing import Racing
from dueling_toolkit.training.run import Run
from tests.helpers import ROOT, load_checkpoint

RELEASED = ROOT / "tests" / "released"
EXPECTED = {
    f"format{number}/{name}": entry
    for number in (1, 2, 3)
    for name, entry in json.loads((RELEASED / f"expected_format{number}.json").read_text()).items()
}
RUN_NAMES = [name.removesuffix("/last.pt") for name in EXPECTED if name.endswith("/last.pt")]


def mark_slow(names, is_slow=lambda name: "atari" in name):
    return [pytest.param(name, marks=[pytest.mark.slow] * is_slow(name)) for name in names]


@pytest.fixture(autouse=True)
def skip_atari_without_ale(request):
    if "atari" in request.node.name:
        pytest.importorskip("ale_py")


@pytest.fixture(scope="module")
def released_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    for name in ("format1", "format2", "format3"):
        with tarfile.open(RELEASED / f"{name}.tar.xz") as archive:
            archive.extractall(directory / name, filter="data")
    shutil.copy(RELEASED / "driver.pt", directory / "format1")
    return directory


@pytest.mark.parametrize("name", mark_slow(EXPECTED))
def test_load_policy_released_checkpoint_gives_recorded_q_values(released_directory, name):
    policy = load_policy(released_directory / name)
    state = np.random.default_rng(0).integers(256, size=policy.shape, dtype=np.uint8)
    assert policy.q_values(state)[0].tolist() == pytest.approx(EXPECTED[name]["q"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["format1/driver.pt", "format2/driver.pt", "format1/plain/best.pt", "format3/mountain_car/best.pt"]
)
def test_evaluate_released_checkpoint_gives_recorded_score(released_directory, name):
    score = evaluate(load_policy(released_directory / name), 1)["mean"]
    assert score == pytest.approx(EXPECTED[name]["score"], abs=3)  # pygame's gray levels depend on the processor


@pytest.mark.parametrize("name", mark_slow(RUN_NAMES))
def test_resume_released_run_restores_settings_and_agent(released_directory, name):
    saved = load_checkpoint(released_directory / name / "last.pt")
    run = Run.resume(released_directory / name)
    values = run.settings.to_dict()
    saved |= saved["training"]["agent"] if "training" in saved else {}
    assert run.agent.gamma == pytest.approx(values["gamma"] ** values["n_steps"])
    assert {setting: values[setting] for setting in saved["settings"]} == saved["settings"]
    for network in ("updating_net", "frozen_net"):
        torch.testing.assert_close(getattr(run.agent, network).state_dict(), saved[network], check_device=False)
    torch.testing.assert_close(
        run.agent.optimizer.state_dict()["state"], saved["optimizer"]["state"], check_device=False
    )
    assert (run.step, run.agent.epsilon) == (saved["step"], saved["epsilon"])
    assert run.selector.best_score_threshold > -1000


@pytest.mark.parametrize("name", mark_slow(RUN_NAMES))
def test_config_of_released_run_gives_its_settings(released_directory, monkeypatch, name):
    directory = released_directory / name
    monkeypatch.setattr(sys, "argv", ["dueling_carracing.py", "--config", str(directory)])
    settings = make_settings(parse_arguments(Racing, None))
    expected = load_policy(directory / "last.pt").settings
    assert settings.get_values(HARDWARE_SETTINGS) == expected.get_values(HARDWARE_SETTINGS)


@pytest.mark.parametrize("name", mark_slow(RUN_NAMES, lambda name: "stopped" not in name))
def test_train_resumed_released_run_appends_to_its_log(released_directory, tmp_path, name):
    directory = shutil.copytree(released_directory / name, tmp_path / "run")
    log = read_csv(directory / "metrics.csv")
    run = Run.resume(directory, **{} if "stopped" in name else {"total_steps": 500})
    train(run)
    *rows, last_row = read_csv(directory / "metrics.csv")
    assert [{column: row[column] for column in log[0]} for row in rows] == log
    assert last_row["step"] == log[-1]["step"] + 100
    assert None not in (last_row["td_loss"], last_row["predicted_q"])
    assert Run.resume(directory).settings == run.settings
