"""What a file that holds only the course's weights leaves undetermined."""

import dataclasses

from torch import nn

from dueling_toolkit.checkpoints.course_weights import FIRST_WEIGHT
from dueling_toolkit.checkpoints.records import Checkpoint, SettingValues
from dueling_toolkit.common.system import use_one_thread
from dueling_toolkit.evaluation.rollouts import get_scores, run_greedy_episodes
from dueling_toolkit.tasks.settings import Settings

PIXEL_RANGE_EPISODES = 8
MIN_VALID_SCORE = 0  # untrained networks score from about -93 to -35, whatever the pixel range
UNCONFIRMED_RANGE = (
    "unconfirmed: the chapter's forward and wrappers do not drive these weights with either range "
    "(if the student's differ, hand in a make_policy)"
)


def select_pixel_range(settings: Settings, network: nn.Module) -> str | None:
    """Decide on validation tracks whether the course's network expects pixels from 0 to 1 or 0 to 255.

    A state_dict does not record that. Multiplying the first weight by 255 converts the second kind exactly.
    If neither mean score exceeds MIN_VALID_SCORE, use 0 to 1 and return None.
    """
    weights = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    candidates = {"0 to 1": weights, "0 to 255": weights | {FIRST_WEIGHT: 255 * weights[FIRST_WEIGHT]}}
    settings, scores = dataclasses.replace(settings, renderer="quick"), {}  # type: ignore[call-arg]
    for pixel_range, candidate in candidates.items():
        network.load_state_dict(candidate)
        with use_one_thread():  # more threads would spin while the scoring processes use the other cores
            episodes = run_greedy_episodes(settings, network, PIXEL_RANGE_EPISODES)
        scores[pixel_range] = get_scores(episodes).mean()
    best_range = "0 to 255" if scores["0 to 255"] > max(scores["0 to 1"], MIN_VALID_SCORE) else "0 to 1"
    network.load_state_dict(candidates[best_range])
    return best_range if scores[best_range] > MIN_VALID_SCORE else None


def adapt_bare_weights(settings: Settings, network: nn.Module, checkpoint: Checkpoint) -> SettingValues:
    """Convert `network` to pixels from 0 to 1, and return the conditions that its report names."""
    conditions = {"pixels": select_pixel_range(settings, network) or UNCONFIRMED_RANGE}
    if checkpoint["imported_from"]:
        conditions["weights_key"] = checkpoint["imported_from"]
    return conditions
