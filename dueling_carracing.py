"""Dueling Double DQN that learns to drive Gymnasium's CarRacing from pixels.

    python dueling_carracing.py                      train a policy, into a new directory under runs/
    python dueling_carracing.py --preset course      train with the course's settings
    python dueling_carracing.py --check FILE.py      find the mistakes in your own version of the course's file
    python dueling_carracing.py --evaluate FILE...   score policies on 100 tracks
    python dueling_carracing.py --watch FILE         show one lap, in a window or with --video lap.gif

This file is the algorithm, with the course file's names and order: SkipFrame, DuelingDQN, Memory, Agent, the loop.
Copied alone, it trains one car with the course's settings, which are the default values here.

The dueling_toolkit package adds the flags, and runs this code on hundreds of cars with a smaller network. That is why
`take_action` and `add` also accept a batch, with one row per car. Edits to the methods of DuelingDQN, Memory and Agent
apply to every preset. Edits to the wrappers and to default values apply to training with --preset course.
"""

import contextlib
import copy
import functools
import importlib.util
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

# Each action is Gymnasium's (steer, gas, brake). Add a table here and select it with `--actions NAME`.
ACTIONS: dict[str, Sequence[tuple[float, float, float]]] = {
    "stock": [(0, 0, 0), (0.6, 0, 0), (-0.6, 0, 0), (0, 0.2, 0), (0, 0, 0.8)],  # coast, right, left, gas, brake
    "fine": [
        (steer, gas, brake)
        for steer in (0, 0.08, -0.08, 0.25, -0.25)
        for gas, brake in ((0, 0), (0.4, 0), (1, 0), (0, 0.6))
    ],
}


class SkipFrame(gym.Wrapper):
    """Repeat each action for `skip` frames, or until the episode ends, and sum the rewards."""

    def __init__(self, env: gym.Env, skip: int) -> None:
        super().__init__(env)
        self.skip = skip
        self.metadata = env.metadata | {"render_fps": env.metadata.get("render_fps", 50) / skip}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total_reward = 0.0
        for _ in range(self.skip):
            state, reward, terminated, truncated, info = self.env.step(action)
            total_reward += float(reward)
            if terminated or truncated:
                break
        return state, total_reward, terminated, truncated, info


def resize_frame(frame: np.ndarray) -> np.ndarray:
    """Area-average (96, 96) to (84, 84). The result equals that of ResizeObservation, which would need OpenCV."""
    for _ in range(2):  # rows, then columns. 96 * 7 = 84 * 8, so repeat each 7 times and average groups of 8
        frame = frame.repeat(7, axis=0).reshape(84, 8, -1).mean(axis=1, dtype=np.float32).T
    return frame.round().astype(np.uint8)


def wrap_env(env: gym.Env, frame_skip: int = 4) -> gym.Env:
    """Apply the course's pipeline: RGB frames (96, 96, 3) become uint8 states (4, 84, 84)."""
    env = SkipFrame(env, frame_skip)
    env = gym.wrappers.GrayscaleObservation(env)
    env = gym.wrappers.TransformObservation(env, resize_frame, gym.spaces.Box(0, 255, (84, 84), np.uint8))
    return gym.wrappers.FrameStackObservation(env, 4)


def make_course_env() -> gym.Env:
    """Return the course's environment, whose info["episode"]["r"] is the return of an episode that just ended."""
    controls = np.array(ACTIONS["stock"], float)
    env = gym.make("CarRacing-v3")  # with the next line, the same as continuous=False, but with our own table
    env = gym.wrappers.TransformAction(env, lambda index: controls[index], gym.spaces.Discrete(len(controls)))
    return gym.wrappers.RecordEpisodeStatistics(wrap_env(env))


