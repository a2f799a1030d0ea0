"""The choice of best.pt."""

import copy
import math
from collections.abc import Callable

import numpy as np
from torch import nn

from dueling_toolkit.checkpoints.records import StateDict
from dueling_toolkit.evaluation.statistics import compute_standard_error

RETEST_FACTOR = 4


class BestPolicySelector:
    """Select the latest policy whose validation score is within a standard error of the best.

    A few episodes can all miss a rare failure, and later policies fail less often, so a near tie goes to the later one.
    """

    def __init__(self) -> None:
        self.best_score_threshold = -math.inf
        self.best_weights: StateDict = {}

    def is_best(self, scores: np.ndarray) -> bool:
        return bool(scores.mean() >= self.best_score_threshold)

    def is_best_on_retest(self, network: nn.Module, compute_scores: Callable[[nn.Module], np.ndarray]) -> bool:
        """Compare the final `network` with the selected one again. `compute_scores` should use more episodes."""
        best_network = copy.deepcopy(network)
        best_network.load_state_dict(self.best_weights)
        current_scores, best_scores = compute_scores(network), compute_scores(best_network)
        return bool(current_scores.mean() >= best_scores.mean() - compute_standard_error(best_scores))

    def select(self, network: nn.Module, scores: np.ndarray) -> None:
        threshold = float(scores.mean()) - compute_standard_error(scores)
        self.best_score_threshold = max(self.best_score_threshold, threshold)
        self.best_weights = copy.deepcopy(network.state_dict())
