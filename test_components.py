"""The maths of dueling_carracing.py and max_bias_demo.py, each part against a hand calculation or a naive version."""

import copy
import math
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import dueling_carracing
import max_bias_demo
from dueling_carracing import Agent, Batch, DuelingDQN, Memory, Progress, SkipFrame, dueling_sum, resize_frame, train

SHAPE = (4, 84, 84)


@pytest.fixture(autouse=True)
def seed_rngs():
    torch.manual_seed(0)
    np.random.seed(0)
    torch.set_num_threads(1)


def sample_pixels(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


# ----- wrappers


class CountingEnv(gym.Env):
    """Step t returns the state t and the reward t. Step 3 terminates."""

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return 0, {}

    def step(self, action):
        self.step_count += 1
        return self.step_count, self.step_count, self.step_count == 3, False, {}


@pytest.mark.parametrize(
    ("skip", "step_limit", "expected"),
    [(2, 9, (2, 3, False, False)), (4, 9, (3, 6, True, False)), (4, 2, (2, 3, False, True))],
)
def test_skip_frame_sums_rewards_until_either_ending(skip, step_limit, expected):
    env = SkipFrame(gym.wrappers.TimeLimit(CountingEnv(), step_limit), skip)
    env.reset()
    assert env.step(0)[:4] == expected


def test_resize_frame_equals_opencv():
    cv2 = pytest.importorskip("cv2")
    for frame in sample_pixels(20, 96, 96).numpy():
        np.testing.assert_array_equal(resize_frame(frame), cv2.resize(frame, (84, 84), interpolation=cv2.INTER_AREA))


# ----- network


def test_plain_network_has_nearly_as_many_parameters_as_dueling():
    dueling, plain = (nn.utils.parameters_to_vector(DuelingDQN(SHAPE, 5, dueling=on).parameters()) for on in (1, 0))
    assert len(plain) == pytest.approx(len(dueling), rel=0.002)


@pytest.mark.parametrize("dueling", [True, False])
def test_network_returns_one_q_value_per_action(dueling):
    assert DuelingDQN(SHAPE, 5, dueling=dueling)(sample_pixels(3, *SHAPE)).shape == (3, 5)


@pytest.mark.parametrize(
    ("subtract", "expected"),
    [
        ("mean", [[8, 9, 13], [-10, -10, 20]]),
        ("max", [[5, 6, 10], [-30, -30, 0]]),
        ("none", [[11, 12, 16], [30, 30, 60]]),
    ],
)
def test_dueling_sum_equals_hand_calculation(subtract, expected):
    value, advantages = torch.tensor([[10.0], [0.0]]), torch.tensor([[1.0, 2, 6], [30, 30, 60]])
    assert dueling_sum(value, advantages, subtract).tolist() == expected


@pytest.mark.parametrize(("advantage", "reduce"), [("mean", torch.mean), ("max", torch.amax)])
def test_network_q_values_reduce_to_state_value(advantage, reduce):
    network, states = DuelingDQN(SHAPE, 5, advantage=advantage), torch.rand(4, *SHAPE)
    values = network.value_stream(network.feature_extractor(states))
    torch.testing.assert_close(reduce(network(states), 1), values[:, 0])


def test_network_with_advantage_none_adds_both_streams():
    network, states = DuelingDQN(SHAPE, 5, advantage="none"), torch.rand(4, *SHAPE)
    features = network.feature_extractor(states)
    torch.testing.assert_close(network(states), network.value_stream(features) + network.advantage_stream(features))


@pytest.mark.parametrize("advantage", ["mean", "max"])
def test_network_q_values_are_independent_of_batch(advantage):
    network = DuelingDQN(SHAPE, 5, advantage=advantage)
    states = torch.rand(4, *SHAPE) * torch.tensor([1, 0.5, 0.1, 0.01]).view(4, 1, 1, 1)
    torch.testing.assert_close(network(states), torch.cat([network(state[None]) for state in states]))


def sample_course_weights():
    shapes = {
        "feature_extractor.0": (16, 4, 8, 8),
        "feature_extractor.2": (32, 16, 4, 4),
        "feature_extractor.5": (256, 2592),
        "value_stream.0": (256, 256),
        "value_stream.2": (1, 256),
        "advantage_stream.0": (256, 256),
        "advantage_stream.2": (5, 256),
    }
    return {
        f"{layer}.{name}": torch.randn(shape if name == "weight" else shape[:1]) / math.prod(shape[1:]) ** 0.5
        for layer, shape in shapes.items()
        for name in ("weight", "bias")
    }


def compute_course_q(weights, states):
    def apply_layer(name, inputs, stride=None):
        weight, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return torch.conv2d(inputs, weight, bias, stride) if stride else inputs @ weight.T + bias

    features = apply_layer("feature_extractor.2", apply_layer("feature_extractor.0", states, 4).relu(), 2).relu()
    features = apply_layer("feature_extractor.5", features.flatten(1)).relu()
    value, advantages = (
        apply_layer(f"{name}_stream.2", apply_layer(f"{name}_stream.0", features).relu())
        for name in ("value", "advantage")
    )
    return value + advantages - advantages.mean(1)[:, None]


@pytest.mark.parametrize("is_scaled", [True, False])
def test_network_with_course_weights_returns_course_q_values(is_scaled):
    network, weights, states = DuelingDQN(SHAPE, np.int64(5)), sample_course_weights(), sample_pixels(3, *SHAPE)
    network.load_state_dict(weights)
    torch.testing.assert_close(network(states / 255 if is_scaled else states), compute_course_q(weights, states / 255))


# ----- agent


class QTable(nn.Module):
    """A network whose Q-values are the row of a table that a one-pixel state indexes."""

    def __init__(self, rows):
        super().__init__()
        self.rows = nn.Parameter(torch.tensor(rows))

    def forward(self, states):
        return self.rows[(255 * states.flatten()).round().long()]


def make_table_agent(agent_class=Agent, **options):
    """In state 1 the online network selects action 0. The target network's value for it is 4, and its maximum 10."""
    network = QTable([[0.0, 0.25], [7.0, 2.0]])
    agent = agent_class((1, 1), 2, gamma=0.5, capacity=8, network=network, device="cpu", **options)
    agent.frozen_net.rows.copy_(torch.tensor([[50.0, 50.0], [4.0, 10.0]]))
    return agent


@pytest.mark.parametrize(("double_q", "expected"), [(True, [3, 2, 5]), (False, [6, 2, 8])])
def test_compute_target_equals_hand_calculation(double_q, expected):
    states, rewards, dones = torch.full((3, 1, 1), 1 / 255), torch.tensor([1.0, 2, 3]), torch.tensor([0.0, 1, 0])
    batch = Batch(0 * states, torch.zeros(3).long(), rewards, states, dones)
    assert make_table_agent(double_q=double_q).compute_target(batch).tolist() == expected


@pytest.mark.parametrize(("huber_delta", "expected"), [(1, (0.125 + 2.5) / 2), (10, (0.125 + 4.5) / 2)])
def test_compute_loss_equals_huber_loss(huber_delta, expected):
    agent = make_table_agent(huber_delta=huber_delta)
    assert agent.compute_loss(torch.tensor([0.5, -2]), torch.tensor([0.0, 1])).item() == expected


@pytest.mark.parametrize(
    ("double_q", "ending", "target"),
    [
        (True, "none", 1 + 0.5 * 4),
        (False, "none", 1 + 0.5 * 10),
        (True, "truncated", 3),
        (False, "truncated", 6),
        (True, "terminated", 1),
        (False, "terminated", 1),
    ],
)
def test_update_net_loss_and_gradient_equal_hand_calculation(double_q, ending, target):
    agent = make_table_agent(double_q=double_q)
    agent.buffer.add([[0]], 1, 1.0, [[1]], ending == "terminated", truncated=ending == "truncated")
    error = target - 0.25
    assert agent.update_net(3) == pytest.approx(error - 0.5 if error > 1 else error**2 / 2)
    assert agent.updating_net.rows.grad.flatten().tolist() == pytest.approx([0, -min(error, 1), 0, 0])


def test_update_net_minimizes_overridden_loss_to_overridden_target():
    class Variant(Agent):
        def compute_target(self, batch):
            return 10 * batch.rewards

        def compute_loss(self, q, target):
            return (q - target) ** 2

    agent = make_table_agent(Variant)
    agent.buffer.add([[0]], 1, 1.0, [[1]], False)
    assert agent.update_net(3) == 9.75**2


def test_update_net_rejects_target_that_would_broadcast():
    agent = make_table_agent()
    agent.compute_target = lambda batch: batch.rewards[:, None]
    agent.buffer.add([[0]], 1, 1.0, [[1]], False)
    with pytest.raises(ValueError, match=r"\(3,\), not \(3, 1\)"):
        agent.update_net(3)


def test_update_net_clips_gradient_to_max_grad_norm():
    agent = make_table_agent(max_grad_norm=0.1)
    agent.buffer.add([[0]], 1, 1.0, [[1]], False)
    agent.update_net(3)
    assert agent.updating_net.rows.grad.norm().item() == pytest.approx(0.1, rel=1e-4)


def test_update_net_by_default_equals_course_update():
    agent, online, frozen = Agent(SHAPE, 5, capacity=99, device="cpu"), sample_course_weights(), sample_course_weights()
    agent.updating_net.load_state_dict(online)
    agent.frozen_net.load_state_dict(frozen)
    for index in range(12):
        state, next_state = sample_pixels(2, *SHAPE).numpy()
        agent.buffer.add(state, index % 5, index / 3 - 2, next_state, index % 4 == 0)
    adam = torch.optim.Adam([weight.requires_grad_() for weight in online.values()], 2e-4)
    s0, actions, rewards, s1, terminated = copy.deepcopy(agent.buffer).get(8)
    with torch.no_grad():
        next_q = compute_course_q(frozen, s1)[range(8), compute_course_q(online, s1).argmax(1)]
    error = (compute_course_q(online, s0)[range(8), actions] - rewards - 0.95 * (1 - terminated) * next_q).abs()
    loss = torch.where(error < 1, error**2 / 2, error - 0.5).mean()
    loss.backward()
    adam.step()
    assert agent.update_net(8) == pytest.approx(loss.item(), rel=1e-5)
    for name, weight in agent.updating_net.named_parameters():
        torch.testing.assert_close(weight.grad, online[name].grad)
        assert (weight - online[name]).abs().mean() < 1e-6  # Adam's first step is 2e-4


def test_sync_copies_online_weights_to_target_network():
    agent = make_table_agent()
    agent.sync()
    assert agent.frozen_net.rows.tolist() == [[0, 0.25], [7, 2]]


@pytest.mark.parametrize("action_count", [1, 4, 7, 20])
def test_take_action_explores_every_action(action_count):
    agent = Agent((1, 1), action_count, network=QTable([[0.0] * action_count]), device="cpu")
    assert set(agent.take_action(np.zeros((500, 1, 1), np.uint8))) == set(range(action_count))


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"epsilon_decay": 0.999}, 0.999**500),
        ({"epsilon_decay": 1, "epsilon_drop": 1e-3}, 0.5),
        ({"epsilon_decay": 0.9, "epsilon_min": 0.2}, 0.2),
    ],
)
def test_take_action_decays_epsilon_once_per_state(schedule, expected):
    agent = make_table_agent(**schedule)
    agent.take_action(np.zeros((500, 1, 1), np.uint8))
    assert agent.epsilon == pytest.approx(expected)


