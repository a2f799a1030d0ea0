"""CarRacing's dynamics for a batch of cars. Each car is one rigid body, and one column of each array.

Points and directions are complex numbers. Multiplying by a heading rotates from the car's frame (right, forward) to
the world's, and multiplying by its conjugate rotates back.
"""

import functools
from typing import NamedTuple

import numpy as np
from gymnasium.envs.box2d import car_dynamics
from gymnasium.envs.box2d.car_racing import FPS, TRACK_WIDTH, Box2D

from dueling_toolkit.envs.telemetry import compute_telemetry
from dueling_toolkit.envs.tracks import Track

DT = 1 / FPS
MAX_TILES = 512  # a track has about 300
TILE_OFFSETS = np.arange(-3, 4)[:, None]  # the tile ends within reach of the wheels, relative to the nearest
WHEEL_RADIUS = car_dynamics.WHEEL_R * car_dynamics.SIZE
WHEEL_HALF_LENGTH, WHEEL_HALF_WIDTH = 0.58, 0.3  # including Box2D's contact margin
TIRE_STIFFNESS = 205_000 * car_dynamics.SIZE**2
MAX_SPEED = 100  # Box2D's limit


class RigidBody(NamedTuple):
    mass: float
    inertia: float
    center_of_mass: complex  # relative to the hull's origin
    wheel_offsets: np.ndarray  # (4, 1), from the center of mass: front left, front right, rear left, rear right


@functools.cache
def compute_rigid_body() -> RigidBody:
    """Combine Gymnasium's hull and four wheels into one body."""
    car = car_dynamics.Car(Box2D.b2World(), 0, 0, 0)
    parts = [car.hull, *car.wheels]
    masses = np.array([part.mass for part in parts])
    part_positions = np.array([complex(*part.worldCenter) for part in parts])
    center = np.average(part_positions, weights=masses)
    local_inertia = sum(part.inertia - part.mass * part.localCenter.lengthSquared for part in parts)
    inertia = local_inertia + (masses * abs(part_positions - center) ** 2).sum()
    return RigidBody(masses.sum(), inertia, center, (part_positions[1:] - center)[:, None])


