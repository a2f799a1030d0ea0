"""Score students' programs. Each runs in processes of its own, which share its episodes."""

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dueling_toolkit.common.isolation import run_isolated
from dueling_toolkit.evaluation.grading import Grade
from dueling_toolkit.evaluation.program_episodes import score_unclaimed_episodes
from dueling_toolkit.evaluation.scoring import Report
from dueling_toolkit.evaluation.statistics import compute_confidence_interval
from dueling_toolkit.evaluation.submissions import Submission
from dueling_toolkit.tasks.racing import Racing
from dueling_toolkit.tasks.settings import EpisodeResult

DEFAULT_TIMEOUT_SECONDS = 60  # for the import, and for each episode
STARTUP_SECONDS = 60


def make_report(results: list[EpisodeResult]) -> Report:
    results = sorted(results, key=lambda result: result["seed"])
    scores = [result["score"] for result in results]
    report: Any = {"episodes": len(scores), "mean": float(np.mean(scores)), "ci95": compute_confidence_interval(scores)}
    report["std"] = float(np.std(scores, ddof=1)) if len(scores) > 1 else None
    conditions = {"actions": "continuous"} if results[0]["continuous"] else {}
    return report | Racing().summarize_episodes(results) | {"conditions": conditions, "results": results}


def grade_programs(
    submissions: Sequence[Submission], seeds: range, process_count: int, timeout: float | None
) -> Generator[Grade]:
    """Yield a Grade for each submission, in order. A process that finishes early starts on the next program."""
    timeout = timeout or DEFAULT_TIMEOUT_SECONDS
    total_timeout = STARTUP_SECONDS + timeout * (1 + len(seeds))  # for code that blocks the process's own timer
    copy_count = min(process_count, len(seeds))
    paths = list(dict.fromkeys(submission.path.resolve() for submission in submissions))
    outcomes_by_path = {}
    with tempfile.TemporaryDirectory() as claims_directory:
        score_episodes = functools.partial(
            score_unclaimed_episodes, seeds=seeds, claims_directory=Path(claims_directory), timeout=timeout
        )
        jobs = [path for path in paths for _ in range(copy_count)]
        outcomes = run_isolated(score_episodes, jobs, total_timeout, process_count, use_file_directory=True)
        with contextlib.closing(outcomes):
            for submission in submissions:
                if (path := submission.path.resolve()) not in outcomes_by_path:
                    outcomes_by_path[path] = list(itertools.islice(outcomes, copy_count))
                errors = [outcome.error for outcome in outcomes_by_path[path] if outcome.error]
                if errors:
                    yield Grade(submission.name, submission, error=errors[0])
                else:
                    results = [result for outcome in outcomes_by_path[path] for result in outcome.results]
                    yield Grade(submission.name, submission, make_report(results), Racing())