def test_take_action_explores_with_probability_epsilon_in_each_row():
    actions = make_table_agent(epsilon=0.4).take_action(np.zeros((4000, 1, 1), np.uint8))
    assert np.mean(actions != 1) == pytest.approx(0.4 / 2, abs=0.03)  # half of the random actions are the greedy one


def test_take_action_for_one_state_returns_int():
    assert type(make_table_agent().take_action([[0]])) is int


def test_take_action_with_zero_epsilon_is_greedy():
    assert make_table_agent(epsilon=0, epsilon_min=0).take_action([[[0]], [[1]], [[0]]]).tolist() == [1, 0, 1]


def test_take_action_with_nan_q_values_raises():
    with pytest.raises(FloatingPointError, match="NaN"):
        Agent((1, 1), 2, network=QTable([[0.0, math.nan]])).take_action([[0]])


@pytest.mark.parametrize(
    ("state", "expected_message"),
    [
        (np.full(SHAPE, 0.5), "float64"),
        (np.ones(SHAPE, np.float32), "float32"),
        (np.full(SHAPE, 256), "int64"),
        (np.zeros((84, 84, 4), np.uint8), "84, 84, 4"),
        (np.zeros((84, 84), np.uint8), "shape"),
    ],
)
def test_agent_rejects_state_with_wrong_dtype_or_shape(state, expected_message):
    agent = Agent(SHAPE, 5, capacity=4)
    with pytest.raises(ValueError, match=expected_message):
        agent.take_action(state)
    with pytest.raises(ValueError, match=expected_message):
        agent.buffer.add(state, 0, 0.0, state, False)
    assert agent.buffer.count == 0


