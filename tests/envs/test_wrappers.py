"""The training environments in a user's own loop, which relies on their autoreset metadata."""

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from dueling_toolkit.tasks.racing import Racing

PIPELINES = {
    "direct": {"direct_glance": True},
    "downsampled": {"direct_glance": False},
    "frames": {"glance": False},
    "stock": {"renderer": "stock"},
}


def make_training_envs(pipeline, **values):
    values = {"random_starts": 0, "training_tracks": 0, "brightness_jitter": 0} | PIPELINES[pipeline] | values
    return Racing(**values).make_envs("train", 2)


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_training_envs_autoreset_on_step_after_stall(pipeline):
    envs = make_training_envs(pipeline, stall_steps=2, smooth_progress=False)
    envs.reset(seed=0)
    steps = [envs.step(np.zeros(2, int)) for _ in range(7)]
    assert envs.metadata["autoreset_mode"] == AutoresetMode.NEXT_STEP
    assert [index for index, step in enumerate(steps) if step[3].all()] == [2, 6]
    assert [index for index, step in enumerate(steps) if step[4]["_episode"].any()] == [2, 6]
    assert [index for index, step in enumerate(steps) if not step[1].any()] == [3]


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_training_envs_return_states_that_caller_owns(pipeline):
    envs, reference = (make_training_envs(pipeline, glances=2) for _ in range(2))
    envs.reset(seed=0)[0].fill(0)
    reference.reset(seed=0)
    for _ in range(2):
        states = envs.step(np.full(2, 3))[0]
        np.testing.assert_array_equal(states, reference.step(np.full(2, 3))[0])
        states.fill(0)


@pytest.mark.parametrize("pipeline", ["direct", "downsampled"])
@pytest.mark.parametrize("seed", [np.int64(5), [5, 9]])
def test_training_envs_with_any_seed_type_are_reproducible(pipeline, seed):
    def collect_states():
        envs = make_training_envs(pipeline, brightness_jitter=50)
        return [envs.reset(seed=seed)[0], *(envs.reset()[0] for _ in range(4))]

    np.testing.assert_array_equal(collect_states(), collect_states())


@pytest.mark.parametrize("action", [-1, 5, 1.0])
def test_mirrored_envs_reject_invalid_action(action):
    envs = make_training_envs("direct", mirror=True)
    envs.reset(seed=0)
    with pytest.raises(ValueError, match="integers from 0 to 4"):
        envs.step(np.array([0, action]))
