"""A user's file, for --agent-class and --settings-class."""

from dataclasses import dataclass

from dueling_carracing import Agent
from tests.helpers import TwoStepSettings


@dataclass(frozen=True)
class BonusSettings(TwoStepSettings):
    total_steps: int = 160
    eval_episodes: int = 2
    final_episodes: int = 8
    bonus: float = 0.0


class BonusAgent(Agent):
    def compute_target(self, batch):
        self.metrics["bonus"] = self.settings.bonus
        return super().compute_target(batch) + self.settings.bonus


class DivergingAgent(Agent):
    def compute_target(self, batch):
        return super().compute_target(batch) * float("nan")
