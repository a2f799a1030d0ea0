"""Gymnasium's tracks as arrays. Points and directions are complex numbers."""

import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from gymnasium.envs.box2d.car_racing import CarRacing
from gymnasium.utils import seeding


class Track(NamedTuple):
    centers: np.ndarray  # the midpoint of each tile's far end
    normals: np.ndarray  # the unit vector that points right at each center
    polygons: np.ndarray  # (polygon_count, 4, 2): tiles and kerbs, in drawing order
    colors: np.ndarray  # (polygon_count, 3)


def get_centerline(base_env: Any) -> tuple[np.ndarray, np.ndarray]:
    _, angle, x, y = np.array(base_env.track).T
    return x + 1j * y, np.exp(1j * angle)


@functools.lru_cache(1024)
def generate_track(seed: int) -> Track:
    """Return the track of CarRacing's `reset(seed=seed)`. A stub world avoids the cost of its Box2D bodies."""
    base_env: Any = CarRacing()
    base_env.np_random, _ = seeding.np_random(seed)
    base_env.world = SimpleNamespace(CreateStaticBody=lambda **_: SimpleNamespace(fixtures=[SimpleNamespace()]))
    base_env.fd_tile = SimpleNamespace(shape=SimpleNamespace())
    base_env.road_poly = []
    while not base_env._create_track():
        pass
    base_env.road[1].color[:] = base_env.road_color  # the front wheels start on this tile, and contact recolors it
    polygons, colors = zip(*base_env.road_poly, strict=True)
    return Track(*get_centerline(base_env), np.array(polygons), np.array(colors).astype(np.uint8))
