"""Each car's state relative to its track. Reward shaping reads it; the policy never does."""

from typing import Any

import numpy as np
from gymnasium.envs.box2d.car_racing import TRACK_DETAIL_STEP


def compute_telemetry(
    centers: np.ndarray,
    normals: np.ndarray,
    visited: np.ndarray,
    tile_count: Any,
    tile_index: np.ndarray,
    position: Any,
    heading: Any,
    velocity: Any,
    on_road: np.ndarray,
) -> dict[str, np.ndarray]:
    """Return one value per car for each `info` key. The arguments have the shapes of the attributes of Cars."""
    cars = np.arange(len(centers))
    to_track_frame = normals[cars, tile_index].conj()
    track_offset = (position - centers[cars, tile_index]) * to_track_frame
    next_normal, previous_normal = (normals[cars, (tile_index + shift) % tile_count] for shift in (1, -1))
    curvature = np.angle(next_normal / previous_normal) / 2
    tile_length = np.maximum(TRACK_DETAIL_STEP + curvature * track_offset.real, 1)  # shorter on the inside of a turn
    gap_cars, gap_starts = np.divmod(np.flatnonzero(visited[:, :-1] > visited[:, 1:]), visited.shape[1] - 1)
    is_passed = gap_starts + 1 < tile_index[gap_cars]
    return {
        "tiles": np.array(tile_count),
        "progress": (tile_index + track_offset.imag / tile_length) / tile_count,
        "coverage": count_visited(visited) / tile_count,
        "misses": np.bincount(gap_cars[is_passed], minlength=len(cars)),  # runs of unvisited tiles behind the car
        "lateral_offset": abs(track_offset.real),
        "heading_cosine": (heading * to_track_frame).real,
        "speed": abs(velocity),
        "lateral_speed": abs((velocity / heading).real),
        "wheels_on_grass": 4 - on_road.sum(0),
    }


def count_visited(visited: np.ndarray) -> np.ndarray:
    """Return visited.sum(1). Packing the bits first is several times faster."""
    return np.bitwise_count(np.packbits(visited, axis=1)).sum(1, dtype=int)
