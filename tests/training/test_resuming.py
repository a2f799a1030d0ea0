import copy
import json
import shutil
from collections import Counter, defaultdict, deque

import numpy as np
import pytest
import torch

from dueling_carracing import Agent, train
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.training.finishing import write_score
from dueling_toolkit.training.run import Run
from dueling_toolkit.training.schedule import WARMUP_UPDATES
from tests.helpers import TwoStepSettings, flatten_weights, load_checkpoint, read_directory, train_run
from tests.training.support import (
    call_at_step,
    interrupt_run,
    read_config_json,
    record_learning_rates,
    train_briefly,
    train_until_interrupted,
)

SETTINGS = TwoStepSettings(total_steps=480, log_every=80, eval_freq=160, eval_episodes=4)


def resume_run(path, agent_class=Agent, **overrides):
    return Run.resume(path, TwoStepSettings, agent_class, **overrides)


def get_restorable_state(run):
    agent = run.agent
    networks = [network.state_dict() for network in (agent.updating_net, agent.frozen_net, run.average.network)]
    counters = run.step, run.episodes, run.updates, run.average.update_count, run.selector.best_score_threshold
    return networks, agent.optimizer.state_dict()["state"], agent.epsilon, counters


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, ZeroDivisionError])
def test_resume_restores_training_state(tmp_path, error_type):
    stopped = interrupt_run(Run(SETTINGS, tmp_path), 328, error_type)
    resumed = resume_run(tmp_path / "last.pt")
    torch.testing.assert_close(get_restorable_state(resumed), get_restorable_state(stopped), atol=0, rtol=0)


def test_resume_continues_log_and_schedules(tmp_path):
    train_until_interrupted(320, SETTINGS, tmp_path)
    rates = record_learning_rates(run := resume_run(tmp_path))
    train(run)
    steps = list(range(80, 481, 80))
    assert [row["step"] for row in run.log.rows] == steps
    assert [row["epsilon"] for row in run.log.rows] == pytest.approx([1 - 3e-4 * step for step in steps])
    assert rates == pytest.approx([0.01 * (480 - step) / 240 for step in range(320, 472, 8)])


def test_resume_restores_subclass_state(tmp_path):
    class AnnealingAgent(Agent):
        temperature = 1.0

        def sync(self):
            self.temperature *= 0.5
            self.frozen_net = copy.deepcopy(self.updating_net)

    stopped = train_until_interrupted(200, SETTINGS, tmp_path, AnnealingAgent)
    agent = resume_run(tmp_path, AnnealingAgent).agent
    assert agent.temperature == 0.25
    torch.testing.assert_close(agent.frozen_net.state_dict(), stopped.agent.frozen_net.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "value",
    [np.arange(3.0), deque([1.0, 2.0], 5), {1, 2}, Counter({b"state": 2}), defaultdict(int, {(0, 1): 3}), (1, [None])],
    ids=lambda value: type(value).__name__,
)
def test_resume_restores_container_attribute_with_its_type(tmp_path, value):
    run = Run(SETTINGS, tmp_path)
    run.agent.statistics = value
    interrupt_run(run, 8)
    assert repr(resume_run(tmp_path).agent.statistics) == repr(value)


def test_resume_keeps_default_factory_that_init_sets(tmp_path):
    class CountingAgent(Agent):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.visit_counts = defaultdict(lambda: [0, 0])

    run = Run(SETTINGS, tmp_path, CountingAgent)
    run.agent.visit_counts["seen"][1] += 1
    interrupt_run(run, 8)
    visit_counts = resume_run(tmp_path, CountingAgent).agent.visit_counts
    assert (visit_counts["seen"], visit_counts["unseen"]) == ([0, 1], [0, 0])


def test_unsavable_attribute_is_named_in_warning(tmp_path, capsys):
    run = Run(SETTINGS, tmp_path)
    run.agent.handle = object()
    interrupt_run(run, 8)
    assert capsys.readouterr().err.count("will not restore agent.handle") == 1


def test_extended_run_warms_up_and_anneals_learning_rate(tmp_path):
    train_run(TwoStepSettings(total_episodes=200), tmp_path)
    rates = record_learning_rates(run := resume_run(tmp_path, total_steps=4000))
    train(run)
    assert run.log.rows[-1]["step"] == read_config_json(tmp_path)["total_steps"] == 4000
    assert rates[10] < 0.001
    assert max(rates) > 0.009
    assert rates[-1] < 0.0001


@pytest.mark.parametrize("limit", [{"total_steps": 80}, {"total_episodes": 10}], ids=str)
def test_resume_with_passed_limit_is_rejected(tmp_path, limit):
    train_briefly(tmp_path)
    with pytest.raises(UsageError, match="already made 160 steps"):
        resume_run(tmp_path, **limit)


