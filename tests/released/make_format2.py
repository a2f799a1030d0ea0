"""Write format2.tar.xz and expected_format2.json. Copy this file into a checkout of commit 9a7637f and run it there.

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
OVERRIDES |= dict(train_frequency=4, eval_episodes=1, final_episodes=1, buffer_size=2000, workers=0)
RUNS = {
    "default": dc.Racing(**OVERRIDES),
    "stopped": dc.Racing(**OVERRIDES, seed=1),
    "textbook": dc.Racing.create("textbook", **OVERRIDES, actions="fine", dueling=False, advantage="max"),
    "course": dc.Racing.create("course", **OVERRIDES),
    "inactive": dc.Racing(**OVERRIDES, glance=False, target_network_frequency=1, epsilon_decay=0.9999),
    "atari": Atari.create(**OVERRIDES),
}


class CompressibleRun(dc.Run):
    def write_checkpoint(self, name, contents):
        moments = [moment for state in self.agent.optimizer.state.values() for moment in state.values()]
        weights = [weight.data for network in self.networks.values() for weight in network.parameters()]
        for tensor in weights + moments:
            if tensor.numel() > 1009:
                tensor.copy_(tensor.flatten()[torch.arange(tensor.numel()) % 1009].view(tensor.shape))
        super().write_checkpoint(name, contents)

    def log(self):
        super().log()
        if self.folder.name == "stopped" and self.step == 300:
            raise KeyboardInterrupt


def record_checkpoint(path, settings_class):
    policy = dc.load_policy(path, settings_class)
    state = np.random.default_rng(0).integers(256, size=(4, 84, 84), dtype=np.uint8)
    return {"q": policy.q_values(state)[0].tolist(), "score": dc.evaluate(policy, 1)["mean"]}


if __name__ == "__main__":
    expected = {"driver.pt": record_checkpoint("pretrained/driver.pt", dc.Racing)}
    with tarfile.open("format2.tar.xz", "w:xz") as archive:
        archive.add("pretrained/driver.pt", "driver.pt")
        for name, settings in RUNS.items():
            run = CompressibleRun(settings, Path("format2", name))
            with contextlib.suppress(KeyboardInterrupt):
                dc.train(run)
                dc.finish(run)
            (run.folder / "lap.gif").unlink(missing_ok=True)
            archive.add(run.folder, name)
            for file_name in ("best.pt", "last.pt"):
                expected[f"{name}/{file_name}"] = record_checkpoint(run.folder / file_name, type(settings))
    Path("expected_format2.json").write_text(json.dumps(expected, indent=1) + "\n")
