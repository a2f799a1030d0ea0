"""The batched simulator beside Gymnasium and EnvPool: its speed, and the scores that it gives."""

import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import Any

import gymnasium as gym

from dueling_carracing import predict_q_values
from dueling_toolkit.common.csv_files import CsvRow
from dueling_toolkit.common.system import use_one_thread
from dueling_toolkit.envs import renderers, tracks
from dueling_toolkit.envs.simulator import QuickCarRacing
from dueling_toolkit.envs.single import make_env
from dueling_toolkit.evaluation.policy import Policy, load_policy
from dueling_toolkit.evaluation.rollouts import get_scores, run_batch
from dueling_toolkit.evaluation.scoring import run_episode
from experiments.benchmarks.harness import PRETRAINED, Context, measure_seconds, score_checkpoint

BATCH_STEPS = 500
CAR_COUNT = 256


def clear_track_caches() -> None:
    for function in (tracks.generate_track, renderers.get_track_map, renderers.render_road_mask):
        function.cache_clear()


def time_one_car(env: gym.Env, laps: list[list[int]]) -> float:
    """Return frames per second while replaying each lap's actions, resets included."""
    clear_track_caches()
    start_time = time.perf_counter()
    for seed, actions in enumerate(laps):
        env.reset(seed=seed)
        for action in actions:
            env.step(action)
    return 4 * sum(map(len, laps)) / (time.perf_counter() - start_time)


def time_batch(policy: Policy, glances: int) -> float:
    """Return frames per second, without the policy's time and without generating the tracks."""
    envs = QuickCarRacing(CAR_COUNT, track_count=32, glances=glances)
    envs.reset(seed=0)
    seconds = 0.0
    for _ in range(BATCH_STEPS):
        inputs = envs.states if glances else policy.settings.preprocess(envs.states)
        actions = predict_q_values(policy.network, inputs).argmax(1).numpy()
        seconds += measure_seconds(functools.partial(envs.step, actions))
    return 4 * BATCH_STEPS * CAR_COUNT / seconds


def measure_simulators(context: Context) -> Iterator[CsvRow]:
    from experiments.benchmarks import peers

    policy = load_policy(PRETRAINED / "driver.pt")
    with use_one_thread():
        laps = [[policy(step.state) for step in run_episode(make_env(), policy, seed)][:-1] for seed in range(3)]
        rates = {
            f"ours, {CAR_COUNT} cars, downsampled observations": time_batch(policy, glances=1),
            f"ours, {CAR_COUNT} cars, full frames": time_batch(policy, glances=0),
            "ours, one car": time_one_car(make_env(), laps),
            "EnvPool": peers.measure_envpool_rate(laps),
            'Gymnasium through make_env("stock")': time_one_car(make_env("stock"), laps),
            "Gymnasium with the course's wrappers": time_one_car(peers.make_course_env(), laps[:1]),
        }
    for name, rate in rates.items():
        yield {"simulator": name, "frames/s": round(rate), "relative to EnvPool": round(rate / rates["EnvPool"], 1)}


def measure_agreement(context: Context) -> Iterator[CsvRow]:
    """Score the pretrained policy on the 100 scoring tracks, with each renderer."""
    path = PRETRAINED / "driver.pt"
    policy: Any = load_policy(path)
    row: CsvRow = {"policy": path.name, "Gymnasium": round(score_checkpoint(path)["mean"], 1)}
    for column, is_direct in (("simulator, full frames", False), ("simulator, direct glance", True)):
        envs = dataclasses.replace(policy.settings, direct_glance=is_direct).make_envs("validate", 100)
        row[column] = round(float(get_scores(run_batch(envs, policy.network, 0)).mean()), 1)
    yield row
