import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from dueling_carracing import train
from dueling_toolkit.agents.replay import estimate_buffer_bytes
from dueling_toolkit.cli.arguments import make_parser
from dueling_toolkit.cli.train import make_settings
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.evaluation.policy import load_policy
from dueling_toolkit.evaluation.scoring import evaluate
from dueling_toolkit.tasks.atari import Atari
from dueling_toolkit.training.run import Run
from experiments import atari
from experiments.atari_scores import read_paper_table
from tests.helpers import format_flags, run_python

pytest.importorskip("ale_py")
SHAPE = (4, 84, 84)
SHAPES = {"paper": SHAPE, "fast": (2, 42, 42)}


def make_network(preset, **overrides):
    torch.manual_seed(0)
    return Atari.create(preset, bf16=False, **overrides).make_network(SHAPES[preset], 6)


def test_parser_boolean_settings_become_flags():
    namespace = make_parser(Atari, None).parse_args(["--no-layer-norm", "--no-foreground", "--hide-score"])
    assert vars(namespace) == {"layer_norm": False, "foreground": False, "hide_score": True}


def test_help_shows_atari_defaults():
    help_text = " ".join(make_parser(Atari, None).format_help().split())
    assert "(default: 10.0)" in help_text.split("--max-grad-norm")[1].split("--rescale-gradient")[0]


@pytest.mark.parametrize(
    ("agent", "expected_widths"), [("single", [512]), ("single-clip", [1024]), ("duel-clip", [512, 512])]
)
def test_paper_agent_has_published_layers(agent, expected_widths):
    shapes = [tuple(parameter.shape) for parameter in make_network("paper", agent=agent).parameters()]
    assert [shape for shape in shapes if len(shape) == 4] == [(32, 4, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3)]
    assert [shape[0] for shape in shapes if shape[1:] == (3136,)] == expected_widths


def test_paper_preset_million_transitions_fit_in_8_gb():
    buffer_size = Atari.create("paper").buffer_size
    assert buffer_size == 10**6
    assert estimate_buffer_bytes(buffer_size, SHAPE) < 8e9


@pytest.mark.parametrize(
    ("preset", "agent", "expected_count"),
    [("fast", "single-clip", 2), ("fast", "duel-clip", 3), ("paper", "", 0)],
)
def test_layer_norm_is_absent_from_paper_preset(preset, agent, expected_count):
    modules = make_network(preset, agent=agent).modules()
    assert sum(isinstance(module, torch.nn.LayerNorm) for module in modules) == expected_count


@pytest.mark.parametrize(
    ("preset", "game", "is_masked"),
    [("fast", "Pong", True), ("paper", "Pong", False), ("fast", "MsPacman", False)],
)
def test_scoreboard_is_masked_only_in_pong_with_foreground(preset, game, is_masked):
    states, row_count = torch.zeros(3, 1, *SHAPES[preset]), 5 if preset == "fast" else 9
    states[1, ..., :row_count, :] = 1
    states[2, ..., row_count, :] = 1
    blank_q, scoreboard_q, playfield_q = map(make_network(preset, game=game), states)
    assert torch.equal(blank_q, scoreboard_q) == is_masked
    assert not torch.equal(blank_q, playfield_q)


def test_rescale_gradient_scales_only_the_convolutions():
    rescaled, plain = (make_network("paper", rescale_gradient=value) for value in (True, False))
    states = torch.rand(2, *SHAPE)
    for network in (rescaled, plain):
        network(states).square().sum().backward()
    for (name, parameter), reference in zip(rescaled.named_parameters(), plain.parameters(), strict=True):
        expected = 2**-0.5 if "extractor" in name else 1
        assert parameter.grad.norm() / reference.grad.norm() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("name", "minimum", "maximum"), [("single", 100, np.inf), ("duel-clip", 9.9, 10.1)])
def test_gradient_norm_is_clipped_only_for_clip_agents(tmp_path, name, minimum, maximum):
    agent = Run(Atari.create("paper", agent=name, buffer_size=4), tmp_path).agent
    for parameter in agent.updating_net.parameters():
        parameter.data *= 10
    state = np.random.default_rng(0).integers(256, size=SHAPE, dtype=np.uint8)
    agent.buffer.add(state, 0, 1.0, state, True)
    agent.update_net(2)
    gradient = torch.cat([parameter.grad.flatten() for parameter in agent.updating_net.parameters()])
    assert minimum < gradient.double().norm() < maximum


