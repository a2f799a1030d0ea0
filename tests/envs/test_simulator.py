"""QuickCarRacing against Gymnasium's CarRacing and SyncVectorEnv."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.envs.downsampling import downsample_frames
from dueling_toolkit.envs.physics import compute_rigid_body
from dueling_toolkit.envs.simulator import QuickCarRacing
from dueling_toolkit.envs.single import make_env
from dueling_toolkit.evaluation.policy import load_policy
from tests.training.support import RELEASED_POLICY

ENV_ID = "dueling_carracing:QuickCarRacing-v0"
GAS = np.full(3, 3)


def make_envs(**options):
    return gym.make_vec(ENV_ID, num_envs=3, **options)


def make_oracle(autoreset_mode=AutoresetMode.NEXT_STEP, **options):
    return gym.vector.SyncVectorEnv([lambda: make_env(**options)] * 3, autoreset_mode=autoreset_mode)


def copy_car_state(box2d_env, cars):
    hull, wheels = box2d_env.car.hull, box2d_env.car.wheels
    cars.heading[:], cars.yaw_rate[:] = np.exp(1j * hull.angle), hull.angularVelocity
    cars.position[:] = complex(*hull.position) + compute_rigid_body().center_of_mass * cars.heading
    masses = [part.mass for part in (hull, *wheels)]
    cars.velocity[:] = np.average([complex(*part.linearVelocity) for part in (hull, *wheels)], weights=masses)
    cars.wheel_speeds[:, 0], cars.steer[:] = [wheel.omega for wheel in wheels], wheels[0].joint.angle
    cars.visited[0, : len(box2d_env.road)] = [tile.road_visited for tile in box2d_env.road]


@pytest.mark.parametrize(
    ("behavior", "actions", "frame_skip", "lap_finished"),
    [
        ("policy", "stock", 4, True),
        ("random", "stock", 7, None),
        ("random", "fine", 7, False),
        ("straight", [(0, 0.3, 0), (0, 0, 1)], 4, False),
    ],
)
def test_step_from_same_state_matches_box2d(behavior, actions, frame_skip, lap_finished):
    stock, quick = (make_env(renderer, actions, frame_skip) for renderer in ("stock", "quick"))
    policy, rng = load_policy(RELEASED_POLICY), np.random.default_rng(0)
    box2d_env, cars = stock.unwrapped, quick.unwrapped.simulator.cars
    quick.reset(seed=1)
    (state, _), ended, differences = stock.reset(seed=1), False, []
    while not ended:
        choices = {"random": rng.integers(stock.action_space.n), "straight": int(len(differences) == 9)}
        action = policy(state) if behavior == "policy" else choices[behavior]
        (quick_state, quick_reward, *quick_ending), (state, reward, *ending) = quick.step(action), stock.step(action)
        assert quick_ending == ending
        distance = abs(cars.get_hull_position()[0] - complex(*box2d_env.car.hull.position))
        has_same_tiles = (cars.visited.sum(), quick_reward) == pytest.approx((box2d_env.tile_visited_count, reward))
        pixel_error = np.abs(quick_state[-1] - state[-1].astype(float)).mean()
        gauge_errors = downsample_frames(quick_state[-1])[24:] - downsample_frames(state[-1])[24:].astype(float)
        differences.append((distance, has_same_tiles, pixel_error, gauge_errors))
        copy_car_state(box2d_env, cars)
        ended = any(ending[:2])
    distances, has_same_tiles, pixel_errors, gauge_errors = zip(*differences, strict=True)
    assert ending[2].get("lap_finished") == lap_finished
    assert np.percentile(distances, 90) < 0.01
    assert np.mean(has_same_tiles) > 0.95
    assert np.mean(pixel_errors) < 1.5
    assert np.abs(np.mean(gauge_errors, 0)).max() < 2.5


@pytest.mark.parametrize("seed", [4, [5, 9, 2], [np.int64(5), 9, 2]])
def test_reset_with_seed_matches_sync_vector_env(seed):
    oracle_seed = seed if isinstance(seed, int) else list(map(int, seed))
    np.testing.assert_array_equal(make_envs().reset(seed=seed)[0], make_oracle().reset(seed=oracle_seed)[0])


def test_episode_matches_sync_vector_env():
    envs, oracle, ended = make_envs(frame_skip=16), make_oracle(frame_skip=16), False
    assert envs.reset(seed=4)[0] in oracle.observation_space
    oracle.reset(seed=4)
    while not ended:
        actual, expected = (batch.step(np.array([0, 1, 3])) for batch in (envs, oracle))
        np.testing.assert_allclose(actual[0], expected[0], atol=1)
        np.testing.assert_allclose(actual[1:4], expected[1:4])
        ended = np.any(expected[2:4])


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_autoreset_endings_match_sync_vector_env(mode):
    def record_endings(envs):
        envs.reset(seed=0)
        envs.step(GAS)
        envs.reset(options={"reset_mask": np.array([True, False, False])})
        steps = [envs.step(GAS) for _ in range(5)]
        endings = [(step[1] == 0, *step[2:4], step[4].get("_final_obs")) for step in steps]
        return envs.metadata["autoreset_mode"], endings

    options = {"autoreset_mode": mode, "max_episode_steps": 3}
    np.testing.assert_equal(record_endings(make_envs(**options)), record_endings(make_oracle(**options)))


def test_same_step_autoreset_final_observation_matches_sync_vector_env():
    options = {"autoreset_mode": AutoresetMode.SAME_STEP, "max_episode_steps": 1}
    envs, oracle = make_envs(**options), make_oracle(**options)
    envs.reset(seed=0), oracle.reset(seed=0)
    np.testing.assert_allclose(*(np.stack(batch.step(GAS)[4]["final_obs"]) for batch in (envs, oracle)), atol=1)


def test_disabled_autoreset_rejects_step_after_ending():
    envs = make_envs(autoreset_mode=AutoresetMode.DISABLED, max_episode_steps=1)
    envs.reset(seed=0)
    envs.step(GAS)
    with pytest.raises(gym.error.ResetNeeded):
        envs.step(GAS)


@pytest.mark.parametrize("mask", [np.array([0, 2]), np.array([0, 1, 1]), [True, False, True], np.zeros(3, bool)])
def test_invalid_reset_mask_raises_as_sync_vector_env(mask):
    envs, oracle = make_envs(), make_oracle()
    envs.reset(seed=0), oracle.reset(seed=0)
    with pytest.raises((TypeError, ValueError)) as expected:
        oracle.reset(options={"reset_mask": mask})
    with pytest.raises(expected.type, match="reset_mask"):
        envs.reset(options={"reset_mask": mask})


def test_partial_first_reset_is_rejected():
    with pytest.raises(gym.error.ResetNeeded, match="reset_mask"):
        make_envs().reset(options={"reset_mask": np.array([True, False, True])})


def test_partial_reset_restarts_only_masked_cars():
    envs = make_envs()
    first_states, _ = envs.reset(seed=0)
    moved_states = [envs.step(GAS) for _ in range(9)][-1][0]
    states, _ = envs.reset(seed=0, options={"reset_mask": np.array([True, False, False])})
    np.testing.assert_array_equal(states, [first_states[0], *moved_states[1:]])


@pytest.mark.parametrize(("options", "keeps_track"), [({}, False), ({"track_frames": 8000}, True)])
def test_second_episode_keeps_track_only_on_request(options, keeps_track):
    envs = make_envs(max_episode_steps=1, **options)
    first_states, _ = envs.reset(seed=0)
    envs.step(GAS)
    assert (envs.step(GAS)[0] == first_states).all((1, 2, 3)).tolist() == [keeps_track] * 3


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 250), ({"frame_skip": 16}, 63), ({"max_episode_steps": 300}, 300)]
)
def test_max_episode_steps_counts_steps(options, expected):
    envs = gym.make_vec(ENV_ID, num_envs=1, **options)
    envs.reset(seed=0)
    assert [envs.step([0])[3][0] for _ in range(expected)].index(True) == expected - 1


def test_info_has_mask_for_every_key():
    envs = make_envs(max_episode_steps=1)
    envs.reset(seed=0)
    info, autoreset_info = envs.step(GAS)[4], envs.step(GAS)[4]
    assert {f"_{name}" for name in info if name[0] != "_"} == {name for name in info if name[0] == "_"}
    assert (info["_progress"].tolist(), autoreset_info["_progress"].tolist()) == ([True] * 3, [False] * 3)


def test_writing_to_returned_arrays_does_not_change_later_steps():
    envs, reference = make_envs(), make_envs()
    envs.reset(seed=0)[0].fill(0)
    reference.reset(seed=0)
    for _ in range(3):
        *arrays, info = step = envs.step(GAS)
        np.testing.assert_equal(step, reference.step(GAS))
        for array in (*arrays, *info.values()):
            array.fill(1)


def test_reset_does_not_change_returned_arrays():
    envs = make_envs()
    envs.reset(seed=0)
    states, *_, info = envs.step(GAS)
    expected = states.copy(), {name: value.copy() for name, value in info.items()}
    envs.reset(seed=7)
    np.testing.assert_equal((states, info), expected)


@pytest.mark.parametrize(
    "option", [{"render_mode": "human"}, {"continuous": True}, {"domain_randomize": True}, {"frame_skip": 0}], ids=str
)
def test_unsupported_option_is_rejected_by_name(option):
    with pytest.raises(UsageError, match=min(option)):
        make_envs(**option)


def test_continuous_false_is_accepted():
    assert make_envs(continuous=False).single_action_space == gym.spaces.Discrete(5)


def test_step_before_reset_is_rejected():
    with pytest.raises(gym.error.ResetNeeded):
        QuickCarRacing().step([0])
