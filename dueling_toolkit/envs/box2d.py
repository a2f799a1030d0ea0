"""Gymnasium's CarRacing, with identical pixels and less rendering work."""

import dataclasses
import functools
import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.box2d import car_racing
from gymnasium.envs.box2d.car_racing import GRASS_DIM, PLAYFIELD, SCALE, WINDOW_H, WINDOW_W, ZOOM, pygame

from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.common.signals import defer_interrupts
from dueling_toolkit.envs.actions import get_controls, resolve_action_table
from dueling_toolkit.envs.telemetry import compute_telemetry
from dueling_toolkit.envs.tracks import get_centerline
from dueling_toolkit.envs.wrappers import StepResult

GRASS_POLYGONS = [
    [(GRASS_DIM * x + dx, GRASS_DIM * y + dy) for dx, dy in ((GRASS_DIM, 0), (0, 0), (0, GRASS_DIM), (GRASS_DIM,) * 2)]
    for x in range(-20, 20, 2)
    for y in range(-20, 20, 2)
]
WINDOW_CORNERS = np.array([0, WINDOW_W, WINDOW_H * 1j, WINDOW_W + WINDOW_H * 1j])
IMAGE_SIZES = {
    "state_pixels": (car_racing.STATE_W, car_racing.STATE_H),
    "rgb_array": (car_racing.VIDEO_W, car_racing.VIDEO_H),
}
SCORE_CENTER = (60, 750)
CULLING_MARGIN = 4  # pixels, for rounding and antialiasing


@dataclasses.dataclass
class LazyFrame:
    """An observation that renders when NumPy converts it, so the frames that SkipFrame discards cost nothing."""

    env: "LazyRenderCarRacing"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self.env.state is not self:
            raise RuntimeError("this frame was not rendered; call np.asarray on it before the next step")
        return np.asarray(self.env.render_frame("state_pixels", self.env.displayed_reward), dtype)


