"""Find the course's network, dueling or plain, among the tensors of a file that this project did not write.

Layers are recognised by their shapes and order, so key names, prefixes and nesting do not matter.
"""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from dueling_toolkit.checkpoints.inert_pickle import TensorEntry
from dueling_toolkit.checkpoints.records import StateDict
from dueling_toolkit.common.errors import UsageError

FIRST_WEIGHT = "feature_extractor.0.weight"
TRUNK = {
    "feature_extractor.0": (16, 4, 8, 8),
    "feature_extractor.2": (32, 16, 4, 4),
    "feature_extractor.5": (256, 2592),
}
VALUE_STREAM = {"value_stream.0": (256, 256), "value_stream.2": (1, 256)}
ADVANTAGE_STREAM = {"advantage_stream.0": (256, 256), "advantage_stream.2": (5, 256)}
PLAIN_WIDTH = 512
ARCHITECTURES: list[dict[str, tuple[int, ...]]] = [
    {**TRUNK, **VALUE_STREAM, **ADVANTAGE_STREAM},
    {**TRUNK, **ADVANTAGE_STREAM, **VALUE_STREAM},
    {**TRUNK, "q_stream.0": (PLAIN_WIDTH, 256), "q_stream.2": (5, PLAIN_WIDTH)},
    {**TRUNK, "q_stream.0": (256, 256), "q_stream.2": (5, 256)},
    {**TRUNK, "q_stream.2": (5, 256)},
]
TARGET_NETWORK_NAME = re.compile(r"frz|frozen|target|tgt|(^|[._])tar([._]|$)", re.IGNORECASE)
OPTIMIZER_STATE_NAME = re.compile(r"(^|\.)state\.(\d+\.)?(momentum_buffer|\w*(avg|sum)\w*)$")
PARAMETER_NAME = re.compile(r"(^|\.)(weight|bias)\w*$")


class Match(NamedTuple):
    prefix: str  # the dotted keys that all its tensors share
    entries: dict[str, TensorEntry]  # by the name in DuelingDQN

    def contains(self, entry: TensorEntry) -> bool:
        return not self.prefix or entry.name.startswith(f"{self.prefix}.")


def find_matches(entries: Sequence[TensorEntry]) -> Iterator[Match]:
    starts = [index for index, entry in enumerate(entries) if entry.shape == TRUNK["feature_extractor.0"]]
    for start in starts:
        for layers in ARCHITECTURES:
            shapes: dict[str, tuple[int, ...]] = {}
            for layer, shape in layers.items():
                shapes |= {f"{layer}.weight": shape, f"{layer}.bias": shape[:1]}
            candidates = entries[start : start + len(shapes)]
            if [entry.shape for entry in candidates] == list(shapes.values()):
                prefix = os.path.commonprefix([entry.name for entry in candidates]).rpartition(".")[0]
                yield Match(prefix, dict(zip(shapes, candidates, strict=True)))


def widen_plain_stream(weights: StateDict) -> StateDict:
    """Embed a narrower or missing hidden layer in one of PLAIN_WIDTH units. The Q-values are unchanged."""
    weights = {"q_stream.0.weight": torch.eye(256), "q_stream.0.bias": torch.zeros(256)} | weights  # features are >= 0
    padding = PLAIN_WIDTH - len(weights["q_stream.0.bias"])
    return weights | {
        "q_stream.0.weight": functional.pad(weights["q_stream.0.weight"], (0, 0, 0, padding)),
        "q_stream.0.bias": functional.pad(weights["q_stream.0.bias"], (0, padding)),
        "q_stream.2.weight": functional.pad(weights["q_stream.2.weight"], (0, padding)),
    }


def extract_course_network(entries: Sequence[TensorEntry]) -> tuple[StateDict, str]:
    """Return a DuelingDQN state_dict and the key that holds it. An online network is preferred to a target network."""
    # SGD's momentum has the same shapes and order as the weights.
    entries = [entry for entry in entries if not OPTIMIZER_STATE_NAME.search(entry.name)]
    matches = list(find_matches(entries))
    matched_names = {entry.name for match in matches for entry in match.entries.values()}
    extra_parameters = [entry for entry in entries if PARAMETER_NAME.search(entry.name)]
    extra_parameters = [entry for entry in extra_parameters if entry.name not in matched_names]
    matches = [match for match in matches if not any(map(match.contains, extra_parameters))]
    if not matches:
        shapes = ", ".join(f"{entry.name} {entry.shape}" for entry in (extra_parameters or entries)[:4])
        raise UsageError(
            "the file is neither a checkpoint of this program nor the course's network: "
            f"it holds {shapes or 'no tensors'}; "
            "resubmit best.pt, or torch.save(agent.updating_net.state_dict(), path) from the course's file"
        )
    match = min(matches, key=lambda match: bool(TARGET_NETWORK_NAME.search(match.prefix)))
    weights = {name: entry.load() for name, entry in match.entries.items()}
    if any(weight.layout != torch.strided or not weight.is_floating_point() for weight in weights.values()):
        raise UsageError("the weights are sparse or not floating-point; resubmit the network's dense state_dict")
    weights = {name: weight.float().contiguous() for name, weight in weights.items()}
    if "q_stream.2.weight" in weights:
        weights = widen_plain_stream(weights)
    return weights, match.prefix