def test_resume_with_same_total_steps_equals_resume_without(tmp_path):
    train_until_interrupted(200, SETTINGS, tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    train(plain := resume_run(tmp_path / "a"))
    train(requeued := resume_run(tmp_path / "b", total_steps=480))
    assert torch.equal(flatten_weights(requeued), flatten_weights(plain))


@pytest.mark.parametrize("limit", [{"total_steps": 160}, {"total_episodes": 80}], ids=str)
def test_resume_with_original_limit_after_mistaken_extension_scores_again(tmp_path, limit):
    write_score(train_run(TwoStepSettings(**limit, eval_freq=80, eval_episodes=4), tmp_path))
    interrupt_run(resume_run(tmp_path, total_steps=2 * 10**7), 240)
    (tmp_path / "score.json").unlink(missing_ok=True)
    train(run := resume_run(tmp_path, **limit))
    write_score(run)
    assert run.step == 240
    assert (tmp_path / "score.json").exists()


def test_resume_continues_warmup(tmp_path):
    train_briefly(tmp_path / "first")
    stopped = train_until_interrupted(80, TwoStepSettings(init_from=tmp_path / "first"), tmp_path / "second")
    run = resume_run(tmp_path / "second")
    assert run.schedule.remaining_warmup_updates == WARMUP_UPDATES - stopped.updates == WARMUP_UPDATES - 9


def test_resume_requires_same_agent_class(tmp_path):
    class Variant(Agent):
        pass

    train_briefly(tmp_path, Variant)
    with pytest.raises(UsageError, match="the class Variant"):
        resume_run(tmp_path)
    assert resume_run(tmp_path, Variant).step == 160


def test_resume_rejects_changed_hyperparameter(tmp_path):
    train_briefly(tmp_path)
    with pytest.raises(UsageError, match="--gamma cannot change"):
        resume_run(tmp_path, gamma=0.9)


@pytest.mark.parametrize("name", ["backup.pt", "backup.ckpt", "backup"])
def test_resume_from_named_file_reads_it_and_preserves_last(tmp_path, name):
    def back_up(run):
        run.save()
        shutil.copy(tmp_path / "last.pt", tmp_path / name)

    train_briefly(tmp_path, on_step=call_at_step(80, back_up))
    run = resume_run(tmp_path / name)
    assert run.step == 80
    interrupt_run(run, 88)
    assert load_checkpoint(tmp_path / "last-1.pt")["step"] == 160


def test_resume_from_policy_file_advises_init_from(tmp_path):
    train_briefly(tmp_path)
    with pytest.raises(UsageError, match="--init-from"):
        resume_run(shutil.copy(tmp_path / "best.pt", tmp_path / "policy.pt"))


def test_resume_with_edited_config_names_edits(tmp_path):
    train_briefly(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(read_config_json(tmp_path) | {"gamma": 0.9, "total_steps": 999}))
    files = read_directory(tmp_path)
    with pytest.raises(UsageError, match=r"total_steps 999 \(was 160\), gamma 0.9 \(was 0.5\)"):
        resume_run(tmp_path)
    assert read_directory(tmp_path) == files


def test_resume_rebuilds_corrupt_best(tmp_path):
    train_briefly(tmp_path)
    (tmp_path / "best.pt").write_bytes((tmp_path / "best.pt").read_bytes()[:1000])
    train(resume_run(tmp_path))
    assert load_checkpoint(tmp_path / "best.pt")["step"] == 160


@pytest.mark.parametrize("name", [".last.pt.123.tmp", ".last.pt.123.spare"])
def test_resume_deletes_temporary_files(tmp_path, name):
    train_briefly(tmp_path)
    (tmp_path / name).touch()
    train(resume_run(tmp_path))
    assert not (tmp_path / name).exists()


def test_resume_over_memory_limit_gives_working_advice(tmp_path, monkeypatch):
    train_briefly(tmp_path)
    monkeypatch.setattr("dueling_toolkit.tasks.construction.get_memory_limit_bytes", lambda: 50_000)
    with pytest.raises(UsageError, match="^--buffer-size 4000.*lower --buffer-size"):
        resume_run(tmp_path)
    assert resume_run(tmp_path, buffer_size=100).agent.buffer.capacity == 100


def test_resume_on_unavailable_device_gives_advice(tmp_path, monkeypatch):
    train_briefly(tmp_path)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(UsageError, match="^--device mps.*use --device cpu"):
        resume_run(tmp_path, device="mps")
