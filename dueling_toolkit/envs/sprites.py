"""The parts of a CarRacing frame, drawn through pygame's own scaling so that their gray levels match."""

import functools
import itertools
from typing import Any

import cv2
import numpy as np
from gymnasium.envs.box2d import car_dynamics
from gymnasium.envs.box2d.car_racing import FPS, PLAYFIELD, Box2D, pygame

from dueling_toolkit.envs.physics import Cars
from dueling_toolkit.envs.tracks import generate_track

LUMA = np.array([0.2125, 0.7154, 0.0721])  # the weights of GrayscaleObservation
MAP_SIZE = 1000  # pixels across the playfield. Sampling it blurs about as much as Gymnasium's two resizes
CAR_REGION = np.s_[..., 56:70, 38:46]
# The gauges, in order: speed, four wheel speeds, steering angle, yaw rate.
BAR_COLORS = ("white", "blue", "blue", (51, 0, 255), (51, 0, 255), (0, 255, 0), "red")
BAR_LEFT_EDGES = (125, 175, 200, 225, 250, 500, 750)  # window pixels
BAR_SCALES = np.array([-0.4, -0.2, -0.2, -0.2, -0.2, -250, -20])[:, None]  # window pixels per unit of each reading
BAR_COUNT = SCORE_GAUGE = len(BAR_COLORS)  # the score's digits follow the bars
NO_BAR = 401  # the length that stands for a reading of 0. Real lengths are clipped to within this


def downscale_window(surface: Any) -> np.ndarray:
    """Return Gymnasium's 1000x800 window, or a horizontal strip of it, as it appears in a gray 84x84 frame."""
    small = pygame.transform.smoothscale(surface, (96, surface.get_height() * 96 // 800))
    gray = (pygame.surfarray.array3d(small).swapaxes(0, 1) * LUMA).sum(-1).astype(np.uint8)
    return cv2.resize(gray, (84, len(gray) * 84 // 96), interpolation=cv2.INTER_AREA)


@functools.cache
def get_rendered_gray(*color: int) -> int:
    """Return the gray level of `color` in a frame. pygame's scaling darkens it by a processor-dependent amount."""
    strip = pygame.Surface((1000, 200))
    strip.fill(color)
    return int(downscale_window(strip)[10, 42])


@functools.cache
def make_grass_texture() -> np.ndarray:
    is_light = np.arange(2 * MAP_SIZE) * 20 // MAP_SIZE % 2 == 0  # 40 squares across
    light, dark = np.uint8(get_rendered_gray(102, 230, 102)), np.uint8(get_rendered_gray(102, 204, 102))
    return np.where(is_light[:, None] & is_light, light, dark)


def render_track_map(seed: int) -> np.ndarray:
    """Return a gray (MAP_SIZE, MAP_SIZE) map of the playfield, drawn at double size for antialiasing."""
    track = generate_track(seed)
    corners = (track.polygons + PLAYFIELD) * 2 * (MAP_SIZE / (2 * PLAYFIELD)) - 0.5
    inward = corners[:, [1, 0, 3, 2]] - corners
    corners += 0.4 * inward / (np.linalg.norm(inward, axis=2, keepdims=True) + 1e-9)  # OpenCV adds an outline
    image = make_grass_texture().copy()
    for polygon, color in zip((corners * 16).round().astype(np.int32), track.colors.tolist(), strict=True):
        cv2.fillConvexPoly(image, polygon, get_rendered_gray(*color), shift=4)
    return cv2.resize(image, (MAP_SIZE, MAP_SIZE), interpolation=cv2.INTER_AREA)


def get_zoom(zoom_frame: Any) -> Any:
    """Return window pixels per world unit. The camera zooms in during the first second."""
    return np.interp(zoom_frame, (0, FPS), (0.6, 16.2))


def get_camera(cars: Cars, indices: np.ndarray, map_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each hull's position on a map of `map_size` pixels, and the map vector of one window pixel rightward.

    The hull is at (500, 600) of the window, facing up.
    """
    map_scale = map_size / (2 * PLAYFIELD)
    camera_position = (cars.get_hull_position()[indices] + PLAYFIELD * (1 + 1j)) * map_scale - (0.5 + 0.5j)
    return camera_position, cars.heading[indices] * map_scale / get_zoom(cars.zoom_frame[indices])


@functools.cache
def render_car_sprites() -> np.ndarray:
    """Return (zoom frames, 2, 14, 8): a frame's CAR_REGION on a black background, and on a white one."""
    car = car_dynamics.Car(Box2D.b2World(), 0, 0, 0)
    window, sprites = pygame.Surface((1000, 400)), []
    for zoom_frame, background in itertools.product(range(FPS + 1), ("black", "white")):
        window.fill(background)
        car.draw(window, get_zoom(zoom_frame), (500, 200), 0)
        sprites.append(downscale_window(pygame.transform.flip(window, False, True))[14:28, 38:46])
    return np.array(sprites, np.float32).reshape(-1, 2, 14, 8)


def overlay_cars(frames: np.ndarray, zoom_frames: np.ndarray) -> None:
    on_black, on_white = render_car_sprites()[zoom_frames].swapaxes(0, 1)
    background = frames[CAR_REGION] / np.float32(get_rendered_gray(255, 255, 255))
    frames[CAR_REGION] = on_black + (on_white - on_black) * background + 0.5


def get_bar_lengths(cars: Cars, indices: np.ndarray) -> np.ndarray:
    """Return (BAR_COUNT, len(indices)) signed lengths in window pixels, or NO_BAR where Gymnasium draws none."""
    readings = np.array([abs(cars.velocity), *cars.wheel_speeds, cars.steer, cars.yaw_rate])[:, indices]
    lengths = np.floor(readings * BAR_SCALES).clip(1 - NO_BAR, NO_BAR - 1).astype(int)
    lengths[abs(readings) <= 1e-4] = NO_BAR
    return lengths


@functools.cache
def render_gauge(gauge: int, reading: int) -> bytes:
    """Return the bottom 10 rows of a frame, with only the score or one bar of `reading` pixels."""
    strip = pygame.Surface((1000, 200))
    if gauge == SCORE_GAUGE:
        pygame.font.init()
        text = pygame.font.Font(pygame.font.get_default_font(), 42).render(f"{reading:04}", True, "white", "black")
        strip.blit(text, text.get_rect(center=(60, 150)))
    elif reading != NO_BAR:
        left, is_vertical = BAR_LEFT_EDGES[gauge], gauge < 5
        right, top, bottom = (left + 25, 180 + reading, 180) if is_vertical else (left + reading, 120, 160)
        pygame.draw.polygon(strip, BAR_COLORS[gauge], [(left, top), (right, top), (right, bottom), (left, bottom)])
    return downscale_window(strip)[-10:].tobytes()