def test_load_state_dict_continues_with_identical_updates():
    original, restored = make_table_agent(lr=0.1), make_table_agent(lr=0.1)
    for agent in (original, restored):
        agent.buffer.add([[1]], 0, 1.0, [[1]], False)
    original.sync()
    original.update_net(2)
    restored.load_state_dict(copy.deepcopy(original.state_dict()))
    assert [restored.update_net(2) for _ in range(4)] == [original.update_net(2) for _ in range(4)]


def test_load_state_dict_restores_added_attributes():
    original, restored = make_table_agent(), make_table_agent()
    original.epsilon, original.temperature = 0.3, 0.08
    restored.load_state_dict(original.state_dict())
    assert (restored.epsilon, restored.temperature) == (0.3, 0.08)


def test_state_dict_omits_replay_memory():
    assert "buffer" not in make_table_agent().state_dict()


# ----- memory


@pytest.mark.parametrize("state_type", ["stacks", "repeated frames", "non-overlapping", "vectors"])
@pytest.mark.parametrize("seed", range(5))
def test_memory_equals_naive_list(seed, state_type):
    rng, is_vector = np.random.default_rng(seed), state_type == "vectors"
    capacity, env_count, depth = rng.integers((4, 1, 1), (25, 5, 5)).tolist()
    shape = (3,) if is_vector else (depth, 2)
    memory, log = Memory(capacity, shape), []

    def sample_states():
        if is_vector:
            return rng.normal(0, 100, (env_count, *shape)).astype(np.float32)
        return rng.integers(3 if state_type == "repeated frames" else 256, size=(env_count, *shape), dtype=np.uint8)

    s0 = sample_states()
    for _ in range(30):
        s1 = sample_states()
        if state_type in ("stacks", "repeated frames") and rng.random() < 0.8:
            s1[:, :-1] = s0[:, 1:]
        terminated, truncated = rng.random((2, env_count)) < 0.1
        actions = len(log) + np.arange(env_count)  # each action identifies its transition
        columns = (s0, actions, rng.normal(size=env_count), s1, terminated)
        memory.add(*(column[0] if env_count == 1 else column for column in (*columns, truncated)))
        log += zip(*columns, strict=True)
        s0 = s1.copy()
        s0[terminated | truncated] = sample_states()[terminated | truncated]

        actual = memory.get(400)
        assert set(actual.actions.tolist()) == set(range(len(log))[-capacity:])
        expected = Batch(*map(np.array, zip(*(log[index] for index in actual.actions), strict=True)))
        scale = np.float32(1 if is_vector else 255)
        np.testing.assert_allclose(actual.states, expected.states / scale, rtol=1e-6)
        np.testing.assert_allclose(actual.next_states, expected.next_states / scale, rtol=1e-6)
        np.testing.assert_allclose([actual.rewards, actual.dones], [expected.rewards, expected.dones], atol=1e-6)


