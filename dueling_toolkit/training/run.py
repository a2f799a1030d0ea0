"""Run: the script's Progress, with settings, validation and a directory."""

import contextlib
import copy
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import torch
from tqdm import tqdm

from dueling_carracing import Agent, Progress
from dueling_toolkit.agents.compatibility import check_batch_independence, load_policy_weights
from dueling_toolkit.agents.networks import copy_to_cpu
from dueling_toolkit.agents.provenance import find_changed_sources
from dueling_toolkit.checkpoints.agent_state import decode_value
from dueling_toolkit.checkpoints.migrations import CONVERGED_EMA_UPDATES
from dueling_toolkit.checkpoints.reader import read_checkpoint
from dueling_toolkit.checkpoints.records import InactiveSetting, MetricsRow, TrainingState
from dueling_toolkit.common.console import print_status, warn_on_error
from dueling_toolkit.common.errors import UsageError, prefix_errors
from dueling_toolkit.common.signals import check_interrupt, defer_interrupts, interrupt_on_signals
from dueling_toolkit.envs.seeds import get_training_seed
from dueling_toolkit.envs.wrappers import BackgroundStep
from dueling_toolkit.evaluation.rollouts import get_return_range, get_scores, measure_value_bias, run_greedy_episodes
from dueling_toolkit.tasks.construction import make_agent
from dueling_toolkit.tasks.fields import MAX_INTEGER
from dueling_toolkit.tasks.precedence import get_inactive_settings
from dueling_toolkit.tasks.settings import Settings
from dueling_toolkit.training import session
from dueling_toolkit.training.averaging import WeightAverage
from dueling_toolkit.training.checkpointing import CheckpointWriter
from dueling_toolkit.training.exploration import MAX_RANDOM_FRACTION, iterate_random_steps
from dueling_toolkit.training.fine_tuning import load_initial_weights
from dueling_toolkit.training.metrics import MetricsLog, format_metrics
from dueling_toolkit.training.resuming import ResumeState, get_limits, load_resume_state
from dueling_toolkit.training.run_directory import DirectoryMovedError, RunDirectory
from dueling_toolkit.training.schedule import WARMUP_UPDATES, LearningRateSchedule
from dueling_toolkit.training.selection import RETEST_FACTOR, BestPolicySelector
from dueling_toolkit.training.summary import format_inactive, format_run_summary

SAVE_INTERVAL_SECONDS = 20
VALIDATION_FRACTIONS = (0.01, 0.025, 0.05, *(tenths / 10 for tenths in range(1, 10)))  # learning is fastest at first


