"""Measurements that show that a run has not learned."""

import numpy as np

from dueling_toolkit.evaluation.policy import Policy
from dueling_toolkit.evaluation.scoring import Report, score_episode
from dueling_toolkit.reporting.tables import choose_score_format
from dueling_toolkit.training.run import Run

MAX_IDLE_EPISODES = 20


class ConstantPolicy(Policy):
    action = 0

    def __call__(self, state: object) -> int:
        return self.action


def compare_with_idle_policy(run: Run, report: Report) -> str:
    """Score the task's idle action on the same episodes, unless the score is beyond what it can earn."""
    idle = run.settings.get_idle_action()
    results = report["results"][:MAX_IDLE_EPISODES]
    score = np.mean([result["score"] for result in results])
    if not idle or score > idle.max_score:
        return ""
    policy = ConstantPolicy(run.settings, run.average.network)
    policy.action = idle.action
    idle_score = np.mean([score_episode(policy, result["seed"])["score"] for result in results])
    if score > idle_score + 1e-6 * abs(idle_score):
        return ""
    number_format = choose_score_format([score, idle_score])
    return (
        f"the policy scores {score:{number_format}} on {len(results)} episode(s), "
        f"and {idle.description} scores {idle_score:{number_format}}"
    )


def check_q_range(run: Run) -> str:
    """Report a Q of over twice the largest possible return, or as far below the smallest."""
    q = run.log.rows[-1]["predicted_q"] or 0
    minimum, maximum = run.return_range
    margin = maximum if q > 0 and maximum else maximum - minimum
    if not margin or minimum - margin <= q <= maximum + margin:
        return ""
    return f"the mean predicted Q is {q:.4g}, but the stored rewards allow returns of {minimum:.4g} to {maximum:.4g}"


def diagnose_run(run: Run, report: Report) -> list[str]:
    """Return the closing lines of a run that has failed, or [] if no measurement shows that."""
    findings = [compare_with_idle_policy(run, report), check_q_range(run)]
    if run.is_target_unchanged:
        findings.append(f"the target network did not change in {run.updates - run.initial_updates:,} updates")
    lines = [f"warning: {finding}" for finding in findings if finding]
    return [*lines, 'See "It does not learn", in docs/not-learning.md.'] if lines else []