def test_memory_samples_stored_transitions_uniformly():
    memory, states = Memory(30, (1, 1)), np.zeros((20, 1, 1), int)
    memory.add(states, np.arange(20), 0.0, states, True)
    np.testing.assert_allclose(np.bincount(memory.get(25_000).actions) / 25_000, [1 / 20] * 20, atol=0.008)


def test_memory_once_full_stays_under_7600_bytes_per_transition():
    frames = sample_pixels(104, 84, 84).numpy()
    tracemalloc.start()
    memory = Memory(1000, SHAPE)
    for index in range(3000):
        step = index % 100  # episodes of 100 steps, which start with four copies of a frame
        s0, s1 = (frames[np.maximum(np.arange(last - 3, last + 1), 0)] for last in (step, step + 1))
        memory.add(s0, 0, 0.0, s1, step == 99)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 84 * 84 * 1000 < peak_bytes < 7600 * 1000


# ----- loop


class AlternatingEnv(gym.Env):
    """Step t returns the state t. Episodes of three steps terminate and are truncated in turn."""

    observation_space, action_space = gym.spaces.Box(0, 255, (1, 1), np.uint8), gym.spaces.Discrete(2)
    episode_count = 0

    def reset(self, *, seed=None, options=None):
        self.step_count, self.episode_count = 0, self.episode_count + 1
        return np.zeros((1, 1), np.uint8), {}

    def step(self, action):
        self.step_count += 1
        has_ended, is_odd = self.step_count == 3, self.episode_count % 2 == 1
        state, reward = np.full((1, 1), self.step_count, np.uint8), 10.0 * self.step_count + action
        return state, reward, has_ended and is_odd, has_ended and not is_odd, {}