class Run(Progress):
    """One training run. `on_step`, if set, is called with the run after each batch of steps."""

    def __init__(
        self,
        settings: Settings,
        directory: str | Path,
        agent_class: type[Agent] = Agent,
        on_step: Callable[["Run"], None] | None = None,
        *,
        resume_state: ResumeState | None = None,
    ) -> None:
        self.settings, self.on_step = settings, on_step
        self.directory = resume_state.directory if resume_state else RunDirectory(directory, is_new=True)
        if not resume_state:
            self.directory.check_ownership()
            session.check_run_length(settings)
            settings.check_environment()
        self.log = MetricsLog(self.directory, settings.tensorboard)
        super().__init__(make_agent(settings, agent_class))
        check_batch_independence(copy_to_cpu(self.agent.updating_net), self.agent.buffer.shape)
        self.batch_size, self.learning_starts = settings.batch_size, session.get_learning_starts(settings)
        self.train_frequency = settings.train_frequency
        self.target_network_frequency = settings.target_network_frequency
        self.inactive = get_inactive_settings(settings)
        if (n_steps := getattr(self.agent.buffer, "n_steps", 1)) != settings.n_steps:
            reason = "the agent has its own memory"
            self.inactive["n_steps"] = InactiveSetting(requested=settings.n_steps, effective=n_steps, reason=reason)
        self.writer = CheckpointWriter(self.directory, settings, self.agent)
        self.average = WeightAverage(self.agent.updating_net, settings.weight_average)
        self.schedule = LearningRateSchedule(settings.anneal_fraction)
        self.selector = BestPolicySelector()
        self.updates, self.seconds = 0, 0.0
        self.is_stopped = self.is_target_unchanged = False
        self.return_range = (0.0, 0.0)  # the bounds of a return, from the replay memory at the latest validation
        self.previous_limits: list[list[int]] = []
        self.resumed_path = resume_state.path if resume_state else None
        # The replay memory is not saved. A trained agent first fills a tenth of it, with steps that are not counted.
        self.prefill_steps = settings.buffer_size // 10 if settings.init_from else 0
        if resume_state:
            self.restore(resume_state)
        elif settings.init_from:
            weights = load_initial_weights(settings, self.agent)
            for network in (self.average.network, self.agent.updating_net, self.agent.frozen_net):
                network.load_state_dict(weights)
            self.average.update_count, self.schedule.remaining_warmup_updates = CONVERGED_EMA_UPDATES, WARMUP_UPDATES

    @classmethod
    def resume(
        cls,
        path: str | Path,
        settings_class: type[Settings] = Settings,
        agent_class: type[Agent] = Agent,
        **overrides: Any,
    ) -> Self:
        """Open a run to continue it. A larger `total_steps` extends it."""
        resume_state = load_resume_state(path, settings_class, agent_class, overrides)
        return cls(resume_state.settings, resume_state.directory.path, agent_class, resume_state=resume_state)

    def restore(self, resume_state: ResumeState) -> None:
        settings, checkpoint, state = self.settings, resume_state.checkpoint, resume_state.checkpoint["training"]
        with prefix_errors(resume_state.path):
            load_policy_weights(copy_to_cpu(self.average.network), checkpoint, self.agent.buffer.shape)
        self.average.network.load_state_dict(checkpoint["driver"])
        if changed_names := find_changed_sources(checkpoint, self.writer.header["code"]):
            print_status(f"note: {', '.join(changed_names)} changed after {resume_state.path} was written")
        self.agent.load_state_dict(decode_value(state["agent"], self.agent.state_dict()))
        self.step = self.previous_step = checkpoint["step"]
        self.episodes, self.updates, self.seconds = state["episodes"], state["updates"], state["seconds"]
        self.log.rows, self.previous_limits = state["rows"], state["previous_limits"]
        self.average.update_count, self.schedule.remaining_warmup_updates = state["ema_updates"], state["warm_up"]
        min_prefill_steps = min(self.step, self.learning_starts)
        self.prefill_steps = max(self.prefill_steps, min(self.step, settings.buffer_size) // 10, min_prefill_steps)
        with contextlib.suppress(UsageError):  # if best.pt is missing or corrupt, the next validation rewrites it
            best = read_checkpoint(self.directory.path / "best.pt")
            self.selector.best_score_threshold = best.get("to_beat", -math.inf)
            self.selector.best_weights = best["driver"]
        if self.is_finished():  # no update follows, so the earlier record stands
            self.inactive = resume_state.inactive | self.inactive
        if get_limits(settings) != get_limits(resume_state.saved_settings):
            if self.is_finished() and settings.total_steps not in (steps for steps, _ in self.previous_limits):
                raise UsageError(
                    f"{self.directory.path} has already made {self.step} steps and {self.episodes} episodes; "
                    "--total-steps and --total-episodes include those"
                )
            self.previous_limits.append(get_limits(resume_state.saved_settings))
            self.schedule.remaining_warmup_updates = WARMUP_UPDATES

    @contextlib.contextmanager
    def open_session(self) -> Iterator[gym.vector.VectorEnv]:
        """Lock the directory, yield the training environments, and save last.pt however the loop ends."""
        settings = self.settings
        with self.directory.lock(), interrupt_on_signals(), defer_interrupts(), contextlib.ExitStack() as cleanup:
            cleanup.enter_context(session.translate_training_errors(self))
            envs = settings.make_envs("train", settings.num_envs)
            envs = BackgroundStep(envs) if settings.workers and settings.steps_envs_in_thread else envs
            cleanup.callback(envs.close)
            self.start_time, self.initial_epsilon = time.monotonic() - self.seconds, self.agent.epsilon
            self.initial_updates = self.updates
            self.initialize_directory()
            cleanup.enter_context(self.save_on_error())
            cleanup.enter_context(self.log.open(self.step))
            cleanup.enter_context(session.clip_custom_updates(self.agent))
            cleanup.enter_context(self.schedule.apply_to(self.agent))
            summary = format_run_summary(settings, self.agent, self.writer.header["code"])
            print_status(f"{self.directory.path}: " + "\n".join(summary + format_inactive(self.inactive)))
            if self.prefill_steps and not self.is_finished():
                print_status(f"first filling the replay memory with {self.prefill_steps:,} uncounted steps")
            total = None if settings.total_steps == MAX_INTEGER else max(settings.total_steps, self.step)
            self.progress_bar = cleanup.enter_context(tqdm(total=total, initial=self.step, unit="step", disable=None))
            session.configure_process(settings, self.step)
            if settings.init_from and not self.log.rows:  # the starting policy is the first best.pt
                self.add_row(self.validate())
            self.take_random_steps(envs)
            self.env_seed = get_training_seed(settings.seed, self.step)
            initial_target = copy.deepcopy(self.agent.frozen_net.state_dict())
            yield envs
            is_equal = map(torch.equal, initial_target.values(), self.agent.frozen_net.state_dict().values())
            self.is_target_unchanged = self.updates > self.initial_updates and all(is_equal)
            self.finalize_training()

    def take_random_steps(self, envs: gym.vector.VectorEnv) -> None:
        """Take up to `random_steps` steps without updates, unless the policy is already trained."""
        step_limit = 0 if self.updates or self.settings.init_from else self.settings.random_steps
        infos = iterate_random_steps(self.agent, envs, get_training_seed(self.settings.seed, self.step))
        while self.step < step_limit and self.get_progress() < MAX_RANDOM_FRACTION and not self.is_stopped:
            if (info := next(infos, None)) is None:
                return
            self.record_step(info)

    @contextlib.contextmanager
    def save_on_error(self) -> Iterator[None]:
        """If a new run fails before its first update, delete its files instead, so that the directory can be reused."""
        try:
            yield
        except BaseException as error:
            if not (self.updates or self.resumed_path or isinstance(error, KeyboardInterrupt | DirectoryMovedError)):
                self.directory.discard_run()
            elif not (isinstance(error, FloatingPointError) or self.directory.is_new):
                self.save()
            raise

    def initialize_directory(self) -> None:
        self.directory.delete_temporary_files()
        if self.resumed_path and self.resumed_path.name != "last.pt":
            session.preserve_last_checkpoint(self.directory)
        with self.save_on_error() if self.directory.is_new else contextlib.nullcontext():
            self.save()
            self.writer.write_config(self.inactive)

    def get_progress(self) -> float:
        """Return the fraction of the nearer limit that the run has reached."""
        episode_fraction = self.episodes / self.settings.total_episodes if self.settings.total_episodes else 0
        return max(self.step / self.settings.total_steps, episode_fraction)

    def is_finished(self) -> bool:
        return self.is_stopped or self.get_progress() >= 1

    def stop(self) -> None:
        """End training after this step, as if the run had reached its limit."""
        self.is_stopped = True

    def record_update(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise FloatingPointError(f"the loss is {loss}")
        self.updates += 1
        self.schedule.record_update()
        self.average.update(self.agent.updating_net)
        self.log.record("td_loss", float(loss))
        self.log.record_agent_metrics(self.agent.metrics)

    def record_step(self, info: dict[str, Any]) -> None:
        check_interrupt()
        self.previous_step, previous_progress = self.step, self.get_progress()
        self.log.record_agent_metrics(self.agent.metrics)
        if self.agent.buffer.count <= self.prefill_steps:
            self.agent.epsilon = self.initial_epsilon
            return
        self.schedule.set_progress(previous_progress)
        self.step += self.settings.num_envs
        for episode_return in info["episode"]["r"][info["_episode"]].tolist() if "episode" in info else ():
            self.log.record("episodic_return", episode_return)
            self.episodes += 1
        self.progress_bar.update(min(self.step, self.progress_bar.total or self.step) - self.progress_bar.n)
        if not self.is_finished():  # finalize_training adds the last row
            self.run_periodic_tasks(previous_progress)
        if self.on_step:
            self.on_step(self)

    def is_due(self, period: int) -> bool:
        """Return whether the latest batch of steps passed a multiple of `period`."""
        return self.step // period > self.previous_step // period

    def run_periodic_tasks(self, previous_progress: float) -> None:
        if self.settings.eval_freq:
            is_validation_due = self.is_due(self.settings.eval_freq)
        else:
            fractions = [value for value in VALIDATION_FRACTIONS if previous_progress < value <= self.get_progress()]
            is_validation_due = bool(fractions and self.updates)
        if is_validation_due or self.is_due(self.settings.log_every):
            self.directory.check_location()
            self.add_row(self.validate() if is_validation_due else {})
        if time.monotonic() - self.start_time - self.seconds > SAVE_INTERVAL_SECONDS:
            self.directory.check_location()
            with warn_on_error(PermissionError):
                self.save()

    def finalize_training(self) -> None:
        if not self.updates:
            raise UsageError(
                f"the run ended at step {self.step}, before its first update; "
                "start it again with a lower --learning-starts or a higher --total-episodes"
            )
        memory, alpha = self.agent.buffer, self.settings.priority
        if alpha and self.updates > self.initial_updates and not getattr(memory, "has_td_errors", False):
            reason = "no TD error reached PrioritizedMemory.update_priorities, so replay was uniform"
            self.inactive["priority"] = entry = InactiveSetting(requested=alpha, effective=0.0, reason=reason)
            self.writer.write_config(self.inactive)
            print_status(format_inactive({"priority": entry})[0])
        if not self.log.rows or self.log.rows[-1]["step"] != self.step or self.log.rows[-1]["validation_score"] is None:
            self.add_row(self.validate())
        elif not self.selector.best_weights:
            self.validate()
        self.save()
        self.directory.check_location()

    def validate(self) -> MetricsRow:
        """Evaluate the averaged network on `eval_episodes` episodes, and write best.pt if the selector accepts it."""
        settings, network, selector = self.settings, self.average.network, self.selector
        episodes = run_greedy_episodes(settings, network, settings.eval_episodes)
        scores = get_scores(episodes)
        is_best = selector.is_best(scores)
        if self.is_finished() and not is_best:
            count = RETEST_FACTOR * settings.eval_episodes
            is_best = selector.is_best_on_retest(
                network, lambda other: get_scores(run_greedy_episodes(settings, other, count))
            )
        if is_best:
            selector.select(network, scores)
            self.directory.delete("score.json")  # it described the previous best.pt
            contents = {"validation_score": float(scores.mean()), "to_beat": selector.best_score_threshold}
            self.writer.write_checkpoint("best.pt", network, self.step, **contents)
        self.return_range = get_return_range(self.agent.buffer.R1, self.agent.gamma)
        value_bias = measure_value_bias(settings, network, episodes, self.return_range)
        return {"validation_score": float(scores.mean()), **value_bias}

    def add_row(self, validation: MetricsRow) -> None:
        counters = {"step": self.step, "seconds": time.monotonic() - self.start_time, "episodes": self.episodes}
        row = self.log.add_row({**counters, "epsilon": float(self.agent.epsilon), **validation})
        if validation or self.progress_bar.disable:  # the bar is disabled when output is redirected
            print_status(format_metrics(row))

    def save(self) -> None:
        self.seconds = time.monotonic() - self.start_time
        self.schedule.restore_learning_rates()  # optimizer.step can have raised
        state = TrainingState(
            agent=self.writer.encode_agent(),
            seconds=self.seconds,
            episodes=self.episodes,
            updates=self.updates,
            ema_updates=self.average.update_count,
            warm_up=self.schedule.remaining_warmup_updates,
            rows=self.log.rows,
            previous_limits=self.previous_limits,
        )
        self.writer.write_checkpoint("last.pt", self.average.network, self.step, training=state)
