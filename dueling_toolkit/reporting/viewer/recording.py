"""One scored episode, stepped on demand, with a bounded history of what the panels show."""

import dataclasses
import functools
from collections import deque
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from dueling_carracing import to_batch
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.evaluation.policy import Policy
from dueling_toolkit.evaluation.scoring import run_episode
from dueling_toolkit.reporting.viewer.adapters import make_adapter
from dueling_toolkit.reporting.viewer.returns import compute_observed_returns
from dueling_toolkit.reporting.viewer.signals import UNKNOWN_SIGNAL
from dueling_toolkit.tasks.settings import Settings

DEFAULT_FPS = 30
MAX_CURVE_STEPS = 2000


class CannotRenderError(UsageError):
    """The task's environment has no working "rgb_array" rendering."""


class Prediction(NamedTuple):
    q: np.ndarray
    value: float  # the value stream's output, or else the mean of q
    has_value_stream: bool

    @property
    def advantages(self) -> np.ndarray:
        return self.q - self.value


@dataclasses.dataclass
class Snapshot:
    step: int
    score: float
    scene: np.ndarray  # uint8 RGB
    inputs: np.ndarray  # the network's
    position: complex
    prediction: Prediction | None
    human_action: int | None = None  # the action that the user took in this state


class Curves(NamedTuple):
    """One entry per state, for the latest MAX_CURVE_STEPS steps."""

    steps: np.ndarray
    values: np.ndarray
    max_q: np.ndarray  # the network's estimate of the greedy policy's return
    returns: np.ndarray  # NaN where unknown
    advantage_sizes: np.ndarray  # the largest absolute advantage


def render_scene(env: gym.Env) -> np.ndarray:
    """Return uint8 RGB, from a gray, RGB or RGBA frame of integers, or of floats up to 1 or 255."""
    if env.render_mode != "rgb_array":
        raise CannotRenderError("the environment cannot render; its render_mode must be 'rgb_array'")
    try:
        frame = np.atleast_3d(np.asarray(env.render()))
    except Exception as error:
        raise CannotRenderError(f"the environment cannot render: {error!r}") from error
    if frame.dtype.kind not in "biuf" or frame.shape[2:] not in ((1,), (3,), (4,)) or not frame.size:
        raise CannotRenderError(
            f"the environment cannot render: a frame has shape {frame.shape} and type {frame.dtype}"
        )
    if frame.dtype != np.uint8:
        scale = 255 if frame.dtype.kind in "bf" and np.nanmax(frame) < 2 else 1
        frame = np.nan_to_num(scale * frame.astype(float)).clip(0, 255).round().astype(np.uint8)
    return np.array(np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3)))  # a copy: `render` may reuse its array


def predict_values(policy: Policy, state: Any) -> Prediction:
    outputs = []
    streams = [module for name, module in policy.network.named_modules() if name.split(".")[-1] == "value_stream"]
    hooks = [stream.register_forward_hook(lambda _, __, output: outputs.append(output)) for stream in streams]
    try:
        q = policy.q_values(state)[0].double().numpy()
    finally:
        for hook in hooks:
            hook.remove()
    has_value_stream = len(outputs) == 1 and outputs[0].numel() == 1  # not so in an ensemble, or with quantiles
    return Prediction(q, outputs[0].item() if has_value_stream else float(q.mean()), has_value_stream)


class Recording:
    """One environment serves every episode, since many call pygame.quit when they close, which closes the window."""

    def __init__(self, source: Policy | Settings, label: str, history_bytes: int) -> None:
        self.label, self.history_bytes = label, history_bytes
        self.policy = None if isinstance(source, Settings) else source
        self.env = make_adapter(source if isinstance(source, Settings) else source.settings)
        self.fps = self.env.metadata.get("render_fps") or DEFAULT_FPS

    def close(self) -> None:
        self.env.close()

    def start(self, seed: int) -> None:
        self.action = 0
        self.timesteps = enumerate(run_episode(self.env, lambda _: self.action, seed))
        self.snapshots = deque[Snapshot]()
        self.curve_rows = deque[tuple[float, ...]](maxlen=MAX_CURVE_STEPS + 1)
        self.record_timestep()
        self.track = self.env.get_track()

    def advance(self, human_action: int | None = None) -> None:
        """Take `human_action`, or else the greedy action."""
        self.latest.human_action = human_action
        if human_action is not None:
            self.action = human_action
        elif self.latest.prediction:
            self.action = int(self.latest.prediction.q.argmax())
        self.record_timestep()

    def record_timestep(self) -> None:
        step, (state, score, info) = next(self.timesteps)
        inputs = self.env.settings.preprocess(to_batch(state, np.shape(state)))[0].copy()
        prediction = predict_values(self.policy, state) if self.policy else None
        scene = render_scene(self.env)
        self.snapshots.append(Snapshot(step, score, scene, inputs, self.env.get_position(), prediction))
        capacity = min(self.history_bytes // (scene.nbytes + inputs.nbytes), MAX_CURVE_STEPS) + 1
        while len(self.snapshots) > capacity:
            self.snapshots.popleft()
        if prediction:
            signal = info["training_signal"] if step else UNKNOWN_SIGNAL
            estimates = prediction.value, prediction.q.max(), abs(prediction.advantages).max()
            self.curve_rows.append((step, *estimates, *signal))
        vars(self).pop("curves", None)

    @property
    def latest(self) -> Snapshot:
        return self.snapshots[-1]

    def get_snapshot(self, step: int) -> Snapshot:
        """Return the snapshot at `step`, or the latest one if `step` is later."""
        return self.snapshots[min(step - self.latest.step, 0) - 1]

    @functools.cached_property
    def curves(self) -> Curves:
        steps, values, max_q, advantage_sizes, rewards, terminated = np.array(self.curve_rows).T
        returns = compute_observed_returns(rewards[1:], terminated[1:], self.env.settings.gamma)
        if terminated[-1] and self.env.is_done:  # training never fits Q at a terminal state
            values[-1] = max_q[-1] = np.nan
        return Curves(steps, values, max_q, np.append(returns, np.nan), advantage_sizes)
