"""Helpers that the training, task and environment tests share."""

import json
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from dueling_carracing import Agent, Memory, train
from dueling_toolkit.training.run import Run
from tests.helpers import ROOT, TwoStepSettings, train_run

RELEASED_POLICY = ROOT / "tests" / "released" / "driver.pt"


class CourseUpdateAgent(Agent):
    """An update that uses only what the course's agent has."""

    def update_net(self, batch_size):
        s0, a0, r1, s1, dones = (tensor.to(self.device) for tensor in self.buffer.get(batch_size))
        with torch.no_grad():
            next_actions = (self.updating_net if self.double_q else self.frozen_net)(s1).argmax(1)
            target = r1 + (1 - dones) * self.gamma * self.frozen_net(s1)[range(batch_size), next_actions]
        loss = self.loss_fn(self.updating_net(s0)[range(batch_size), a0], target)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


def train_briefly(directory, agent_class=Agent, on_step=None, **overrides):
    settings = TwoStepSettings(**{"total_steps": 160, "eval_episodes": 4} | overrides)
    return train_run(settings, directory, agent_class, on_step)


def call_at_step(step, function):
    """Return an `on_step` callback that calls `function` with the run, once."""
    return lambda run: run.step == step and function(run)


def interrupt_run(run, step, error_type=KeyboardInterrupt):
    def raise_error(run):
        raise error_type

    run.on_step = call_at_step(step, raise_error)
    with pytest.raises(error_type):
        train(run)
    return run


def train_until_interrupted(step, settings, directory, agent_class=Agent):
    return interrupt_run(Run(settings, directory, agent_class), step)


def record_learning_rates(run):
    """Return a list that receives the learning rate of each optimizer step, after the schedule has scaled it."""
    rates, optimizer = [], run.agent.optimizer
    # Post-hooks run in order of registration, so this one precedes the schedule's, which restores the rate.
    optimizer.register_step_post_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    return rates


def read_config_json(directory):
    return json.loads((directory / "config.json").read_text())


def fail_rename(monkeypatch, name, error, should_fail=lambda: True):
    """Make renames to `name` raise `error`. Return a list that receives each failed rename's target."""
    failures, replace = [], os.replace

    def replace_or_fail(source, target, **options):
        if Path(target).name == name and should_fail():
            failures.append(target)
            raise error
        replace(source, target, **options)

    monkeypatch.setattr(os, "replace", replace_or_fail)
    return failures


def cover_settings(*names):
    """Mark a test as the one that checks the effect of these settings."""

    def mark_test(test):
        test.covered_settings = names
        return test

    return mark_test


def get_covered_settings(namespace):
    return {name for value in namespace.values() for name in getattr(value, "covered_settings", ())}


def get_stored_transitions(memory, count):
    """Return a memory's first `count` transitions, in order."""
    with mock.patch.object(memory, "sample_indices", np.arange):
        return Memory.get(memory, count)