class Cars:
    def __init__(self, count: int) -> None:
        self.indices = np.arange(count)
        self.centers, self.normals = np.zeros((2, count, MAX_TILES), complex)  # index 0 is the car's starting tile
        self.visited = np.zeros((count, MAX_TILES), bool)
        self.tile_count, self.tile_index, self.zoom_frame = np.zeros((3, count), int)
        self.position, self.velocity, self.heading = np.zeros((3, count), complex)
        self.yaw_rate, self.steer, self.gas = np.zeros((3, count))
        self.wheel_speeds = np.zeros((4, count))
        self.wheel_offsets = np.zeros((4, count), complex)  # in the world's frame, before the latest integration
        self.on_road = np.zeros((4, count), bool)

    def reset_car(self, car: int, track: Track, start_tile: int, lateral_offset: float, heading_error: float) -> None:
        self.tile_count[car] = len(track.centers)
        tile_order = (start_tile + np.arange(MAX_TILES)) % len(track.centers)
        self.centers[car], self.normals[car] = track.centers[tile_order], track.normals[tile_order]
        self.heading[car] = track.normals[start_tile] * np.exp(1j * heading_error)
        hull_position = track.centers[start_tile] + lateral_offset * track.normals[start_tile]
        self.position[car] = hull_position + compute_rigid_body().center_of_mass * self.heading[car]
        self.zoom_frame[car] = FPS if start_tile else 1  # the camera zooms in only at the start line
        for array in (self.velocity, self.yaw_rate, self.steer, self.gas, self.wheel_speeds, self.wheel_offsets):
            array[..., car] = 0
        self.visited[car], self.tile_index[car], self.on_road[:, car] = False, 0, True

    def step_frame(self, steer: np.ndarray, gas: np.ndarray, brake: np.ndarray) -> np.ndarray:
        """Advance one frame, and return each car's number of newly visited tiles."""
        self.apply_tire_forces(gas, brake)
        new_tile_count = self.update_tile_contacts()  # Box2D finds contacts before it moves the bodies
        self.integrate_motion(-steer)
        return new_tile_count

    def apply_tire_forces(self, gas: np.ndarray, brake: np.ndarray) -> None:
        """Apply Gymnasium's tire model: each force opposes the tire's slip, up to the friction limit."""
        body, wheel_inertia, speeds = compute_rigid_body(), car_dynamics.WHEEL_MOMENT_OF_INERTIA, self.wheel_speeds
        self.gas += np.minimum(gas - self.gas, 0.1)
        speeds[2:] += DT * car_dynamics.ENGINE_POWER / wheel_inertia * self.gas / (abs(speeds[2:]) + 5)
        braking = np.where(brake >= 0.9, np.inf, 15 * brake)
        speeds -= np.minimum(np.maximum(speeds, -braking), braking)
        front_axle = self.heading * np.exp(1j * self.steer)
        axles = np.array([front_axle, front_axle, self.heading, self.heading])
        ground_speeds = (self.velocity + 1j * self.yaw_rate * self.wheel_offsets) * axles.conj()
        forces = (1j * WHEEL_RADIUS * speeds - ground_speeds) * TIRE_STIFFNESS
        friction_limit = np.where(self.on_road, car_dynamics.FRICTION_LIMIT, 0.6 * car_dynamics.FRICTION_LIMIT)
        forces *= friction_limit / np.maximum(abs(forces), friction_limit)
        speeds -= DT * WHEEL_RADIUS / wheel_inertia * forces.imag
        forces *= axles
        self.wheel_offsets = body.wheel_offsets * self.heading
        self.velocity += DT / body.mass * forces.sum(0)
        self.velocity *= MAX_SPEED / np.maximum(abs(self.velocity), MAX_SPEED)
        self.yaw_rate += DT / body.inertia * (self.wheel_offsets.conj() * forces).imag.sum(0)

    def update_tile_contacts(self) -> np.ndarray:
        tile_ends = (self.tile_index + TILE_OFFSETS) % self.tile_count  # (7, cars), which bound 6 tiles
        flat_indices = tile_ends + MAX_TILES * self.indices
        from_ends = self.position - self.centers.take(flat_indices)
        to_end_frame = self.normals.take(flat_indices).conj()
        wheels = from_ends[:, None] + self.wheel_offsets  # (7, 4 wheels, cars)
        longitudinal_offset = (wheels * to_end_frame[:, None]).imag
        to_tile_frame = (to_end_frame[1:] + to_end_frame[:-1])[:, None] / 2
        lateral_offset = ((wheels[1:] + wheels[:-1]) * to_tile_frame).real / 2
        in_contact = (longitudinal_offset[:-1] > -WHEEL_HALF_LENGTH) & (longitudinal_offset[1:] < WHEEL_HALF_LENGTH)
        in_contact &= abs(lateral_offset) < TRACK_WIDTH * abs(to_tile_frame) ** 2 + WHEEL_HALF_WIDTH
        self.on_road = in_contact.any(0)
        is_new = in_contact.any(1) & ~self.visited.take(flat_indices[1:])
        self.visited.put(flat_indices[1:][is_new], True)
        self.tile_index = tile_ends[abs(from_ends).argmin(0), self.indices]
        return is_new.sum(0)

    def integrate_motion(self, steer: np.ndarray) -> None:
        self.position += DT * self.velocity
        self.heading *= np.exp(1j * DT * self.yaw_rate)
        steer_change = np.minimum(np.maximum(steer - self.steer, -0.06), 0.06)
        steer_change[self.steer * np.sign(steer_change) >= 0.4] = 0  # Box2D's joint stops only once past its limit
        self.steer = np.minimum(np.maximum(self.steer + steer_change, -0.435), 0.435)
        self.zoom_frame = np.minimum(self.zoom_frame + 1, FPS)

    def locate_off_road_cars(self) -> None:
        """Search the whole track for the nearest tile of each off-road car, which can rejoin it anywhere."""
        off_road_indices = np.flatnonzero(~self.on_road.any(0))
        distances = abs(self.centers[off_road_indices] - self.position[off_road_indices, None])
        self.tile_index[off_road_indices] = distances.argmin(1)

    def get_hull_position(self) -> np.ndarray:
        return self.position - compute_rigid_body().center_of_mass * self.heading

    def get_telemetry(self) -> dict[str, np.ndarray]:
        track_state = self.centers, self.normals, self.visited, self.tile_count, self.tile_index
        return compute_telemetry(*track_state, self.get_hull_position(), self.heading, self.velocity, self.on_road)
