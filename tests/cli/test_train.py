import dataclasses
import json
import re
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from dueling_carracing import DuelingDQN
from dueling_toolkit.cli import train as train_command
from dueling_toolkit.cli.main import parse_arguments
from dueling_toolkit.common.csv_files import read_csv
from dueling_toolkit.tasks.gym_task import GymTask
from dueling_toolkit.tasks.racing import Racing
from dueling_toolkit.training.finishing import write_score
from tests.cli.class_flags import CLASS_FLAGS, SETTINGS_FLAGS, USER_FILE
from tests.helpers import PRETRAINED_POLICY, SMOKE_TEST_OVERRIDES, format_flags, load_checkpoint, read_directory

CARTPOLE_FLAGS = format_flags(
    {"total_steps": 128, "num_envs": 8, "learning_starts": 32, "batch_size": 16, "eval_freq": 10**6}
    | {"eval_episodes": 1, "final_episodes": 2, "workers": 0, "train_frequency": 16, "max_episode_steps": 10}
)


@pytest.fixture
def skip_figures(monkeypatch):
    monkeypatch.setattr(train_command, "finish", write_score)


@pytest.fixture
def resolve_flags(monkeypatch):
    def parse_and_resolve(*arguments):
        monkeypatch.setattr(sys, "argv", ["dueling_carracing.py", *map(str, arguments)])
        return train_command.make_settings(parse_arguments(Racing, None))

    return parse_and_resolve


def edit_config(directory, **values):
    path = Path(directory, "config.json")
    config = json.loads(path.read_text()) | values
    path.write_text(json.dumps({name: value for name, value in config.items() if value is not None}))


def test_finished_run_has_expected_files(shared_run_directory):
    expected = {"config.json", "metrics.csv", "best.pt", "last.pt", "score.json", "curve.png", "lap.gif"}
    assert {path.name for path in shared_run_directory.iterdir()} - {".lock"} == expected


def test_finished_run_logs_every_period(shared_run_directory):
    assert [row["step"] for row in read_csv(shared_run_directory / "metrics.csv")] == [100, 200, 300, 400]


def test_finished_run_records_library_versions(shared_run_directory):
    assert json.loads((shared_run_directory / "config.json").read_text())["versions"]["torch"] == torch.__version__


def test_training_output_has_summary_score_and_next_commands(run_cli, skip_figures):
    status, stdout, _ = run_cli(*format_flags(SMOKE_TEST_OVERRIDES), "--total-steps", "4e1", "--run-dir", "мой run")
    assert status == 0
    assert re.search(r"[\d,]+ parameters with --dueling, [\d,]+ without; replay memory", stdout)
    assert re.search(r"with frame_skip 16\nlaps finished 0 of 1.*\n  track 0: ", stdout)
    assert re.search(r"--watch ['\"]мой run.best\.pt['\"]\n", stdout)
    assert not {"\r", "\x1b"} & set(stdout)


def test_training_unencodable_output_finishes(run_cli, skip_figures, monkeypatch):
    with open("output.txt", "w", encoding="cp1252") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", file)
        assert run_cli(*SETTINGS_FLAGS, "--run-dir", "я")[0] == 0
    assert r"\u044f" in Path("output.txt").read_text().partition("Next:")[2]


def test_training_existing_run_is_not_overwritten(run_cli, finished_run_directory):
    expected = read_directory(finished_run_directory)
    status, _, stderr = run_cli("--run-dir", finished_run_directory)
    assert status == 2
    assert "--resume" in stderr
    assert read_directory(finished_run_directory) == expected


def test_training_divergence_exits_1_and_names_step(run_cli):
    status, _, stderr = run_cli(*SETTINGS_FLAGS, "--agent-class", f"{USER_FILE}:DivergingAgent")
    assert status == 1
    assert re.fullmatch(r"error: .*step 32.*\n", stderr)


def test_training_task_without_rendering_exits_0_without_video(run_cli):
    assert run_cli(*SETTINGS_FLAGS, "--run-dir", "run")[0] == 0
    assert (Path("run/curve.png").exists(), Path("run/lap.gif").exists()) == (True, False)


@pytest.mark.parametrize(("arguments", "is_same"), [([], True), (["--seed", 1], False)])
def test_config_repeats_run_unless_flag_overrides_it(run_cli, skip_figures, arguments, is_same):
    run_cli(*SETTINGS_FLAGS, "--gamma", 0.25, "--run-dir", "first")
    run_cli(*SETTINGS_FLAGS, "--config", "first/config.json", "--run-dir", "second", *arguments)
    first, second = (load_checkpoint(Path(name, "last.pt"))["driver"] for name in ("first", "second"))
    assert all(torch.equal(first[name], second[name]) for name in first) == is_same


def test_config_from_other_machine_uses_local_hardware(finished_run_directory, resolve_flags):
    edit_config(finished_run_directory, device="mps", threads=99, workers=55)
    settings, default = resolve_flags("--config", finished_run_directory), Racing()
    assert (settings.device, settings.threads, settings.workers) == (default.device, default.threads, default.workers)


