"""CarRacing's presets, as differences from the defaults of Racing."""

import inspect
import math

from dueling_carracing import Agent, DuelingDQN, Progress, wrap_env
from dueling_toolkit.checkpoints.records import SettingValues
from dueling_toolkit.common.system import DEFAULT_CORE_COUNT
from dueling_toolkit.tasks.settings import AGENT_PARAMETERS

NO_SHAPING: SettingValues = {
    "smooth_progress": False,
    "grass_penalty": 0.0,
    "edge_penalty": 0.0,
    "miss_penalty": 0.0,
    "slide_penalty": 0.0,
    "stall_penalty": 0.0,
}
# What runs in place of the settings that need `glance`.
FULL_FRAME_VALUES: SettingValues = {
    "glances": 1,
    "direct_glance": False,
    "pool_input": False,
    "hidden_size": 256,
    "standardise": False,
    "layer_norm": False,
    "mirror": False,
    "brightness_jitter": 0,
}
PROGRESS_ATTRIBUTES = ("total_episodes", "batch_size", "train_frequency", "target_network_frequency", "learning_starts")

# The course's numbers are read from the script, so that an edit there changes this preset.
COURSE_FRAME_SKIP = inspect.signature(wrap_env).parameters["frame_skip"].default
COURSE: SettingValues = {
    **{name: inspect.signature(Agent).parameters[parameter].default for parameter, name in AGENT_PARAMETERS.items()},
    **{name: getattr(Progress, name) for name in PROGRESS_ATTRIBUTES},
    **{name: inspect.signature(DuelingDQN).parameters[name].default for name in ("dueling", "advantage")},
    "frame_skip": COURSE_FRAME_SKIP,
    **NO_SHAPING,
    "total_steps": math.ceil(1000 / COURSE_FRAME_SKIP) * Progress.total_episodes,
    "n_steps": 1,
    "optimizer": "adam",
    "anneal_fraction": 0.0,
    "priority": 0.0,
    "weight_average": 0.0,
    "num_envs": 1,
    "log_every": 1000,
    "eval_episodes": 6,
    "renderer": "stock",
    "training_tracks": 0,
    **FULL_FRAME_VALUES,
    "glance": False,
    "gas_bias": 1.0,
    "reward_scale": 1.0,
    "stall_steps": 0,
    "spin_ends": False,
    "endless": False,
    "random_starts": 0.0,
    "start_spread": 1.0,
}
TEXTBOOK: SettingValues = {
    "total_steps": 150_000,
    "gamma": 0.98,
    "n_steps": 1,
    "optimizer": "adam",
    "learning_rate": 7e-4,
    "anneal_fraction": 0.0,
    "huber_delta": 3.0,
    "batch_size": 128,
    "train_frequency": 64,
    "target_network_frequency": 640,
    "priority": 0.0,
    "end_e": 0.05,
    "num_envs": 128,
    "log_every": 10_000,
    "eval_episodes": 16,
    "final_episodes": 10,
    "layer_norm": False,
    "training_tracks": 64,
    "random_starts": 0.8,
    "start_spread": 1.0,
    "stall_penalty": 0.0,
}
CONV: SettingValues = {
    **FULL_FRAME_VALUES,
    "glance": False,
    "center_input": True,
    "total_steps": 144_000,
    "gamma": 0.95,
    "n_steps": 3,
    "learning_rate": 5e-4,
    "batch_size": 96,
    "train_frequency": 64,
    "target_network_frequency": 512,
    "num_envs": 64,
    "training_tracks": 64,
    "buffer_size": 160_000,
    "epsilon_drop": 1e-4,
    "log_every": 5000,
    "eval_episodes": 16,
    "threads": DEFAULT_CORE_COUNT,
    "bf16": True,
}
# Racing.get_preset_values adds these to the fast preset if --actions is fine.
FINE_ACTIONS_VALUES: SettingValues = {"total_steps": 1_600_000, "hidden_size": 192, "training_tracks": 256}
PRESETS: dict[str, SettingValues] = {"fast": {}, "conv": CONV, "course": COURSE, "textbook": TEXTBOOK}