class ShortProgress(Progress):
    total_episodes, batch_size, learning_starts, train_frequency, target_network_frequency = 4, 2, 3, 2, 5


@pytest.fixture
def short_run(monkeypatch, tmp_path):
    """Return a run of 12 greedy steps, whose weights go to a temporary directory."""
    monkeypatch.chdir(tmp_path)
    make_env = lambda: gym.wrappers.RecordEpisodeStatistics(AlternatingEnv())  # noqa: E731
    monkeypatch.setattr(dueling_carracing, "make_course_env", make_env)
    network = QTable([[0.0, 1], [1, 0], [0, 1], [0, 0]])
    return ShortProgress(Agent((1, 1), 2, epsilon=0, epsilon_min=0, capacity=12, network=network, device="cpu"))


def test_train_stores_each_transition_and_only_terminations_as_done(short_run):
    train(short_run)
    short_run.agent.buffer.sample_indices = np.arange
    states, actions, rewards, next_states, dones = short_run.agent.buffer.get(12)
    assert (255 * states).flatten().round().tolist() == [0, 1, 2] * 4
    assert (255 * next_states).flatten().round().tolist() == [1, 2, 3] * 4
    assert (actions.tolist(), rewards.tolist()) == ([1, 0, 1] * 4, [11, 20, 31] * 4)
    assert dones.tolist() == [0, 0, 1, 0, 0, 0] * 2


def test_train_updates_and_syncs_at_their_frequencies(short_run):
    agent, updates, syncs = short_run.agent, [], []
    agent.update_net = lambda batch_size: updates.append((agent.buffer.count, batch_size)) or 0.0
    agent.sync = lambda: syncs.append(agent.buffer.count)
    train(short_run)
    assert (updates, syncs) == ([(4, 2), (6, 2), (8, 2), (10, 2)], [5, 10])


def test_train_continues_after_failed_save(short_run, monkeypatch, capsys):
    errors, save = [PermissionError("locked"), RuntimeError("file write failed")], torch.save

    def save_or_fail(*arguments):
        if errors:
            raise errors.pop()
        save(*arguments)

    monkeypatch.setattr(torch, "save", save_or_fail)
    train(short_run)
    assert capsys.readouterr().err.count("was not updated") == 2
    torch.testing.assert_close(torch.load(short_run.path), short_run.agent.updating_net.state_dict())


# ----- max_bias_demo


@pytest.mark.parametrize(
    ("k", "expected"),
    [(1, 0), (2, math.pi**-0.5), (3, 1.5 * math.pi**-0.5), (4, 6 * math.atan(2**0.5) * math.pi**-1.5), (10, 1.538753)],
)
def test_expected_bias_equals_closed_form(k, expected):
    assert max_bias_demo.compute_expected_bias(k) == pytest.approx((expected, 0), abs=1e-6)


def test_double_estimator_with_gap_underestimates_by_closed_form():
    error_probability = math.erfc(0.5) / 2
    assert max_bias_demo.compute_expected_bias(2, 1.0)[1] == pytest.approx(-error_probability)


@pytest.mark.parametrize(("k", "gap"), [(1, 0), (4, 0), (10, 1), (300, 2)])
def test_simulate_agrees_with_expected_bias(k, gap):
    sample = max_bias_demo.simulate(k, gap, 30_000, seed=0)
    errors = np.abs(sample.mean - max_bias_demo.compute_expected_bias(k, gap))
    np.testing.assert_array_less(errors, 4 * sample.std / 30_000**0.5)


def test_simulate_without_gap_gives_double_estimator_unit_std():
    assert max_bias_demo.simulate(4, 0, 30_000, seed=0).std[1] == pytest.approx(1, abs=0.02)


def test_simulate_memory_is_independent_of_trial_count():
    peaks = []
    for trial_count in (100_000, 1_000_000):
        tracemalloc.start()
        max_bias_demo.simulate(4, 0, trial_count, seed=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]