class LazyRenderCarRacing(car_racing.CarRacing):
    """CarRacing whose observations are LazyFrames, and which draws only the polygons that reach the window."""

    car: Any
    surf: Any
    reward: float
    t: float
    render_mode: Any
    state: Any

    # An exception in a contact callback would leave the b2World locked.
    step = defer_interrupts()(car_racing.CarRacing.step)
    reset = defer_interrupts()(car_racing.CarRacing.reset)

    def _render(self, mode: str) -> Any:
        if mode != "state_pixels":
            return super()._render(mode)
        self.displayed_reward = self.reward  # `step` renders before it subtracts the frame's cost of 0.1
        return LazyFrame(self)

    def render(self) -> Any:
        if self.car is None or self.render_mode not in IMAGE_SIZES:
            return super().render()
        return self.render_frame(self.render_mode, self.reward)

    @functools.cached_property
    def surfaces(self) -> tuple[Any, Any]:
        """The world, with y pointing up, and the window. Allocating them for each frame would cost page faults."""
        return pygame.Surface((WINDOW_W, WINDOW_H)), pygame.Surface((WINDOW_W, WINDOW_H))

    @functools.cached_property
    def font(self) -> Any:
        pygame.font.init()
        return pygame.font.Font(pygame.font.get_default_font(), 42)

    def render_frame(self, mode: str, reward: float) -> np.ndarray:
        """Return what CarRacing._render does, from surfaces and a font that are reused."""
        angle, position = -self.car.hull.angle, self.car.hull.position
        zoom = 0.1 * SCALE * max(1 - self.t, 0) + ZOOM * SCALE * min(self.t, 1)
        scroll = pygame.math.Vector2(-position[0] * zoom, -position[1] * zoom).rotate_rad(angle)
        translation = (WINDOW_W / 2 + scroll[0], WINDOW_H / 4 + scroll[1])
        world, window = self.surfaces
        self.surf = world
        self._render_road(zoom, translation, angle)
        self.car.draw(world, zoom, translation, angle, draw_particles=mode != "state_pixels")
        pygame.surfarray.pixels2d(window).T[:] = pygame.surfarray.pixels2d(world).T[::-1]
        self.surf = window
        self._render_indicators(WINDOW_W, WINDOW_H)
        text = self.font.render(f"{reward:04.0f}", True, "white", "black")
        window.blit(text, text.get_rect(center=SCORE_CENTER))
        return self._create_image_array(window, IMAGE_SIZES[mode])

    def _create_track(self) -> bool:
        is_valid = super()._create_track()
        self.polygons = [(polygon, self.grass_color) for polygon in GRASS_POLYGONS] + self.road_poly
        self.vertices = np.array([polygon for polygon, _ in self.polygons]).view(complex)[..., 0].T
        return is_valid

    def _render_road(self, zoom: float, translation: tuple[float, float], angle: float) -> None:
        rotation, offset = zoom * complex(math.cos(angle), math.sin(angle)), complex(*translation)
        draw = functools.partial(self._draw_colored_polygon, zoom=zoom, translation=translation, angle=angle)
        world_corners = (WINDOW_CORNERS - offset) / rotation
        if abs(world_corners.view(float)).max() < PLAYFIELD - CULLING_MARGIN / zoom:
            self.surf.fill(pygame.Color([int(channel) for channel in self.bg_color]))
        else:
            self.surf.fill("black")
            field = [(PLAYFIELD * x, PLAYFIELD * y) for x, y in ((1, 1), (1, -1), (-1, -1), (-1, 1))]
            draw(self.surf, field, self.bg_color, clip=False)
        points = self.vertices * rotation + offset
        is_visible = (points.real.max(0) > -CULLING_MARGIN) & (points.real.min(0) < WINDOW_W + CULLING_MARGIN)
        is_visible &= (points.imag.max(0) > -CULLING_MARGIN) & (points.imag.min(0) < WINDOW_H + CULLING_MARGIN)
        for index in np.flatnonzero(is_visible):
            polygon, color = self.polygons[index]
            draw(self.surf, polygon, [int(channel) for channel in color])

    def __getstate__(self) -> Any:
        if self.car is not None:
            raise UsageError('a "stock" environment cannot be copied or pickled after reset; a "quick" one can')
        return super().__getstate__()

    def close(self) -> None:
        self._destroy()  # Box2D's bodies are in reference cycles that the garbage collector cannot see
        super().close()


class ActionTable(gym.ActionWrapper):
    def __init__(self, env: gym.Env, actions: Any) -> None:
        super().__init__(env)
        self.controls = resolve_action_table(actions)
        self.action_space = gym.spaces.Discrete(len(self.controls))

    def action(self, action: Any) -> np.ndarray:
        return get_controls(self.controls, action, ())


def make_box2d_env(actions: Any, max_frames: int, continuous: bool = False, **options: Any) -> gym.Env:
    spec = dataclasses.replace(gym.spec("CarRacing-v3"), entry_point=f"{__name__}:LazyRenderCarRacing")
    env = gym.make(spec, max_episode_steps=max_frames, disable_env_checker=True, **options)
    return env if continuous else ActionTable(env, actions)


class Box2DTelemetry(gym.Wrapper):
    """Add the car's telemetry to `info`, as the batched simulator does."""

    def step(self, action: Any) -> StepResult:
        state, reward, terminated, truncated, info = self.env.step(action)
        base_env: Any = self.unwrapped
        hull = base_env.car.hull
        centers, normals = np.array(get_centerline(base_env))[:, None]  # a batch of one
        position = complex(*hull.position)
        telemetry = compute_telemetry(
            centers=centers,
            normals=normals,
            visited=np.array([[tile.road_visited for tile in base_env.road]]),
            tile_count=len(base_env.road),
            tile_index=abs(centers - position).argmin(1),
            position=position,
            heading=np.exp(1j * hull.angle),
            velocity=complex(*hull.linearVelocity),
            on_road=np.array([[bool(wheel.tiles)] for wheel in base_env.car.wheels]),
        )
        info |= {name: np.asarray(value).item() for name, value in telemetry.items()}
        return state, reward, terminated, truncated, info
