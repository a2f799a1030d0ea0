"""Score many submissions on the same episodes. A failure affects only its own row."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Sequence

import torch

from dueling_carracing import Agent
from dueling_toolkit.checkpoints.reader import read_checkpoint
from dueling_toolkit.checkpoints.records import Checkpoint
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.evaluation.policy import make_policy
from dueling_toolkit.evaluation.scoring import Report, Scorer
from dueling_toolkit.evaluation.submissions import Submission
from dueling_toolkit.tasks.settings import Settings


@dataclasses.dataclass
class Grade:
    name: str
    report: Report | None = None
    settings: Settings | None = None
    error: str = ""
    identical_names: list[str] = dataclasses.field(default_factory=list)  # other submissions with the same weights


def hash_weights(checkpoint: Checkpoint) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(checkpoint["driver"].items()):
        digest.update(tensor.detach().to(torch.float32).contiguous().numpy().tobytes())
    return digest.hexdigest()


@dataclasses.dataclass
class Grader:
    scorer: Scorer
    settings_class: type[Settings]
    agent_class: type[Agent]
    episodes: int | None  # None is each task's own number
    seed: int

    def grade_all(self, submissions: Sequence[Submission]) -> Iterator[Grade]:
        """Yield a Grade for each submission. A later one can add to an earlier Grade's `identical_names`."""
        grades_by_weights: dict[str, list[Grade]] = {}
        grades_by_contents: dict[str, Grade] = {}
        for submission in submissions:
            grade = Grade(submission.name, error=submission.error)
            try:
                if not grade.error:
                    checkpoint = read_checkpoint(submission.path)
                    weights_hash = hash_weights(checkpoint)
                    for other in grades_by_weights.setdefault(weights_hash, []):
                        other.identical_names.append(grade.name)
                        grade.identical_names.append(other.name)
                    grades_by_weights[weights_hash].append(grade)
                    header = {key: value for key, value in checkpoint.items() if key not in ("driver", "training")}
                    earlier = grades_by_contents.setdefault(weights_hash + json.dumps(header, default=repr), grade)
                    grade.settings, grade.report = (
                        (earlier.settings, earlier.report) if earlier.report else self.score(checkpoint)
                    )
            except (UsageError, FloatingPointError) as error:
                grade.error = str(error).removeprefix(f"{submission.path}: ")
            except ChildProcessError:
                raise
            except Exception as error:
                grade.error = f"scoring raised {error!r:.300}"
            yield grade

    def score(self, checkpoint: Checkpoint) -> tuple[Settings, Report]:
        policy = make_policy(checkpoint, self.settings_class, self.agent_class)
        return policy.settings, self.scorer.evaluate(
            policy, self.episodes or policy.settings.scoring_episodes, self.seed
        )
