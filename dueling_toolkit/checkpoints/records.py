"""The types of what a run stores."""

from typing import Any, NotRequired, TypedDict

from torch import Tensor

FORMAT = 4  # of checkpoints and config.json
METRIC_COLUMNS = (
    "step",
    "seconds",
    "episodes",
    "episodic_return",
    "td_loss",
    "q_values",
    "epsilon",
    "validation_score",
    "predicted_q",
    "actual_return",
)

type StateDict = dict[str, Tensor]
type SettingValues = dict[str, Any]  # by the name of a Settings field
type MetricsRow = dict[str, float | None]  # METRIC_COLUMNS and the agent's own metrics


class CodeRecord(TypedDict):
    overridden: list[str]  # the script's definitions that a subclass or an edit replaced, such as "Agent.sync"
    sources: dict[str, str]  # a hash of each source, by the name of its file or class


class Header(TypedDict):
    """What config.json and every checkpoint hold."""

    format: int
    task: str
    settings: SettingValues  # as requested
    settings_class: NotRequired[str]
    agent_class: NotRequired[str]
    code: NotRequired[CodeRecord]


class TrainingState(TypedDict):
    """What last.pt adds, for resuming."""

    agent: dict[str, Any]  # Agent.state_dict(), encoded by agent_state.encode_state
    seconds: float
    episodes: int
    updates: int
    ema_updates: int  # for the moving average's bias correction
    warm_up: int  # remaining updates of the learning-rate warm-up
    rows: list[MetricsRow]
    previous_limits: list[list[int]]  # (total_steps, total_episodes) before each extension


class Checkpoint(Header):
    driver: StateDict  # the policy's weights
    step: NotRequired[int]
    probe_q_values: NotRequired[list[list[float]]]  # the policy's output for compatibility.make_probe_states
    layers: NotRequired[dict[str, str]]  # instead, in format 3: the types of the layers that have no parameters
    validation_score: NotRequired[float]  # in best.pt
    to_beat: NotRequired[float]  # in best.pt: the validation score that replaces it
    training: NotRequired[TrainingState]  # in last.pt
    imported_from: NotRequired[str]  # never on disk: the key under which a foreign file holds the course's network


class InactiveSetting(TypedDict):
    """A setting whose requested value is not what runs."""

    requested: Any
    effective: Any
    reason: str


class Config(Header):
    inactive: dict[str, InactiveSetting]