def to_batch(states: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return one state or B states as (B, *shape): uint8 for pixels, and float32 for other tasks' vectors."""
    states = np.asarray(states)
    if shape not in (states.shape, states.shape[1:]):
        raise ValueError(f"a state must have shape {shape}, alone or in a batch, not {states.shape}")
    if len(shape) == 1:
        return np.array(states / 255 if states.dtype == np.uint8 else states, np.float32).reshape(-1, *shape)
    if states.dtype != np.uint8 and not (states.dtype.kind in "iu" and 0 <= states.min() <= states.max() <= 255):
        raise ValueError(f"image states must be uint8, or other integers from 0 to 255; got {states.dtype}")
    return np.require(states, np.uint8, ["C", "WRITEABLE"]).reshape(-1, *shape)


def scale_pixels(states: Tensor) -> Tensor:
    """Divide uint8 pixels by 255. Floats pass unchanged, so a second call does nothing."""
    return states.float().div_(255) if states.dtype == torch.uint8 else states


@torch.no_grad()
def predict_q_values(network: nn.Module, states: np.ndarray) -> Tensor:
    inputs = scale_pixels(torch.as_tensor(states, device=next(network.parameters()).device))
    q = network(inputs).cpu()
    if not q.isfinite().all():
        raise FloatingPointError("the network's output contains NaN or infinity")
    return q


def dueling_sum(value: Tensor, advantages: Tensor, subtract: str = "mean") -> Tensor:
    """Q(s, a) = V(s) + A(s, a) - mean A(s, .), the chapter's (8.5). Shapes: (B, 1) and (B, actions)."""
    if subtract == "mean":
        return value + advantages - advantages.mean(-1, keepdim=True)
    if subtract == "max":
        return value + advantages - advantages.amax(-1, keepdim=True)
    assert subtract == "none", f"subtract must be mean, max or none, not {subtract!r}"
    return value + advantages


def make_conv_trunk(in_dim: Sequence[int]) -> nn.Sequential:
    """Return the course's feature extractor, from (B, 4, 84, 84) to (B, 256)."""
    layers = nn.Sequential(nn.Conv2d(in_dim[0], 16, kernel_size=8, stride=4), nn.ReLU())
    layers.extend([nn.Conv2d(16, 32, kernel_size=4, stride=2), nn.ReLU(), nn.Flatten()])
    feature_count = layers(torch.zeros(1, *in_dim)).numel()  # 2592
    return layers.extend([nn.Linear(feature_count, 256), nn.ReLU()])


class DuelingDQN(nn.Module):
    """Map states (B, *in_dim), with pixels from 0 to 1, to Q-values (B, out_dim)."""

    def __init__(
        self,
        in_dim: Sequence[int],
        out_dim: int,
        *,  # The course's network has none of the following.
        trunk: Callable[[Sequence[int]], nn.Module] = make_conv_trunk,
        hidden: int = 256,
        dueling: bool = True,
        advantage: str = "mean",
    ) -> None:
        super().__init__()
        self.dueling, self.advantage = dueling, advantage
        self.feature_extractor = trunk(in_dim)
        feature_count = self.feature_extractor(torch.zeros(1, *in_dim)).numel()

        def make_stream(width: int, output_count: int) -> nn.Sequential:
            return nn.Sequential(nn.Linear(feature_count, width), nn.ReLU(), nn.Linear(width, int(output_count)))

        if dueling:
            self.value_stream = make_stream(hidden, 1)
            self.advantage_stream = make_stream(hidden, out_dim)
        else:
            self.q_stream = make_stream(2 * hidden, out_dim)  # about as many parameters as the two streams

    def forward(self, states: Tensor) -> Tensor:
        features = self.feature_extractor(scale_pixels(states))
        if not self.dueling:
            return self.q_stream(features)
        return dueling_sum(self.value_stream(features), self.advantage_stream(features), self.advantage)


class Batch(NamedTuple):
    states: Tensor
    actions: Tensor
    rewards: Tensor
    next_states: Tensor
    dones: Tensor  # 1 if the episode terminated, and otherwise 0


class Memory:
    """A ring buffer of transitions. S0 and S1 hold references to frames, so overlapping stacks share their frames."""

    def __init__(self, capacity: int, state_shape: Sequence[int], device: Any = "cpu") -> None:
        self.capacity, self.count = capacity, 0
        self.shape, self.device = tuple(state_shape), device
        self.depth = state_shape[0] if len(state_shape) > 1 else 1  # frames per state
        self.S0 = np.empty((capacity, self.depth), object)  # states
        self.A0 = np.zeros(capacity, np.int64)  # actions
        self.R1 = np.zeros(capacity, np.float32)  # rewards
        self.S1 = np.empty((capacity, self.depth), object)  # next states
        self.Dn = np.zeros(capacity, np.float32)  # 1 if the episode terminated
        self.recent_frames: dict[bytes, bytes] = {}  # maps a frame to its one stored copy
        self.rng = np.random.default_rng(np.random.randint(2**31))

    def add(self, s0: Any, a0: Any, r1: Any, s1: Any, terminated: Any, truncated: Any = False) -> None:
        """Store one transition, or one per car. `truncated`, a time limit, is not a termination and is not stored."""
        s0, s1 = self.split_frames(s0), self.split_frames(s1)
        indices = (self.count + np.arange(len(s0))) % self.capacity
        self.S0[indices], self.S1[indices] = s0, s1
        self.A0[indices], self.R1[indices], self.Dn[indices] = a0, r1, terminated
        self.count += len(indices)
        self.recent_frames = {frame: frame for frame in s1.flat}  # the next call's states repeat these

    def get(self, batch_size: int) -> Batch:
        indices = self.sample_indices(batch_size)
        s0, s1 = self.join_frames(self.S0[indices]), self.join_frames(self.S1[indices])
        columns = (s0, self.A0[indices], self.R1[indices], s1, self.Dn[indices])  # only uint8 columns get scaled
        return Batch(*(scale_pixels(torch.as_tensor(column, device=self.device)) for column in columns))

    def sample_indices(self, batch_size: int) -> np.ndarray:
        return self.rng.integers(min(self.count, self.capacity), size=batch_size)

    def update_priorities(self, batch: Batch, q: Tensor, target: Tensor) -> None:
        """Do nothing, since sampling is uniform. The toolkit's subclass samples large TD errors more often."""

    def split_frames(self, states: Any) -> np.ndarray:
        """Return (B, depth) frames as bytes. A frame that equals a recent one becomes a reference to that one."""
        batch = to_batch(states, self.shape)
        frames = map(np.ndarray.tobytes, batch.reshape(len(batch) * self.depth, -1))
        return np.array([self.recent_frames.setdefault(f, f) for f in frames], object).reshape(-1, self.depth)

    def join_frames(self, frames: np.ndarray) -> np.ndarray:
        dtype = np.uint8 if len(self.shape) > 1 else np.float32
        return np.frombuffer(bytearray().join(frames.flat), dtype).reshape(-1, *self.shape)


def td_target(rewards: Tensor, discounts: Tensor, q_select: Tensor, q_evaluate: Tensor) -> Tensor:
    """y = r + discount * Q_evaluate(s', argmax_a Q_select(s', a)), the chapter's (8.1)."""
    next_actions = q_select.argmax(1, keepdim=True)
    return rewards + discounts * q_evaluate.gather(1, next_actions).squeeze(1)


class Agent:
    """An epsilon-greedy DQN agent. `updating_net` is the online network, and `frozen_net` the target network."""

    def __init__(
        self,
        state_shape: Sequence[int],
        action_n: int,
        double_q: bool = True,
        gamma: float = 0.95,
        epsilon: float = 1.0,
        epsilon_decay: float = 0.9999925,
        epsilon_min: float = 0.05,
        capacity: int = 100_000,
        lr: float = 2e-4,
        *,  # The course's agent has none of the following.
        network: Any = DuelingDQN,  # an nn.Module, or its class
        memory: Callable[..., Memory] = Memory,
        epsilon_drop: float = 0.0,  # a linear decrement per step
        action_weights: Any = None,  # relative probabilities of the random actions
        huber_delta: float = 1.0,
        max_grad_norm: float = 0.0,
        optimizer: Callable[..., torch.optim.Optimizer] = functools.partial(torch.optim.Adam, fused=True),
        device: str | None = None,
    ) -> None:
        self.action_n, self.double_q, self.gamma = action_n, double_q, gamma
        self.epsilon, self.epsilon_min = epsilon, epsilon_min
        self.epsilon_decay, self.epsilon_drop = epsilon_decay, epsilon_drop
        self.action_weights = np.ones(action_n) if action_weights is None else np.array(action_weights)
        self.device = torch.device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        self.updating_net = network if isinstance(network, nn.Module) else network(state_shape, action_n)
        self.updating_net.to(self.device)
        self.frozen_net = copy.deepcopy(self.updating_net).requires_grad_(False)
        self.optimizer = optimizer(self.updating_net.parameters(), lr)
        self.max_grad_norm = max_grad_norm
        self.loss_fn = nn.HuberLoss(delta=huber_delta)  # the course's SmoothL1Loss when delta is 1
        self.buffer = memory(capacity, state_shape, self.device)
        self.metrics: dict[str, Any] = {}  # the toolkit averages each entry into a column of metrics.csv

    def q_values(self, state: Any) -> Tensor:
        return predict_q_values(self.updating_net, to_batch(state, self.buffer.shape))

    def take_action(self, state: Any) -> Any:
        """Return an epsilon-greedy action for one state, or an array of them for a batch, which `train` passes."""
        greedy_actions = self.q_values(state).argmax(1).numpy()
        count = len(greedy_actions)
        random_actions = np.random.choice(self.action_n, count, p=self.action_weights / self.action_weights.sum())
        actions = np.where(np.random.rand(count) < self.epsilon, random_actions, greedy_actions)
        decayed_epsilon = self.epsilon * self.epsilon_decay**count - self.epsilon_drop * count
        self.epsilon = max(decayed_epsilon, self.epsilon_min)
        return int(actions[0]) if np.shape(state) == self.buffer.shape else actions

    def compute_target(self, batch: Batch) -> Tensor:
        """Return y, of shape (B,), without gradients. With --n-steps n, rewards are n-step sums and gamma is γ^n."""
        q_evaluate = self.frozen_net(batch.next_states)
        # With double_q=False, frozen_net both selects and evaluates the action, which biases the target upward.
        q_select = self.updating_net(batch.next_states) if self.double_q else q_evaluate
        return td_target(batch.rewards, (1 - batch.dones) * self.gamma, q_select, q_evaluate)

    def compute_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """Return a scalar or per-sample loss. `q` and `target` have shape (B,)."""
        return self.loss_fn(q, target)

    def update_net(self, batch_size: int) -> float:
        """Take one gradient step on a sampled batch, and return the loss."""
        batch = self.buffer.get(batch_size)
        with torch.no_grad():
            target = self.compute_target(batch)  # the course's td_tar
        q = self.updating_net(batch.states).gather(1, batch.actions[:, None]).squeeze(1)  # the course's td_est
        if target.shape != q.shape:
            raise ValueError(f"compute_target must return shape {tuple(q.shape)}, not {tuple(target.shape)}")
        loss = self.compute_loss(q, target).mean()
        self.buffer.update_priorities(batch, q, target)
        self.optimizer.zero_grad()
        loss.backward()
        if self.max_grad_norm:
            nn.utils.clip_grad_norm_(self.updating_net.parameters(), self.max_grad_norm)
        self.optimizer.step()
        self.metrics["q_values"] = q.detach().mean()
        return loss.item()

    def sync(self) -> None:
        self.frozen_net.load_state_dict(self.updating_net.state_dict())

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run restores: all attributes, a subclass's included, except the excluded names."""
        excluded_names = ("buffer", "device", "metrics", "settings")
        state = {name: value for name, value in vars(self).items() if name not in excluded_names}
        return {name: value.state_dict() if hasattr(value, "state_dict") else value for name, value in state.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            attribute: Any = getattr(self, name, None)
            if hasattr(attribute, "load_state_dict"):
                attribute.load_state_dict(value)
            elif isinstance(attribute, Tensor):
                attribute.data = value.to(attribute.device)
            else:
                setattr(self, name, value)


def train(run: "Progress") -> None:
    """The course's loop. `envs` is a batch of cars, so `state`, `action` and `reward` have one row per car."""
    agent = run.agent
    with run.open_session() as envs:
        state, _ = envs.reset(seed=run.env_seed)
        while not run.is_finished():
            action = agent.take_action(state)
            step_result = envs.step(action)  # the toolkit steps in a thread, and unpacking the result waits for it
            for step in range(run.previous_step + 1, run.step + 1):  # with one car, only the course's timestep_n
                if step % run.train_frequency == 0 and agent.buffer.count >= run.learning_starts:
                    run.record_update(agent.update_net(run.batch_size))
                if step % run.target_network_frequency == 0:
                    agent.sync()
            next_state, reward, terminated, truncated, info = step_result
            agent.buffer.add(state, action, reward, next_state, terminated, truncated)
            run.record_step(info)
            state = next_state
            if (ended := terminated | truncated).any():
                state, _ = envs.reset(options={"reset_mask": ended})  # resets only the cars whose episodes ended


class Progress:
    """The loop's constants, counters and printing. The toolkit's subclass, Run, adds validation and checkpoints."""

    total_episodes = 500
    batch_size = 32  # the course's batch_n
    train_frequency = 4  # steps per update, the course's when2learn
    target_network_frequency = 5000  # steps per sync, the course's when2sync
    learning_starts = batch_size  # transitions before the first update

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.env_seed = int.from_bytes(os.urandom(7))
        self.step = self.previous_step = self.episodes = 0  # `step` is the course's timestep_n
        self.losses: list[float] = []

    @contextlib.contextmanager
    def open_session(self) -> Iterator[gym.vector.VectorEnv]:
        """Yield a batch of one car, and save the weights however training ends."""
        self.path = Path(f"dueling-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.pt")
        print(f"Saving the weights after each episode to {self.path}", flush=True)
        try:
            yield gym.vector.SyncVectorEnv([make_course_env])
        finally:
            self.save()

    def is_finished(self) -> bool:
        return self.episodes >= self.total_episodes

    def record_update(self, loss: float) -> None:
        self.losses.append(loss)

    def record_step(self, info: dict[str, Any]) -> None:
        self.previous_step, self.step = self.step, self.step + 1
        if "episode" in info:
            self.episodes += 1
            print(f"episode {self.episodes}  return {info['episode']['r'][0]:.1f}", end="  ")
            print(f"epsilon {self.agent.epsilon:.3f}  loss {np.mean(self.losses or 0):.4f}", flush=True)
            self.losses.clear()
            self.save()

    def save(self) -> None:
        try:
            self.agent.q_values(np.zeros(self.agent.buffer.shape, np.uint8))  # raises if the weights have diverged
            torch.save(self.agent.updating_net.state_dict(), self.path.with_suffix(".tmp"))
            self.path.with_suffix(".tmp").replace(self.path)  # so that a failed write keeps the previous file
        except (FloatingPointError, OSError, RuntimeError) as error:
            print(f"warning: {self.path} was not updated: {error}", file=sys.stderr)


def main() -> None:
    if importlib.util.find_spec("dueling_toolkit"):
        return __getattr__("run_command_line")()
    advice = "For flags and the fast preset, run this file in a clone of dueling-carracing, or install that project."
    if sys.argv[1:]:
        print(f"error: a standalone copy takes no flags. {advice}", file=sys.stderr)
        sys.exit(2)
    print(f"Training with the course's settings, which is slow. {advice}", flush=True)
    env: Any = make_course_env()
    with contextlib.suppress(KeyboardInterrupt):
        train(Progress(Agent(env.observation_space.shape, env.action_space.n)))


# The rest only connects this file to the toolkit, so that `from dueling_carracing import Run` and gym.make work.
def __getattr__(name: str) -> Any:
    if name.startswith("_") or not importlib.util.find_spec("dueling_toolkit"):
        raise AttributeError(f"{__name__} has no attribute {name!r}; a standalone copy lacks the toolkit's names")
    if sys.modules.setdefault("dueling_carracing", sys.modules[__name__]) is not sys.modules[__name__]:
        raise ImportError(f"{name} would use the classes of dueling_carracing, which was imported before {__name__}")
    return getattr(importlib.import_module("dueling_toolkit.api"), name)


if TYPE_CHECKING:
    from dueling_toolkit.api import *  # noqa: F403 - the same names, for editors

if "QuickCarRacing-v0" not in gym.registry:
    gym.register(
        "QuickCarRacing-v0",
        "dueling_toolkit.envs.single:QuickCarEnv",
        vector_entry_point="dueling_toolkit.envs.simulator:QuickCarRacing",
        reward_threshold=900,
        max_episode_steps=250,
        kwargs={"max_episode_steps": None},  # the vector environment's default is 1,000 frames at any frame skip
    )

if __name__ == "__main__":
    main()
