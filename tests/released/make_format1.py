"""How format1.tar.xz was made: copy this file into a checkout of commit 96fb3f4, and run it there.

That commit trains and writes every file. So that the archive is small, each large tensor is first overwritten with
repeats of its own start. expected.json has that commit's own Q-values and scores for each checkpoint.
"""

import contextlib
import json
import tarfile
from pathlib import Path

import numpy as np
import torch

import dueling_carracing as dc
from experiments.atari import Atari

SHORT = dict(total_steps=400, num_envs=4, batch_size=16, learning_starts=16, log_every=100, eval_freq=200)
SHORT |= dict(eval_episodes=1, final_episodes=1, buffer_size=2000, workers=0)
RUNS = {
    "default": dc.Racing(**SHORT),
    "plain": dc.Racing(**SHORT, glance=False, dueling=False),
    "stopped": dc.Racing(**SHORT, seed=1),
    "atari": Atari.create(**SHORT),
    "atari-single": Atari.create("paper", **SHORT, agent="single"),
}


class CompressibleRun(dc.Run):
    def write_checkpoint(self, name, **contents):
        networks = (self.average, self.agent.updating_net, self.agent.frozen_net)
        moments = [moment for state in self.agent.optimizer.state.values() for moment in state.values()]
        for tensor in [weight.data for network in networks for weight in network.parameters()] + moments:
            if tensor.numel() > 1009:
                tensor.copy_(tensor.flatten()[torch.arange(tensor.numel()) % 1009].view(tensor.shape))
        super().write_checkpoint(name, **contents)


def stop_midway(run):
    if run.folder.name == "stopped" and run.step == 300:
        raise KeyboardInterrupt


if __name__ == "__main__":
    state, expected = np.random.default_rng(0).integers(256, size=(4, 84, 84), dtype=np.uint8), {}
    with tarfile.open("format1.tar.xz", "w:xz") as archive:
        for name, settings in RUNS.items():
            run = CompressibleRun(settings, Path("format1", name))
            with contextlib.suppress(KeyboardInterrupt):
                dc.train(run, stop_midway)
                dc.finish(run)
            (run.folder / "lap.gif").unlink(missing_ok=True)
            archive.add(run.folder, name)
            for file in ("best.pt", "last.pt"):
                driver = dc.load_policy(run.folder / file, type(settings))
                expected[f"{name}/{file}"] = {"q": driver.q(state).tolist(), "score": dc.evaluate(driver, 1)["mean"]}
    driver = dc.load_policy("pretrained/driver.pt")
    expected["driver.pt"] = {"q": driver.q(state).tolist(), "score": dc.evaluate(driver, 1)["mean"]}
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
