"""QuickCarRacing: a batch of cars with CarRacing's tracks, rewards and episode endings, as one VectorEnv."""

from collections.abc import Sequence
from typing import Any

import cv2
import gymnasium as gym
import numpy as np
from gymnasium.envs.box2d.car_racing import FPS, PLAYFIELD
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode

from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.envs.actions import MAX_FRAME_SKIP, get_controls, resolve_action_table
from dueling_toolkit.envs.physics import Cars
from dueling_toolkit.envs.renderers import DownsampledRenderer, FrameRenderer
from dueling_toolkit.envs.seeds import FIRST_TRAINING_SEED, MAX_ENVS
from dueling_toolkit.envs.telemetry import count_visited
from dueling_toolkit.envs.tracks import generate_track
from dueling_toolkit.envs.wrappers import StepResult, get_reset_mask

MAX_FRAMES = 1000


def check_integer(name: str, value: Any, minimum: int, maximum: int) -> int:
    if not isinstance(value, int | np.integer) or not minimum <= value <= maximum:
        raise UsageError(f"{name} must be an integer from {minimum} to {maximum}, not {value!r}")
    return int(value)


def get_max_frames(max_episode_steps: int | None, frame_skip: int) -> int:
    """Convert a limit in steps to frames. None is CarRacing's limit, and -1 is no limit, as in gym.make."""
    frame_skip = check_integer("frame_skip", frame_skip, 1, MAX_FRAME_SKIP)
    if max_episode_steps is None:
        return MAX_FRAMES
    if max_episode_steps == -1:
        return 2**62
    return check_integer("max_episode_steps", max_episode_steps, 1, 2**30) * frame_skip


