import sys

import pytest

from dueling_toolkit.cli.arguments import make_parser
from dueling_toolkit.cli.main import parse_arguments
from dueling_toolkit.common.errors import format_flag
from dueling_toolkit.tasks.gym_task import GymTask
from dueling_toolkit.tasks.racing import Racing

# The flags in the --help of commit 9a7637f.
RELEASED_FLAGS = """
--preset --config --run-dir --resume --evaluate --episodes --json --watch --video --plot --figure --seed
--total-steps --total-timesteps --total-episodes --init-from --double-q --no-double-q --dueling --no-dueling
--advantage --gamma --n-steps --learning-rate --anneal-fraction --huber-delta --max-grad-norm --rescale-gradient
--no-rescale-gradient --batch-size --train-frequency --target-network-frequency --buffer-size --priority
--learning-starts --start-e --end-e --epsilon-decay --epsilon-drop --weight-average --num-envs --log-every
--eval-freq --eval-episodes --final-episodes --workers --threads --device --bf16 --no-bf16 --tensorboard
--no-tensorboard --actions --frame-skip --renderer --glance --no-glance --glances --standardise --no-standardise
--layer-norm --no-layer-norm --mirror --no-mirror --brightness-jitter --random-starts --gas-bias --reward-scale
--smooth-progress --no-smooth-progress --grass-penalty --edge-penalty --slide-penalty --miss-penalty --stall-steps
--spin-ends --no-spin-ends --endless --no-endless
"""


def get_help_words(run_cli, *arguments):
    return run_cli("--help", *arguments)[1].replace(",", " ").split()


def test_parser_accepts_every_released_flag():
    parser = make_parser(Racing, None)
    for flag in RELEASED_FLAGS.split():
        namespace, unknown_words = parser.parse_known_args([flag, "course" if flag == "--preset" else "1"])
        assert flag not in unknown_words
        assert len(vars(namespace)) == 1


def test_help_lists_every_released_flag(run_cli):
    assert set(RELEASED_FLAGS.split()) - set(get_help_words(run_cli)) == set()


@pytest.mark.parametrize(("settings_class", "arguments"), [(Racing, []), (GymTask, ["--env-id", "CartPole-v1"])])
def test_help_lists_every_setting(run_cli, settings_class, arguments):
    assert set(map(format_flag, settings_class().get_values())) - set(get_help_words(run_cli, *arguments)) == set()


def test_help_gives_default_and_preset_values(run_cli):
    gamma_help = " ".join(get_help_words(run_cli)).partition("discount per step ")[2].partition(")")[0]
    assert gamma_help.startswith(f"(default: {Racing().gamma}")
    assert "textbook: 0.98" in gamma_help


@pytest.mark.parametrize("text", ["0 1 2", "0,1,2", "0, 1, 2", "0 --seeds 1,2"])
def test_seeds_any_list_syntax_gives_same_seeds(monkeypatch, text):
    monkeypatch.setattr(sys, "argv", ["dueling_carracing.py", "--seeds", *text.split()])
    assert parse_arguments(Racing, None).seeds == [0, 1, 2]
