"""Scores: greedy episodes in the task's own environment, in this process and in a pool's."""

import concurrent.futures
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypedDict

import cloudpickle
import gymnasium as gym
import numpy as np
from tqdm import tqdm

from dueling_toolkit.checkpoints.records import SettingValues
from dueling_toolkit.common.errors import check_rewards
from dueling_toolkit.common.processes import create_process_pool
from dueling_toolkit.common.signals import check_interrupt, defer_interrupts
from dueling_toolkit.common.system import use_one_thread
from dueling_toolkit.envs.seeds import seed_global_rngs
from dueling_toolkit.evaluation.policy import Policy
from dueling_toolkit.evaluation.statistics import compute_confidence_interval
from dueling_toolkit.tasks.settings import EpisodeResult, Settings

MIN_EPISODES_FOR_WORKERS = 5  # fewer finish before a worker has imported PyTorch


class Report(TypedDict):
    """The object in score.json and --json. It also has the keys of Settings.summarize_episodes."""

    episodes: int
    mean: float
    std: float | None
    ci95: list[float] | None
    conditions: SettingValues
    results: list[EpisodeResult]


class Timestep(NamedTuple):
    state: Any
    score: float  # the return so far
    info: dict[str, Any]


def run_episode(env: gym.Env, policy: Callable[[Any], Any], seed: int) -> Iterator[Timestep]:
    """Yield every timestep of one episode, from its first state to its last."""
    state, info = env.reset(seed=seed)
    score, terminated, truncated = 0.0, False, False
    yield Timestep(state, score, info)
    while not (terminated or truncated):
        check_interrupt()
        state, reward, terminated, truncated, info = env.step(policy(state))
        score += float(reward)
        yield Timestep(state, score, info)


def score_episode(policy: Policy, seed: int) -> EpisodeResult:
    with defer_interrupts(), use_one_thread(), seed_global_rngs(seed), policy.settings.make_env("score") as env:
        [last] = deque(run_episode(env, policy, seed), maxlen=1)
        outcome = policy.settings.get_episode_outcome(env, last.info)
    check_rewards(last.score)
    return {"seed": seed, "score": last.score, **outcome}


def score_pickled_episode(pickled_policy: bytes, seed: int) -> EpisodeResult:
    return score_episode(cloudpickle.loads(pickled_policy), seed)


def make_report(settings: Settings, results: list[EpisodeResult], conditions: SettingValues) -> Report:
    scores = [result["score"] for result in results]
    report: Any = {
        "episodes": len(scores),
        "mean": float(np.mean(scores)),
        "std": float(np.std(scores, ddof=1)) if len(scores) > 1 else None,
        "ci95": compute_confidence_interval(scores),
    }
    return report | settings.summarize_episodes(results) | {"conditions": conditions, "results": results}


def import_scoring_modules() -> None:
    """Do nothing. Unpickling this function imports the module in a worker."""


class Scorer:
    """Share episodes between this process and `worker_count` others. A worker takes none until it has started."""

    def __init__(self, pool: concurrent.futures.Executor | None = None, worker_count: int = 0) -> None:
        self.pool = pool
        self.startups = [pool.submit(import_scoring_modules) for _ in range(worker_count)] if pool else []

    def score_episodes(self, policy: Policy, seeds: range) -> list[EpisodeResult]:
        pending_seeds, futures = deque(seeds), dict[int, concurrent.futures.Future[EpisodeResult]]()
        pickled_policy = cloudpickle.dumps(policy) if self.pool else b""
        lock, results = threading.RLock(), {}

        def submit_next(previous: concurrent.futures.Future[Any]) -> None:
            with lock:
                if not (self.pool and pending_seeds) or previous.cancelled() or previous.exception():
                    return
                try:
                    future = self.pool.submit(score_pickled_episode, pickled_policy, pending_seeds[-1])
                except concurrent.futures.BrokenExecutor:  # this process scores the remaining seeds
                    return
                futures[pending_seeds.pop()] = future
            future.add_done_callback(submit_next)

        def take_next() -> int | None:
            with lock:
                return pending_seeds.popleft() if pending_seeds else None

        try:
            for startup in self.startups:
                startup.add_done_callback(submit_next)
            with tqdm(total=len(seeds), desc="scoring", unit="episode", leave=False, disable=None) as progress_bar:
                while (seed := take_next()) is not None:
                    results[seed] = score_episode(policy, seed)
                    progress_bar.update(len(seeds) - len(pending_seeds) - progress_bar.n)
        finally:
            with lock:
                pending_seeds.clear()
        try:
            return [results.get(seed) or futures[seed].result() for seed in seeds]
        except concurrent.futures.BrokenExecutor:
            raise ChildProcessError(
                "a scoring worker exited unexpectedly; pass --workers 0 to score in the main process"
            ) from None

    def evaluate(self, policy: Policy, episodes: int, seed: int = 0) -> Report:
        """Score `policy` on the episodes whose seeds count up from `seed`."""
        results = self.score_episodes(policy, range(seed, seed + episodes))
        return make_report(policy.settings, results, policy.conditions)


@contextlib.contextmanager
def create_scorer(worker_count: int, total_episodes: int) -> Iterator[Scorer]:
    worker_count = min(worker_count, total_episodes // MIN_EPISODES_FOR_WORKERS)
    with create_process_pool(worker_count) as pool:
        yield Scorer(pool, worker_count)


def evaluate(policy: Policy, episodes: int, seed: int = 0, worker_count: int = 0) -> Report:
    with create_scorer(worker_count, episodes) as scorer:
        return scorer.evaluate(policy, episodes, seed)
