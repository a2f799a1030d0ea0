"""Score students' programs. Each runs in processes of its own, which share its episodes."""

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Generator, Sequence
from pathlib import Path

from dueling_toolkit.checkpoints.records import SettingValues
from dueling_toolkit.common.isolation import run_isolated
from dueling_toolkit.evaluation.grading import Grade
from dueling_toolkit.evaluation.program_episodes import score_unclaimed_episodes
from dueling_toolkit.evaluation.scoring import Report, make_report
from dueling_toolkit.evaluation.submissions import Submission
from dueling_toolkit.tasks.racing import Racing
from dueling_toolkit.tasks.settings import EpisodeResult

DEFAULT_TIMEOUT_SECONDS = 60  # for the import, and for each episode
STARTUP_SECONDS = 60


def summarize_program(settings: Racing, results: list[EpisodeResult]) -> Report:
    conditions = {"actions": "continuous"} if results[0]["continuous"] else {}
    results = sorted(results, key=lambda result: result["seed"])
    return make_report(settings, results, conditions | settings.get_nonstandard_settings())


def grade_programs(
    submissions: Sequence[Submission],
    seeds: range,
    process_count: int,
    timeout: float | None,
    env_options: SettingValues,
) -> Generator[Grade]:
    """Yield a Grade for each submission, in order. A process that finishes early starts on the next program."""
    settings = Racing().with_environment(env_options)
    timeout = timeout or DEFAULT_TIMEOUT_SECONDS
    total_timeout = STARTUP_SECONDS + timeout * (1 + len(seeds))  # for code that blocks the process's own timer
    copy_count = min(process_count, len(seeds))
    paths = list(dict.fromkeys(submission.path.resolve() for submission in submissions))
    outcomes_by_path = {}
    with tempfile.TemporaryDirectory() as claims_directory:
        score_episodes = functools.partial(
            score_unclaimed_episodes,
            seeds=seeds,
            claims_directory=Path(claims_directory),
            timeout=timeout,
            options=settings.get_env_options(),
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
                    yield Grade(submission.name, submission, summarize_program(settings, results), settings)