class QuickCarRacing(gym.vector.VectorEnv):
    """`reset(seed=s)` puts car i on Gymnasium's track s + i. States are uint8 (4, 84, 84) by default."""

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": FPS / 4}

    def __init__(
        self,
        num_envs: int = 1,
        actions: Any = "stock",
        frame_skip: int = 4,
        random_starts: float = 0.0,
        track_frames: int = 0,
        render_mode: str | None = None,
        *,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        continuous: bool = False,
        track_count: int = 0,
        glances: int = 0,
        brightness_jitter: int = 0,
        start_spread: float = 1.0,
        **unsupported_options: Any,
    ) -> None:
        """Create the simulator.

        Args:
            random_starts: the fraction of episodes that start at a random tile, offset and heading.
            track_frames: a car keeps its track until its first reset after this many frames on it.
            track_count: if positive, every episode is on one of this many tracks, and `track_frames` is ignored.
            glances: if positive, a state is this many directly rendered glances instead of four frames.
            brightness_jitter: with `glances`, the largest shift of an episode's dashboard, in gray levels.
            start_spread: a factor on a random start's largest offset, 6 units, and heading error, 1 radian.
        """
        if continuous or unsupported_options:
            name = min(unsupported_options, default="continuous=True")
            raise UsageError(f'QuickCarRacing does not support {name}; make_env("stock") has CarRacing\'s options')
        if render_mode not in (None, "rgb_array"):
            raise UsageError(f"QuickCarRacing's render_mode must be None or 'rgb_array', not {render_mode!r}")
        self.num_envs = count = check_integer("num_envs", num_envs, 1, MAX_ENVS)
        self.max_frames = get_max_frames(max_episode_steps, frame_skip)
        self.controls, self.frame_skip, self.render_mode = resolve_action_table(actions), frame_skip, render_mode
        self.random_starts, self.track_frames, self.track_count = random_starts, track_frames, track_count
        self.start_spread = start_spread
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = self.metadata | {"render_fps": FPS / frame_skip, "autoreset_mode": self.autoreset_mode}
        slot_count = track_count or count
        self.renderer = (
            DownsampledRenderer(slot_count, count, brightness_jitter) if glances else FrameRenderer(slot_count)
        )
        state_shape = (glances or 4, *self.renderer.shape)
        self.single_observation_space = gym.spaces.Box(0, 255, state_shape, np.uint8)
        self.single_action_space = gym.spaces.Discrete(len(self.controls))
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, count)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, count)
        self.cars = Cars(count)
        self.track_seeds: dict[int, int] = {}  # by the renderer's slot
        self.slots = np.arange(count)  # of each car's track map in the renderer
        self.episode_frames, self.frames_on_track = np.zeros((2, count), int)
        self.scores = np.zeros(count)
        self.ended, self.was_reset = np.zeros((2, count), bool)
        self.states = np.zeros((count, *state_shape), np.uint8)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        mask = get_reset_mask(options, self.num_envs)
        if not (mask | self.was_reset).all():
            raise gym.error.ResetNeeded("the first reset must include every environment, so omit reset_mask")
        if seed is None or isinstance(seed, int | np.integer):
            super().reset(seed=None if seed is None else int(seed))
            seeds = [None if seed is None else int(seed) + car for car in range(self.num_envs)]
        else:
            seeds = [None if value is None else int(value) for value in seed]
            if len(seeds) != self.num_envs:
                raise ValueError(f"a list of seeds must have length num_envs={self.num_envs}, not {len(seeds)}")
            if entropy := [value for value in seeds if value is not None]:
                self.np_random, _ = seeding.np_random(hash(tuple(entropy)) % 2**63)
        if self.track_count and (seeds[0] is not None or not self.track_seeds):
            first_seed = self.sample_track_seed() if seeds[0] is None else seeds[0]
            for slot in range(self.track_count):
                self.load_track(slot, first_seed + slot)
        self.reset_cars(np.flatnonzero(mask), seeds)
        return self.states.copy(), {}

    def sample_track_seed(self) -> int:
        return int(self.np_random.integers(FIRST_TRAINING_SEED, 2**63))

    def load_track(self, slot: int, track_seed: int) -> None:
        self.track_seeds[slot] = track_seed
        self.renderer.load_track(slot, track_seed)

    def select_track(self, car: int, seed: int | None) -> None:
        if self.track_count:
            self.slots[car] = self.np_random.integers(self.track_count)
        elif seed is not None or not self.was_reset[car] or self.frames_on_track[car] >= self.track_frames:
            random_seed = self.sample_track_seed()
            self.load_track(car, random_seed if seed is None else seed)
            self.frames_on_track[car] = 0

    def reset_cars(self, indices: np.ndarray, seeds: Sequence[int | None] | None = None) -> None:
        for car in indices.tolist():
            self.select_track(car, seeds[car] if seeds else None)
            track = generate_track(self.track_seeds[self.slots[car]])
            start_tile, lateral_offset, heading_error = 0, 0.0, 0.0
            if self.np_random.random() < self.random_starts:
                start_tile = int(self.np_random.integers(len(track.centers)))
                lateral_offset, heading_error = self.start_spread * self.np_random.uniform((-6, -1), (6, 1))
            self.cars.reset_car(car, track, start_tile, lateral_offset, heading_error)
        self.episode_frames[indices] = self.scores[indices] = self.ended[indices] = 0
        self.was_reset[indices] = True
        self.renderer.reset_cars(indices, self.np_random)
        self.states[indices] = self.render_observations(indices)

    def render_observations(self, indices: np.ndarray) -> np.ndarray:
        return self.renderer.render(self.cars, indices, self.slots[indices], self.scores[indices])[:, None]

    def step(self, actions: Any) -> StepResult:
        if not self.was_reset.all():
            raise gym.error.ResetNeeded("call reset before step")
        if self.autoreset_mode == AutoresetMode.DISABLED and self.ended.any():
            raise gym.error.ResetNeeded(f"autoreset is disabled, and cars {np.flatnonzero(self.ended)} need a reset")
        rewards, lap_finished, out_of_bounds, truncated = self.simulate(actions)
        self.scores += rewards
        self.states = np.concatenate([self.states[:, 1:], self.render_observations(self.cars.indices)], 1)
        has_stepped = ~self.ended
        if self.ended.any():  # next-step autoreset
            self.reset_cars(np.flatnonzero(self.ended))
        terminated = lap_finished | out_of_bounds
        self.ended = terminated | truncated
        info: dict[str, Any] = self.cars.get_telemetry()
        info |= {f"_{name}": has_stepped.copy() for name in info}
        info |= {"lap_finished": lap_finished, "_lap_finished": terminated.copy()}
        if self.autoreset_mode == AutoresetMode.SAME_STEP and self.ended.any():
            info = self.reset_ended_cars(info)
        return self.states.copy(), rewards, terminated, truncated, info

    def simulate(self, actions: Any) -> tuple[np.ndarray, ...]:
        """Advance `frame_skip` frames. Return rewards and the masks lap_finished, out_of_bounds and truncated."""
        cars, controls = self.cars, get_controls(self.controls, actions, (self.num_envs,)).T
        rewards = np.zeros(self.num_envs)
        lap_finished, out_of_bounds, truncated = np.zeros((3, self.num_envs), bool)
        is_running = ~self.ended
        unvisited_count = cars.tile_count - count_visited(cars.visited)
        for _ in range(self.frame_skip):
            new_tile_count = cars.step_frame(*controls)
            unvisited_count -= new_tile_count
            self.episode_frames += 1
            position = cars.get_hull_position()
            out_of_bounds |= is_running & (np.maximum(abs(position.real), abs(position.imag)) > PLAYFIELD)
            lap_finished |= is_running & ~out_of_bounds & (unvisited_count == 0)
            truncated |= is_running & (self.episode_frames >= self.max_frames)
            rewards += is_running * np.where(out_of_bounds, -100, 1000 * new_tile_count / cars.tile_count - 0.1)
            is_running &= ~(out_of_bounds | lap_finished | truncated)
        self.frames_on_track += self.frame_skip
        cars.locate_off_road_cars()
        return rewards, lap_finished, out_of_bounds, truncated

    def reset_ended_cars(self, info: dict[str, Any]) -> dict[str, Any]:
        """Apply same-step autoreset, and return `info` with the final observations and infos, as SyncVectorEnv does."""
        ended, final_observations = self.ended.copy(), np.full(self.num_envs, None)
        for car in np.flatnonzero(ended):
            final_observations[car] = self.states[car].copy()
        self.reset_cars(np.flatnonzero(ended))
        final_info, running_info = (
            {name: value & mask if name.startswith("_") else value.copy() for name, value in info.items()}
            for mask in (ended, ~ended)
        )
        final_values = {"final_obs": final_observations, "final_info": final_info}
        return running_info | final_values | {"_final_obs": ended, "_final_info": ended.copy()}

    def render(self) -> Any:
        """Return each car's latest observation, enlarged."""
        return tuple(cv2.cvtColor(cv2.resize(state[-1], (420, 336)), cv2.COLOR_GRAY2RGB) for state in self.states)
