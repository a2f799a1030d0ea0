"""Write format3.tar.xz and expected_format3.json. Copy this file into a checkout of commit b04577d and run it there.

That commit trains and writes every file. Each large tensor is first overwritten with repeats of its first elements,
so that the archive compresses. The JSON file has that commit's Q-values and score for each checkpoint.
"""

import contextlib
import json
import tarfile
from pathlib import Path

import numpy as np
import torch

import dueling_carracing as dc
from experiments.atari import Atari

OVERRIDES = dict(total_steps=400, num_envs=4, batch_size=16, learning_starts=16, log_every=100, eval_freq=200)
OVERRIDES |= dict(train_frequency=4, eval_episodes=1, final_episodes=1, buffer_size=2000, workers=0, threads=1)
RUNS = {
    "default": dc.Racing(**OVERRIDES),
    "stopped": dc.Racing(**OVERRIDES, seed=1),
    "conv": dc.Racing.create("conv", **OVERRIDES),
    "mountain_car": dc.GymTask(**OVERRIDES, env_id="MountainCar-v0"),
    "frozen_lake": dc.GymTask(**OVERRIDES, env_id="FrozenLake-v1"),
    "atari": Atari.create(**OVERRIDES, stream_width=16),
}


class CompressibleRun(dc.Run):
    def repeat_first_elements(self):
        tensors = [moment for state in self.agent.optimizer.state.values() for moment in state.values()]
        for network in (self.agent.updating_net, self.agent.frozen_net, self.average.network):
            tensors += [weight.data for weight in network.parameters()]
        for tensor in tensors:
            if tensor.numel() > 1009:
                tensor.copy_(tensor.flatten()[torch.arange(tensor.numel()) % 1009].view(tensor.shape))

    def validate(self):
        self.repeat_first_elements()
        return super().validate()

    def save(self):
        self.repeat_first_elements()
        super().save()


def stop_at_step_300(run):
    if run.step == 300:
        raise KeyboardInterrupt


def record_checkpoint(path, settings_class):
    policy = dc.load_policy(path, settings_class)
    state = np.random.default_rng(0).integers(256, size=policy.shape, dtype=np.uint8)
    return {"q": policy.q_values(state)[0].tolist(), "score": dc.evaluate(policy, 1)["mean"]}


if __name__ == "__main__":
    expected = {}
    with tarfile.open("format3.tar.xz", "w:xz") as archive:
        for name, settings in RUNS.items():
            directory = Path("format3", name)
            run = CompressibleRun(settings, directory, on_step=stop_at_step_300 if name == "stopped" else None)
            with contextlib.suppress(KeyboardInterrupt):
                dc.train(run)
                dc.finish(run)
            (directory / "lap.gif").unlink(missing_ok=True)
            archive.add(directory, name)
            for file_name in ("best.pt", "last.pt"):
                expected[f"{name}/{file_name}"] = record_checkpoint(directory / file_name, type(settings))
    Path("expected_format3.json").write_text(json.dumps(expected, indent=1) + "\n")
