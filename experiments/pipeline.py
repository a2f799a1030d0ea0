"""One step of CarRacing at each stage of the course's wrapper pipeline, as a figure and a table."""

import argparse
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from dueling_carracing import wrap_env
from dueling_toolkit.cli.parsing import make_integer_parser
from dueling_toolkit.envs.seeds import FIRST_VALIDATION_SEED
from dueling_toolkit.evaluation.policy import load_policy
from dueling_toolkit.evaluation.scoring import run_episode
from dueling_toolkit.reporting.figures import make_figure
from dueling_toolkit.reporting.tables import print_table
from experiments import common

RECORDED_OBSERVATION_COUNT = 4  # the frames of one step, or the steps of one state


class Stage(NamedTuple):
    name: str
    observations: deque[np.ndarray]  # its latest outputs, oldest first


def record_stage(env: gym.Env, stages: list[Stage]) -> gym.Env:
    """Wrap `env` so that it records its observations, and insert its Stage before those of the outer wrappers."""
    stage = Stage(type(env).__name__, deque(maxlen=RECORDED_OBSERVATION_COUNT))
    stages.insert(0, stage)

    def record_observation(observation: np.ndarray) -> np.ndarray:
        stage.observations.append(observation)
        return observation

    return gym.wrappers.TransformObservation(env, record_observation, env.observation_space)


def capture_stages(policy: Callable[[Any], int], step_count: int) -> list[Stage]:
    """Drive for `step_count` steps on the first validation track. Return the stages from CarRacing outwards."""
    stages: list[Stage] = []
    wrapper: Any = wrap_env(gym.make("CarRacing-v3", continuous=False).unwrapped)
    with record_stage(wrapper, stages) as env:
        while isinstance(wrapper, gym.Wrapper):
            inner_env = wrapper.env
            wrapper.env = record_stage(inner_env, stages)
            wrapper = inner_env
        timesteps = run_episode(env, policy, FIRST_VALIDATION_SEED)
        for _ in itertools.islice(timesteps, step_count + 1):  # the first timestep is the reset
            pass
    return stages


def make_pipeline_figure(stages: list[Stage]) -> Any:
    """Show every frame of the step at the first stage and of the state at the last, and one frame in between."""
    first, *middle, last = stages
    rows = [list(first.observations), [stage.observations[-1] for stage in middle], list(last.observations[-1])]
    title_rows = [
        [f"{first.name}, frame {number}" for number in range(1, len(rows[0]) + 1)],
        [f"{stage.name}\n{stage.observations[-1].shape}" for stage in middle],
        [f"{last.name}[{index}]" for index in range(len(rows[2]))],
    ]
    figure, grid = make_figure(len(rows), max(map(len, rows)), 9, 7.6)
    for panels, images, titles in zip(grid, rows, title_rows, strict=True):
        for axes, image, title in zip(panels, images, titles, strict=False):
            axes.imshow(image, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
            axes.set_title(title, fontsize=10)
    for axes in grid.flat:
        axes.set_axis_off()
    return figure


def run_experiment(arguments: argparse.Namespace) -> None:
    stages = capture_stages(load_policy(common.ROOT / "pretrained" / "driver.pt"), arguments.step)
    rows = [(name, observations[-1].shape, f"{observations[-1].nbytes:,}") for name, observations in stages]
    print_table(("stage", "observation shape", "bytes"), rows)
    common.save_plot(make_pipeline_figure(stages), arguments.out / "pipeline.png")


def main() -> None:
    parser = common.make_parser(__doc__, "pipeline", redraw=False)
    parser.add_argument("--step", type=make_integer_parser(150), default=49, help="the step to show (default: 49)")
    parser.run(run_experiment)


if __name__ == "__main__":
    main()
