"""The batched simulator's two renderers. Each holds one track map per slot, and renders one image per car."""

import functools
import math

import cv2
import numpy as np
import torch
from gymnasium.envs.box2d.car_racing import FPS

from dueling_toolkit.envs import sprites
from dueling_toolkit.envs.downsampling import (
    DASHBOARD_TOP,
    DOWNSAMPLED_SHAPE,
    ROAD_CONTRAST,
    ROAD_ROWS,
    downsample_frames,
    layout_gauges,
)
from dueling_toolkit.envs.physics import Cars
from dueling_toolkit.envs.sprites import BAR_COUNT, NO_BAR

MASK_SIZE = 500  # pixels across the playfield in a road mask
ATLAS_COLUMNS = 32  # cv2.remap limits an image to 32,767 pixels a side

get_track_map = functools.lru_cache(64)(sprites.render_track_map)  # 1 MB each


class FrameRenderer:
    """Gray (84, 84) frames, as the course's pipeline makes from Gymnasium's window.

    The view is one affine warp of a gray map of the track. Each gauge is drawn once per length, and then cached.
    """

    shape = (84, 84)

    def __init__(self, slot_count: int) -> None:
        self.maps: dict[int, np.ndarray] = {}

    def load_track(self, slot: int, seed: int) -> None:
        self.maps[slot] = get_track_map(seed)

    def reset_cars(self, indices: np.ndarray, rng: np.random.Generator) -> None:
        """A frame has no per-episode state."""

    def render(self, cars: Cars, indices: np.ndarray, slots: np.ndarray, scores: np.ndarray) -> np.ndarray:
        frames = np.empty((len(indices), *self.shape), np.uint8)
        camera_position, window_pixel = sprites.get_camera(cars, indices, sprites.MAP_SIZE)
        column_step, row_step = window_pixel * 1000 / 84, -1j * window_pixel * 800 / 84
        origin = camera_position + window_pixel * (-500 + 600j) + (column_step + row_step) / 2
        to_map = np.stack([column_step, row_step, origin], 1)
        for slot, frame, matrix in zip(slots.tolist(), frames, np.stack([to_map.real, to_map.imag], 1), strict=True):
            view = frame[:DASHBOARD_TOP]
            cv2.warpAffine(self.maps[slot], matrix, (84, DASHBOARD_TOP), view, cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
        frames[:, DASHBOARD_TOP - 1] //= 2  # the dashboard covers half of this row
        sprites.overlay_cars(frames, cars.zoom_frame[indices])
        readings = [*sprites.get_bar_lengths(cars, indices).ravel().tolist(), *scores.round().astype(int).tolist()]
        gauges = np.repeat(range(BAR_COUNT + 1), len(indices)).tolist()
        strips = np.frombuffer(b"".join(map(sprites.render_gauge, gauges, readings)), np.uint8)
        frames[:, DASHBOARD_TOP:] = strips.reshape(BAR_COUNT + 1, -1, 10, 84).sum(0, np.uint8)
        return frames


@functools.lru_cache(128)
def render_road_mask(seed: int) -> np.ndarray:
    """Return the track's map in ROAD_CONTRAST's levels, blurred so that one sample approximates a cell's mean."""
    blurred = cv2.GaussianBlur(cv2.LUT(sprites.render_track_map(seed), ROAD_CONTRAST), (0, 0), 0.55)
    return cv2.resize(blurred, (MASK_SIZE, MASK_SIZE), interpolation=cv2.INTER_AREA)


@functools.cache
def render_car_masks() -> np.ndarray:
    """Return (zoom frames, ROAD_ROWS, 28): the downsampled car on grass, which multiplies a road view."""
    frames = np.full((FPS + 1, 84, 84), sprites.get_rendered_gray(102, 204, 102), np.uint8)
    sprites.overlay_cars(frames, np.arange(FPS + 1))
    return downsample_frames(frames)[:, :ROAD_ROWS].reshape(FPS + 1, -1)


@functools.cache
def get_cell_coordinates() -> torch.Tensor:
    """Return (3, cells): the homogeneous window coordinates of each road cell's center, relative to the hull."""
    lateral_offsets = (np.arange(28) + 0.5) * 1000 / 28 - 500
    longitudinal_offsets = 600 - (np.arange(ROAD_ROWS) + 0.5) * 800 / 28
    x, y = np.meshgrid(lateral_offsets, longitudinal_offsets)
    return torch.tensor(np.array([x.ravel(), y.ravel(), np.ones(x.size)]), dtype=torch.float32)


class DownsampledRenderer:
    """Downsampled observations, rendered from FrameRenderer's maps, camera and gauges without its frames.

    `jitter` shifts each episode's dashboard by up to that many gray levels, as DownsampleObservation does.
    """

    shape = DOWNSAMPLED_SHAPE

    def __init__(self, slot_count: int, car_count: int, jitter: int) -> None:
        row_count = math.ceil(slot_count / ATLAS_COLUMNS)
        self.atlas = np.zeros((row_count * MASK_SIZE, min(slot_count, ATLAS_COLUMNS) * MASK_SIZE), np.uint8)
        self.jitter, self.shifts = jitter, np.zeros(car_count, np.int16)
        # One row per (bar, length): the dashboard's column sums, then the number of lit pixels in each column.
        self.bar_table = np.zeros((BAR_COUNT * (2 * NO_BAR + 1), 2, 84), np.int16)
        self.is_tabulated = np.zeros(len(self.bar_table), bool)

    def load_track(self, slot: int, seed: int) -> None:
        top, left = (MASK_SIZE * index for index in divmod(slot, ATLAS_COLUMNS))
        self.atlas[top : top + MASK_SIZE, left : left + MASK_SIZE] = render_road_mask(seed)

    def reset_cars(self, indices: np.ndarray, rng: np.random.Generator) -> None:
        if self.jitter:
            self.shifts[indices] = rng.integers(-self.jitter, self.jitter + 1, len(indices))

    def render(self, cars: Cars, indices: np.ndarray, slots: np.ndarray, scores: np.ndarray) -> np.ndarray:
        roads = cv2.multiply(
            self.render_roads(cars, indices, slots), render_car_masks()[cars.zoom_frame[indices]], scale=1 / 255
        )
        return np.concatenate([roads.reshape(-1, ROAD_ROWS, 28), self.render_gauges(cars, indices)], 1)

    def render_roads(self, cars: Cars, indices: np.ndarray, slots: np.ndarray) -> np.ndarray:
        camera_position, window_pixel = sprites.get_camera(cars, indices, MASK_SIZE)
        slot_origin = MASK_SIZE * (slots % ATLAS_COLUMNS + 1j * (slots // ATLAS_COLUMNS))
        to_atlas = np.stack([window_pixel, 1j * window_pixel, camera_position + slot_origin], 1)
        # PyTorch multiplies in one thread. NumPy's BLAS would start threads that compete with the learner.
        x, y = (torch.tensor(np.array([to_atlas.real, to_atlas.imag], np.float32)) @ get_cell_coordinates()).numpy()
        roads = cv2.remap(self.atlas, x, y, cv2.INTER_LINEAR)
        # Beyond the playfield, Gymnasium's window is black and the atlas holds other tracks.
        radius = (MASK_SIZE - 1) / 2
        from_center = camera_position - radius * (1 + 1j)
        reach = np.maximum(abs(from_center.real), abs(from_center.imag)) + abs(window_pixel * (500 + 600j))
        if len(rows := np.flatnonzero(reach > radius)):
            center = slot_origin[rows, None] + radius * (1 + 1j)
            roads[rows] *= (abs(x[rows] - center.real) <= radius) & (abs(y[rows] - center.imag) <= radius)
        return roads

    def render_gauges(self, cars: Cars, indices: np.ndarray) -> np.ndarray:
        rows = sprites.get_bar_lengths(cars, indices) + NO_BAR + (2 * NO_BAR + 1) * np.arange(BAR_COUNT)[:, None]
        for row in set(rows[~self.is_tabulated[rows]].tolist()):
            gauge, length_index = divmod(row, 2 * NO_BAR + 1)
            strip = np.frombuffer(sprites.render_gauge(gauge, length_index - NO_BAR), np.uint8).reshape(10, 84)
            self.bar_table[row], self.is_tabulated[row] = (strip.sum(0), (strip > 0).sum(0)), True
        column_sums, lit_counts = self.bar_table.take(rows, 0).sum(0, np.int16).swapaxes(0, 1)
        if self.jitter:
            shifts = self.shifts[indices, None]
            sum_offsets = shifts * np.where(shifts > 0, np.int16(10), lit_counts)  # black pixels cannot get darker
            column_sums = np.maximum(column_sums + sum_offsets, 0)
        return layout_gauges(column_sums)
