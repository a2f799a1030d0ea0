"""Single-car environments."""

from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode

import dueling_carracing
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.envs.box2d import make_box2d_env
from dueling_toolkit.envs.simulator import QuickCarRacing, get_max_frames
from dueling_toolkit.envs.wrappers import StepResult


class QuickCarEnv(gym.Env):
    """One car of QuickCarRacing, on a new track in each episode.

    gym.make applies its step limit through TimeLimit, so by default this class has none.
    """

    metadata = QuickCarRacing.metadata

    def __init__(
        self,
        render_mode: str | None = None,
        max_episode_steps: int | None = None,
        max_frames: int | None = None,
        **options: Any,
    ) -> None:
        self.simulator = QuickCarRacing(
            render_mode=render_mode,
            max_episode_steps=max_episode_steps or -1,
            autoreset_mode=AutoresetMode.NEXT_STEP,
            **options,
        )
        self.simulator.max_frames = max_frames or self.simulator.max_frames
        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": self.simulator.metadata["render_fps"]}
        self.observation_space = self.simulator.single_observation_space
        self.action_space = self.simulator.single_action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        [state], _ = self.simulator.reset(seed=seed)
        return state, {}

    def step(self, action: Any) -> StepResult:
        [state], [reward], [terminated], [truncated], batch_info = self.simulator.step([action])
        info = {"lap_finished": bool(batch_info["lap_finished"][0])} if terminated else {}
        return state, float(reward), bool(terminated), bool(truncated), info

    def render(self) -> Any:
        return self.simulator.render()[0] if self.render_mode else None


def make_env(
    renderer: str = "quick",
    actions: Any = "stock",
    frame_skip: int = 4,
    *,
    max_episode_steps: int | None = None,
    **options: Any,
) -> gym.Env:
    """Return one car with uint8 states (4, 84, 84), in Gymnasium's CarRacing-v3 ("stock") or ours ("quick").

    `max_episode_steps` counts steps of `frame_skip` frames. By default an episode lasts at most 1,000 frames.
    """
    options = {"render_mode": "rgb_array"} | options
    max_frames = get_max_frames(max_episode_steps, frame_skip)
    if renderer == "stock":
        return dueling_carracing.wrap_env(make_box2d_env(actions, max_frames, **options), frame_skip)
    if renderer != "quick":
        raise UsageError(f"renderer must be 'quick' or 'stock', not {renderer!r}")
    options |= {"actions": actions, "frame_skip": frame_skip, "max_frames": max_frames}
    return gym.make("QuickCarRacing-v0", max_episode_steps=-1, **options)
