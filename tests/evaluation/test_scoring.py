import concurrent.futures

import pytest

from dueling_toolkit.envs.single import make_env
from dueling_toolkit.evaluation.policy import load_policy
from dueling_toolkit.evaluation.scoring import Scorer, evaluate, run_episode
from tests.helpers import PRETRAINED_POLICY, TwoStepSettings, train_run


class InlineExecutor(concurrent.futures.Executor):
    """Execute calls at submission, and behave as a pool whose process died after `call_limit` calls."""

    def __init__(self, call_limit):
        self.remaining_calls = call_limit

    def submit(self, function, *arguments):
        if not self.remaining_calls:
            raise concurrent.futures.BrokenExecutor
        self.remaining_calls -= 1
        future = concurrent.futures.Future()
        future.set_result(function(*arguments))
        return future


@pytest.mark.parametrize("call_limit", [1, 4, 9])
def test_scorer_any_split_with_pool_gives_same_report(tmp_path, call_limit):
    train_run(TwoStepSettings(total_steps=40, learning_starts=8, learning_rate=1e-9), tmp_path)
    policy, pool = load_policy(tmp_path, TwoStepSettings), InlineExecutor(call_limit)
    assert Scorer(pool, 1).evaluate(policy, 8, seed=3) == evaluate(policy, 8, seed=3)
    assert pool.remaining_calls == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["driver.pt", "fine.pt"])
def test_evaluate_pretrained_policy_equals_manual_loop(name):
    policy = load_policy(PRETRAINED_POLICY.with_name(name))
    *_, last = run_episode(make_env("stock", continuous=True), lambda state: policy.controls[policy(state)], 7)
    assert evaluate(policy, 1, seed=7)["mean"] == last.score > 850