@pytest.mark.parametrize(("agent", "expected"), [("single", 2.5e-4), ("duel-clip", 6.25e-5)])
def test_paper_agent_has_published_learning_rate(agent, expected):
    assert Atari.create("paper", agent=agent).learning_rate == expected


def test_paper_baseline_has_one_output_bias():
    output_layer = make_network("paper", agent="single").q_stream[2]
    assert sorted(parameter.numel() for parameter in output_layer.parameters()) == [1, 6 * 512]


@pytest.mark.parametrize(
    ("make_settings", "expected"),
    [
        (lambda: Atari(), "duel-clip"),
        (lambda: Atari(agent="single"), "single"),
        (lambda: Atari.create(dueling=False), "single-clip"),
        (lambda: replace(Atari(agent="single"), dueling=True), "duel"),
    ],
)
def test_recorded_agent_matches_the_network(make_settings, expected):
    settings = make_settings()
    assert settings.to_dict()["agent"] == expected
    assert Atari.from_dict(settings.to_dict()) == settings
    assert hasattr(settings.make_network(SHAPES["fast"], 6), "value_stream") == expected.startswith("duel")


def test_agent_flag_overrides_config(run_cli, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(Atari().to_dict()))
    resolved = []
    monkeypatch.setattr(atari, "dispatch_command", lambda arguments: resolved.append(make_settings(arguments)))
    run_cli("--config", tmp_path, "--agent", "single", main=atari.main)
    assert resolved == [Atari(agent="single")]


def test_games_flag_all_sweeps_the_papers_games(run_cli, monkeypatch):
    names = []
    monkeypatch.setattr("dueling_toolkit.training.study.run_sweep", lambda job_function, runs, *_: names.extend(runs))
    run_cli("--games", "all", "--seeds", 0, 1, main=atari.main)
    assert len(set(names)) == 2 * 57
    assert "MsPacman-duel-clip-seed1" in names


def test_game_sweep_jobs_with_scheduler_is_rejected(run_cli, monkeypatch):
    status, _, stderr = run_cli("--games", "Pong", "--jobs", 2, "--scheduler", "unused", main=atari.main)
    assert (status, stderr) == (2, "error: --jobs cannot be used with --scheduler\n")


@pytest.mark.slow
def test_games_flag_writes_scores_and_summary(tmp_path):
    overrides = {"num_envs": 4, "batch_size": 16, "learning_starts": 16, "total_steps": 64}
    overrides |= {"eval_episodes": 1, "final_episodes": 1}
    run_python("-m", "experiments.atari", "--games", "pong,", *format_flags(overrides), "--run-dir", tmp_path)
    run_directory = tmp_path / "Pong-duel-clip-seed0"
    saved_report = json.loads((run_directory / "score.json").read_text())
    assert evaluate(load_policy(run_directory), 1)["results"] == saved_report["results"]
    assert (tmp_path / "summary.csv").exists()


@pytest.mark.parametrize(
    "game", [pytest.param(game, marks=[] if game == "pong" else pytest.mark.slow) for game in read_paper_table()]
)
def test_train_each_game_updates_the_network(tmp_path, monkeypatch, game):
    monkeypatch.setattr(Run, "validate", lambda _: {})  # whole games would take minutes
    settings = Atari(
        game=game, num_envs=1, learning_starts=8, train_frequency=4, batch_size=4, total_steps=20, threads=1
    )
    run = Run(settings, tmp_path)
    initial_bias = run.agent.updating_net.value_stream[2].bias.item()
    train(run)
    assert run.updates == 3
    assert run.agent.updating_net.value_stream[2].bias.item() != initial_bias


def test_game_flag_with_seeds_runs_a_study_of_atari(run_cli, monkeypatch):
    runs = {}
    monkeypatch.setattr("dueling_toolkit.training.study.run_sweep", lambda _, variants, *__: runs.update(variants))
    run_cli("--game", "breakout", "--seeds", 3, 4)
    assert [(run.settings.game, run.settings.seed) for run in runs.values()] == [("Breakout", 3), ("Breakout", 4)]


@pytest.mark.parametrize("overrides", [{"frame_stack": 1}, {"foreground": False}])
def test_inactive_frame_differences_are_rejected(overrides):
    with pytest.raises(UsageError, match="--frame-differences would have no effect"):
        Atari.create(frame_differences=True, **overrides)
