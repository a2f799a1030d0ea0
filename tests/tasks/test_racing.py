"""Each field that Racing adds has its documented effect on the training data or on the agent."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import dueling_carracing
from dueling_carracing import ACTIONS, Agent, predict_q_values
from dueling_toolkit.agents.networks import CenteredConv2d
from dueling_toolkit.envs.downsampling import ROAD_ROWS, downsample_frames
from dueling_toolkit.envs.single import make_env
from dueling_toolkit.evaluation.policy import load_policy
from dueling_toolkit.tasks.construction import make_agent
from dueling_toolkit.tasks.racing import Racing
from dueling_toolkit.tasks.racing_presets import PRESETS
from dueling_toolkit.tasks.settings import Settings
from dueling_toolkit.training.run import Run
from dueling_toolkit.training.summary import count_parameters
from tests.training.support import (
    RELEASED_POLICY,
    cover_settings,
    get_covered_settings,
    get_stored_transitions,
    train_until_interrupted,
)

ACTION_TABLE = (*ACTIONS["stock"], (0.6, 1, 0), (-0.6, 1, 0))
UNSHAPED_VALUES = PRESETS["course"] | {"renderer": "quick", "glance": True, "actions": ACTION_TABLE, "buffer_size": 100}
OFF_ROAD_ACTIONS = (3,) * 20 + (2,) * 5 + (3,) * 6 + (5,) * 9  # accelerate, leave the road, and slide
PENALTIES = {"grass_penalty": 1.0, "edge_penalty": 1.0, "slide_penalty": 2.0, "miss_penalty": 60.0}


class Transitions(NamedTuple):
    """Each field is indexed by (step, car)."""

    next_states: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


def make_settings(**values):
    return Racing(**UNSHAPED_VALUES | values)


@functools.cache
def collect_transitions(sequence=OFF_ROAD_ACTIONS, **values):
    """Step the training environments as `train` does, with the same action for every car."""
    settings, steps = make_settings(**values), []
    envs = settings.make_envs("train", settings.num_envs)
    envs.reset(seed=0)
    for action in sequence:
        steps.append(envs.step(np.full(envs.num_envs, action))[:4])
        if (ended := steps[-1][2] | steps[-1][3]).any():
            envs.reset(options={"reset_mask": ended})
    return Transitions(*map(np.array, zip(*steps, strict=True)))


def make_network(**values):
    return make_agent(make_settings(device="cpu", **values)).updating_net


def test_every_field_has_effect_test():
    names, inherited_names = ({field.name for field in dataclasses.fields(cls)} for cls in (Racing, Settings))
    assert names - inherited_names == get_covered_settings(globals())


def test_run_stores_steps_of_training_envs(tmp_path):
    class AcceleratingAgent(Agent):
        def take_action(self, state):
            return np.full(len(state), 3)

    settings = make_settings(num_envs=2, mirror=True, smooth_progress=True, reward_scale=0.5)
    run = train_until_interrupted(20, settings, tmp_path, AcceleratingAgent)
    envs = settings.make_envs("train", 2)
    envs.reset(seed=run.env_seed)
    states, rewards, *_ = zip(*(envs.step(np.full(2, 3)) for _ in range(10)), strict=True)
    batch = get_stored_transitions(run.agent.buffer, 20)
    np.testing.assert_allclose(batch.next_states, np.concatenate(states) / 255, rtol=1e-6)
    np.testing.assert_allclose(batch.rewards, np.concatenate(rewards), rtol=1e-6)


@cover_settings("actions", "frame_skip", "glance", "glances")
@pytest.mark.parametrize(("frame_skip", "glance", "glances"), [(4, True, 1), (3, True, 2), (4, False, 1)])
def test_unshaped_training_envs_equal_make_env(frame_skip, glance, glances):
    env = make_env(actions=ACTION_TABLE, frame_skip=frame_skip)
    env.reset(seed=0)
    states, *expected = map(np.array, zip(*(env.step(action)[:4] for action in OFF_ROAD_ACTIONS), strict=True))
    actual = collect_transitions(frame_skip=frame_skip, glance=glance, glances=glances)
    np.testing.assert_equal(actual.next_states[:, 0], downsample_frames(states[:, -glances:]) if glance else states)
    np.testing.assert_allclose(np.array(actual[1:])[..., 0], expected)


@cover_settings(*PENALTIES)
@pytest.mark.parametrize("name", PENALTIES)
def test_penalty_applies_only_off_road(name):
    cost = collect_transitions().rewards - collect_transitions(**{name: 1.0}).rewards
    assert not cost[:15].any()
    assert cost.min() == 0
    assert cost.max() > 0.5


def test_miss_penalty_counts_consecutive_tiles_once():
    assert (collect_transitions().rewards - collect_transitions(miss_penalty=1.0).rewards).sum() == pytest.approx(1)


def test_grass_penalty_counts_each_wheel():
    assert (collect_transitions().rewards - collect_transitions(grass_penalty=1.0).rewards).max() == pytest.approx(4)


@cover_settings("smooth_progress")
def test_smooth_progress_spreads_same_total_over_every_step():
    rewards = collect_transitions(smooth_progress=True).rewards[:20, 0]
    assert (np.diff(rewards[:15]) > 0).all()
    assert rewards.sum() == pytest.approx(collect_transitions().rewards[:20].sum(), abs=10)


@cover_settings("reward_scale")
def test_reward_scale_multiplies_rewards():
    np.testing.assert_allclose(collect_transitions(reward_scale=0.5).rewards, 0.5 * collect_transitions().rewards)


@pytest.mark.parametrize("frame_skip", [3, 4, 5])
def test_smooth_progress_keeps_cost_of_leaving_playfield(frame_skip):
    transitions = collect_transitions((3,) * 150, smooth_progress=True, frame_skip=frame_skip)
    assert transitions.rewards[transitions.terminated][0] == pytest.approx(-100, abs=0.5)


@cover_settings("spin_ends")
@pytest.mark.parametrize("spin_ends", [True, False])
def test_spin_ends_terminates_reversed_car(spin_ends):
    assert collect_transitions((3,) * 18 + (1,) * 40, spin_ends=spin_ends).terminated.any() == spin_ends


@cover_settings("stall_steps")
def test_stall_steps_truncates_parked_car():
    transitions = collect_transitions((0,) * 30, stall_steps=8)
    assert np.flatnonzero(transitions.truncated).tolist() == [8, 17, 26]
    assert not transitions.terminated.any()


@cover_settings("endless")
@pytest.mark.parametrize("endless", [True, False])
def test_endless_truncates_lap_with_unshaped_logged_return(endless):
    network = load_policy(RELEASED_POLICY).network
    envs = make_settings(endless=endless, glances=2, reward_scale=0.1, **PENALTIES).make_envs("train", 1)
    (states, _), terminated, truncated = envs.reset(seed=1), False, False
    while not (terminated or truncated):
        states, _, [terminated], [truncated], info = envs.step(predict_q_values(network, states).argmax(1).numpy())
    assert (terminated, truncated) == (not endless, endless)
    assert 880 < info["episode"]["r"][0] < 950


@cover_settings("renderer")
def test_stock_renderer_has_nearly_same_shaped_rewards():
    quick, stock = (
        collect_transitions(OFF_ROAD_ACTIONS[:35], renderer=renderer, smooth_progress=True, **PENALTIES).rewards
        for renderer in ("quick", "stock")
    )
    assert not np.array_equal(quick, stock)
    np.testing.assert_allclose(quick[:20], stock[:20], atol=0.2)
    assert stock.min() < -40
    assert quick.sum() == pytest.approx(stock.sum(), rel=0.15)


@cover_settings("mirror")
def test_mirrored_right_turn_is_flipped_left_turn():
    mirrored = collect_transitions((3,) * 20 + (1,) * 4, mirror=True, num_envs=2).next_states[-1, 1]
    plain = collect_transitions((3,) * 20 + (2,) * 4, num_envs=2).next_states[-1, 1]
    np.testing.assert_array_equal(mirrored, plain[..., ::-1])
    assert not np.array_equal(mirrored, plain)


@cover_settings("gas_bias")
def test_gas_bias_weights_exploration_of_straight_gas():
    table = [(0.3, 0.5, 0), (0, 1, 0), (-0.3, 0.5, 0), (0, 0, 1)]
    actions = make_agent(make_settings(actions=table, gas_bias=5)).take_action(np.zeros((2000, 1, 27, 28), np.uint8))
    np.testing.assert_allclose(np.bincount(actions) / 2000, np.array([1, 5, 1, 1]) / 8, atol=0.03)


@cover_settings("brightness_jitter")
@pytest.mark.parametrize("direct_glance", [True, False])
def test_brightness_jitter_changes_only_gauges(direct_glance):
    plain, jittered = (
        collect_transitions((3,) * 9, num_envs=8, direct_glance=direct_glance, brightness_jitter=jitter).next_states[-1]
        for jitter in (0, 3)
    )
    np.testing.assert_array_equal(jittered[:, 0, :ROAD_ROWS], plain[:, 0, :ROAD_ROWS])
    assert len(set(jittered[:, 0, ROAD_ROWS, 0].astype(int) - plain[:, 0, ROAD_ROWS, 0])) > 2


@cover_settings("random_starts")
def test_random_starts_moves_every_car():
    plain, moved = (collect_transitions((3,), num_envs=8, random_starts=value).next_states[0] for value in (0, 1))
    assert np.abs(plain - moved.astype(float)).mean((1, 2, 3)).min() > 2


@cover_settings("direct_glance")
def test_direct_glance_approximates_downsampled_frames():
    direct, framed = (collect_transitions(direct_glance=on).next_states for on in (True, False))
    assert 0 < np.abs(direct - framed.astype(float)).mean() < 3


@cover_settings("training_tracks")
@pytest.mark.parametrize(("training_tracks", "expected"), [(0, 8), (2, 2)])
def test_training_tracks_limits_distinct_tracks(training_tracks, expected):
    states = collect_transitions((3,), num_envs=8, training_tracks=training_tracks).next_states[0]
    assert len(np.unique(states, axis=0)) == expected


def test_validation_envs_have_no_shaping_or_augmentation():
    def record_steps(**values):
        envs = make_settings(**values).make_envs("validate", 2)
        envs.reset(seed=0)
        return [envs.step(np.full(2, action))[:4] for action in OFF_ROAD_ACTIONS]

    options = {"mirror": True, "brightness_jitter": 9, "random_starts": 1, "training_tracks": 1, "reward_scale": 0.1}
    options |= {"smooth_progress": True, "stall_steps": 1, "spin_ends": True, **PENALTIES}
    np.testing.assert_equal(record_steps(**options), record_steps())


@cover_settings("pool_input", "hidden_size")
@pytest.mark.parametrize(("pool_input", "input_size"), [(True, 210), (False, 27 * 28)])
def test_mlp_follows_pool_input_and_hidden_size(pool_input, input_size):
    layers = make_network(pool_input=pool_input, hidden_size=24).modules()
    assert [layer.in_features for layer in layers if isinstance(layer, nn.Linear)] == [input_size, 24, 24, 12, 24, 12]


@cover_settings("layer_norm", "center_input")
@pytest.mark.parametrize(("name", "layer_type"), [("layer_norm", nn.LayerNorm), ("center_input", CenteredConv2d)])
@pytest.mark.parametrize("is_enabled", [True, False])
def test_setting_adds_layer(name, layer_type, is_enabled):
    network = make_network(glance=name == "layer_norm", **{name: is_enabled})
    assert any(isinstance(layer, layer_type) for layer in network.modules()) == is_enabled


@cover_settings("standardise")
def test_standardise_centers_glance_of_straight_road():
    states = torch.tensor(collect_transitions().next_states[14]) / 255
    centered, plain = (make_network(standardise=on).feature_extractor[0](states)[0, 0] for on in (True, False))
    assert centered[12:ROAD_ROWS].abs().mean() < 0.5 * plain[12:ROAD_ROWS].abs().mean()


@pytest.mark.parametrize("glance", [True, False])
def test_plain_network_has_nearly_as_many_parameters_as_dueling(glance):
    dueling, plain = (count_parameters(make_network(glance=glance, dueling=on)) for on in (True, False))
    assert plain == pytest.approx(dueling, rel=0.003)


def test_course_preset_builds_course_agent(tmp_path):
    run, course_agent = Run(Racing.create("course"), tmp_path), Agent((4, 84, 84), 5)
    agent = run.agent
    numbers = {name: value for name, value in vars(course_agent).items() if isinstance(value, int | float)}
    assert {name: vars(agent)[name] for name in numbers} == numbers
    assert (agent.loss_fn.delta, type(agent.buffer)) == (1, dueling_carracing.Memory)
    assert (agent.buffer.capacity, agent.optimizer.defaults["lr"]) == (100_000, 2e-4)
    assert agent.action_weights.tolist() == [1] * 5
    assert (run.batch_size, run.train_frequency, run.target_network_frequency) == (32, 4, 5000)
    assert run.settings.total_episodes == 500


@cover_settings("env_kwargs")
def test_env_kwargs_reach_carracing_and_its_report():
    policy = load_policy(RELEASED_POLICY, env_kwargs=["domain_randomize=True"])
    assert policy.settings.make_env("score").unwrapped.domain_randomize
    assert policy.conditions == {"env_kwargs": "domain_randomize=True"}


@cover_settings("stall_penalty")
def test_stall_penalty_applies_only_at_low_speed():
    plain, penalized = (collect_transitions((0,) * 2 + (3,) * 8, stall_penalty=value).rewards for value in (0, 2))
    assert (plain - penalized)[[0, 1, -1], 0] == pytest.approx([2, 2, 0])


@cover_settings("start_spread")
@pytest.mark.parametrize("spread", [0.5, 1.4])
def test_start_spread_scales_largest_heading_error(spread):
    envs = make_settings(random_starts=1, start_spread=spread, training_tracks=1).make_envs("train", 64)
    envs.reset(seed=0)
    errors = np.arccos(envs.unwrapped.cars.get_telemetry()["heading_cosine"])
    assert 0.9 * spread < errors.max() <= spread
