import pytest
import torch

from dueling_toolkit.common.processes import MAX_WORKERS
from tests.cli.class_flags import SETTINGS_FLAGS
from tests.helpers import PRETRAINED_POLICY


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("--gamma 1.5", "--gamma must be from 0 to 1"),
        ("--learning-rate nan", "--learning-rate must be"),
        ("--total-timesteps 0", "--total-steps must be"),
        ("--total-steps 1e3 --learning-starts 2000", "before the first update"),
        ("--total-steps 2.5", "--total-steps"),
        ("--total-steps inf", "--total-steps"),
        ("--batch-size many", "--batch-size"),
        ("--advantage median", "one of mean, max"),
        ("--actions coarse", "one of stock, fine"),
        ("--frame-skip 0", "--frame-skip must be"),
        ("--buffer-size 1e9 --no-glance", "--buffer-size"),
        ("--buffer-size 10", "--num-envs"),
        ("--device " + ("cuda" if torch.backends.mps.is_available() else "mps"), "not available"),
        (f"--workers {MAX_WORKERS + 1}", "--workers must be"),
        ("--no-dueling --advantage max", "--advantage max would have no effect"),
        ("--no-glance --mirror", "--mirror would have no effect"),
        ("--renderer stock --random-starts 1", "--random-starts 1.0 would have no effect"),
        ("--resume nowhere", "No such file"),
        ("--resume nowhere --gamma 0.9", "--gamma cannot be used with --resume"),
        ("--resume POLICY", "use --init-from"),
        ("--init-from nowhere.pt", "No such file"),
        ("--init-from POLICY --actions fine", "has 5 actions, and this run has 20"),
        ("--init-from POLICY --no-standardise", "--standardise True, not False"),
        ("--config nowhere.json", "No such file"),
        ("--config POLICY --preset course", "--preset cannot be used with --config"),
        ("--evaluate x.pt --episodes 0", "--episodes: must be"),
        ("--evaluate x.pt --seed -1", "--seed must be"),
        ("--evaluate x.pt --csv grades.xlsx", "ends in .csv"),
        ("--env-wrapper gymnasium.wrappers:ClipReward", "needs --env-id"),
        ("--env-kwargs domain_randomize=True", "needs --renderer stock"),
        ("--env-kwargs randomize", "KEY=VALUE"),
        ("--evaluate . --workers 0", "holds no checkpoint"),
        ("--watch POLICY --video lap.avi", ".gif or .mp4"),
        ("--video lap.gif", "--video cannot be used with training"),
        ("--plot a b.png", "--figure"),
        ("--plot nowhere", "No such file"),
        ("--env-id Pendulum-v1", "discrete actions"),
        ("--env-id CartPol-v1", "CartPole"),
        ("--env-id CartPole-v1 --frame-skip 2", "--frame-skip"),
        ("--jobs 2", "add --seeds or --grid"),
        ("--seeds 0 1 --seed 2", "--seed cannot be used with --seeds"),
        ("--seeds 1 1", "repeated seed"),
        ("--seeds ,", "--seeds"),
        ("--grid seed=1,2", "use --seeds"),
        ("--grid gama=0.9", "'gama=0.9'"),
        ("--grid dueling=true,maybe", "'maybe' is not true or false"),
        ("--grid gamma=0.9,0.90", "repeats a value"),
        ("--grid gamma=0.9,2", "--gamma must be"),
        ("--grid gamma=0.9 --gamma 0.8", "--gamma is set twice"),
        ("--grid env-id=CartPole-v1,Pendulum-v1", "discrete actions"),
    ],
)
def test_main_invalid_flags_print_one_line_and_write_nothing(run_cli, tmp_path, command, expected_message):
    status, stdout, stderr = run_cli(
        *(PRETRAINED_POLICY if argument == "POLICY" else argument for argument in command.split())
    )
    assert expected_message in stderr
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert not any(tmp_path.iterdir())


def test_main_env_id_with_other_task_class_is_rejected(run_cli):
    assert "--env-id cannot be used with BonusSettings" in run_cli(*SETTINGS_FLAGS, "--env-id", "CartPole-v1")[2]
