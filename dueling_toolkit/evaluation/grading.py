"""Score many submissions on the same episodes. A failure affects only its own row."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

import torch

from dueling_carracing import Agent
from dueling_toolkit.checkpoints.reader import check_finite_weights, read_checkpoint, read_checkpoints
from dueling_toolkit.checkpoints.records import Checkpoint, SettingValues
from dueling_toolkit.common.errors import UsageError, prefix_errors
from dueling_toolkit.evaluation.policy import make_policy
from dueling_toolkit.evaluation.scoring import Report, Scorer
from dueling_toolkit.evaluation.submissions import Submission
from dueling_toolkit.tasks.settings import Settings

PRETRAINED_DIRECTORY = Path(__file__).parents[2] / "pretrained"


@dataclasses.dataclass
class Grade:
    name: str  # the submission's, followed by [key] if its file holds several networks
    submission: Submission
    report: Report | None = None
    settings: Settings | None = None
    error: str = ""
    identical_names: list[str] = dataclasses.field(default_factory=list)  # other files with the same weights
    training_seed: int | None = None  # if the file records it


def hash_weights(checkpoint: Checkpoint) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(checkpoint["driver"].items()):
        digest.update(tensor.detach().to(torch.float32).contiguous().numpy().tobytes())
    return digest.hexdigest()


@functools.cache
def hash_pretrained_policies() -> dict[str, Path]:
    paths_by_hash = {}
    for path in PRETRAINED_DIRECTORY.glob("*.pt"):
        with contextlib.suppress(UsageError):
            paths_by_hash[hash_weights(read_checkpoint(path))] = path
    return paths_by_hash


@contextlib.contextmanager
def record_errors(grade: Grade) -> Iterator[None]:
    try:
        yield
    except (UsageError, FloatingPointError) as error:
        grade.error = str(error).removeprefix(f"{grade.submission.path}: ")
    except ChildProcessError:  # the pool is broken for every later submission too
        raise
    except Exception as error:
        grade.error = f"scoring raised {error!r:.300}"


@dataclasses.dataclass
class Grader:
    scorer: Scorer
    settings_class: type[Settings]
    agent_class: type[Agent]
    episodes: int | None  # None is each task's own number
    seed: int
    env_options: SettingValues
    grades_by_weights: dict[str, list[Grade]] = dataclasses.field(default_factory=dict, init=False)
    grades_by_contents: dict[str, Grade] = dataclasses.field(default_factory=dict, init=False)

    def grade_submission(self, submission: Submission) -> Iterator[Grade]:
        """Yield a Grade for each network, or one with an error. Later calls can add to its `identical_names`."""
        file_grade, checkpoints = Grade(submission.name, submission, error=submission.error), []
        if not file_grade.error:
            with record_errors(file_grade), prefix_errors(submission.path):
                checkpoints = read_checkpoints(submission.path)
        if file_grade.error:
            yield file_grade
        for checkpoint in checkpoints:
            name = f"{submission.name}[{checkpoint['imported_from']}]" if len(checkpoints) > 1 else submission.name
            grade = Grade(name, submission, training_seed=checkpoint["settings"].get("seed"))
            with record_errors(grade):
                self.grade_checkpoint(grade, checkpoint)
            yield grade

    def grade_checkpoint(self, grade: Grade, checkpoint: Checkpoint) -> None:
        check_finite_weights(checkpoint)
        weights_hash = hash_weights(checkpoint)
        self.record_identical_weights(grade, weights_hash)
        header = {key: value for key, value in checkpoint.items() if key not in ("driver", "training")}
        earlier = self.grades_by_contents.setdefault(weights_hash + json.dumps(header, default=repr), grade)
        grade.settings, grade.report = (
            (earlier.settings, earlier.report) if earlier.report else self.score_checkpoint(checkpoint)
        )

    def record_identical_weights(self, grade: Grade, weights_hash: str) -> None:
        pretrained_path = hash_pretrained_policies().get(weights_hash)
        if pretrained_path and not pretrained_path.samefile(grade.submission.path):
            grade.identical_names.append(f"this project's pretrained/{pretrained_path.name}")
        for other in self.grades_by_weights.setdefault(weights_hash, []):
            if other.submission is not grade.submission:
                other.identical_names.append(grade.name)
                grade.identical_names.append(other.name)
        self.grades_by_weights[weights_hash].append(grade)

    def score_checkpoint(self, checkpoint: Checkpoint) -> tuple[Settings, Report]:
        policy = make_policy(checkpoint, self.settings_class, self.agent_class, self.env_options)
        episodes = self.episodes or policy.settings.scoring_episodes
        return policy.settings, self.scorer.evaluate(policy, episodes, self.seed)