def test_config_actions_contradicting_controls_is_rejected(finished_run_directory, run_cli):
    edit_config(finished_run_directory, actions="fine")
    assert "describe different tables" in run_cli("--config", finished_run_directory)[2]


def test_config_edited_controls_take_effect(finished_run_directory, resolve_flags):
    edit_config(finished_run_directory, controls=[[0, 1, 0]])
    assert resolve_flags("--config", finished_run_directory).controls.tolist() == [[0, 1, 0]]


def test_config_with_init_from_keeps_edits_and_lowers_epsilon(finished_run_directory, resolve_flags):
    edit_config(finished_run_directory, actions="fine", controls=None, end_e=0.03)
    settings = resolve_flags("--config", finished_run_directory, "--init-from", PRETRAINED_POLICY)
    assert (len(settings.controls), settings.start_e) == (20, 0.03)


def test_config_with_env_id_selects_gym_task(tmp_path, resolve_flags):
    (tmp_path / "a.json").write_text('{"env_id": "Acrobot-v1"}')
    assert resolve_flags("--config", tmp_path / "a.json") == GymTask(env_id="Acrobot-v1")


def test_config_with_weights_file_suggests_init_from(run_cli):
    torch.save(DuelingDQN((4, 84, 84), 5).state_dict(), "model.pt")
    assert "use --init-from" in run_cli("--config", "model.pt")[2]


def test_plain_dataclass_field_flag_reaches_agent_and_metrics(run_cli, skip_figures):
    run_cli(*CLASS_FLAGS, "--bonus", 0.5, "--run-dir", "run")
    assert read_csv(Path("run/metrics.csv"))[-1]["bonus"] == 0.5


def test_resume_with_class_flags_continues_with_same_classes(run_cli, skip_figures):
    run_cli(*CLASS_FLAGS, "--bonus", 0.5, "--run-dir", "run")
    assert run_cli(*CLASS_FLAGS, "--resume", "run", "--total-steps", 240)[0] == 0
    assert [(row["step"], row["bonus"]) for row in read_csv(Path("run/metrics.csv"))] == [(160, 0.5), (240, 0.5)]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--resume", "run"], "-class FILE.py:Bonus"),
        (["--resume", "run", *SETTINGS_FLAGS], "--agent-class FILE.py:BonusAgent"),
        (["--config", "run", *SETTINGS_FLAGS], "--agent-class FILE.py:BonusAgent"),
        (["--config", "run"], "--settings-class FILE.py:BonusSettings"),
        (["--evaluate", "run", "--workers", 0], "--settings-class FILE.py:BonusSettings"),
        (["--watch", "run"], "--settings-class FILE.py:BonusSettings"),
    ],
)
def test_command_without_recorded_class_names_flag(run_cli, skip_figures, arguments, expected_message):
    run_cli(*CLASS_FLAGS, "--run-dir", "run")
    assert expected_message in run_cli(*arguments)[2]


def test_suggested_evaluate_command_repeats_recorded_score(run_cli, skip_figures):
    stdout = run_cli(*CLASS_FLAGS, "--run-dir", "run")[1]
    assert "BonusAgent" in stdout.splitlines()[-1].partition("--evaluate")[2]
    report = json.loads(run_cli("--evaluate", "run", *CLASS_FLAGS, "--episodes", 8, "--json")[1])
    assert report["results"] == json.loads(Path("run/score.json").read_text())["results"]


def test_env_id_run_resumes_without_flag(run_cli, skip_figures):
    run_cli("--env-id", "CartPole-v1", *CARTPOLE_FLAGS, "--run-dir", "run")
    assert run_cli("--resume", "run", "--total-steps", 192)[0] == 0
    assert load_checkpoint("run/last.pt")["step"] == 192


def test_env_id_run_is_scored_on_recorded_task(run_cli, skip_figures):
    run_cli("--env-id", "MountainCar-v0", *CARTPOLE_FLAGS, "--run-dir", "run")
    report = json.loads(run_cli("--evaluate", "run", "--episodes", 2, "--json")[1])
    assert (report["mean"], report["conditions"]["env_id"]) == (-10, "MountainCar-v0")


@pytest.mark.parametrize("class_flags", [(), ("--agent-class", f"{USER_FILE}:BonusAgent")])
def test_env_id_run_is_watched_as_video(run_cli, skip_figures, class_flags):
    run_cli("--env-id", "MountainCar-v0", *CARTPOLE_FLAGS, "--run-dir", "run")
    assert run_cli("--watch", "run", "--video", "episode.gif", *class_flags)[0] == 0
    with Image.open("episode.gif") as gif:
        assert gif.n_frames == 11


def test_grid_over_actions_changes_no_other_setting(run_cli, monkeypatch):
    variants = []
    monkeypatch.setattr(
        "dueling_toolkit.cli.train.Study.run", lambda study, *_: variants.extend(study.variants.values())
    )
    run_cli("--grid", "actions=stock,fine")
    stock, fine = (settings for settings, _ in variants)
    assert dataclasses.replace(stock, actions="fine") == fine
