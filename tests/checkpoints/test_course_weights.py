"""The ways in which students save the course's network."""

import argparse
import collections
import copy
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

from dueling_carracing import DuelingDQN
from dueling_toolkit.checkpoints.reader import read_checkpoint, read_checkpoints
from dueling_toolkit.common.errors import UsageError
from tests.checkpoints.course_files import STATE_SHAPE, PlainDQN, make_dueling_network

NETWORK, TARGET_NETWORK = make_dueling_network(0), make_dueling_network(1)
WEIGHTS, TARGET_WEIGHTS = NETWORK.state_dict(), TARGET_NETWORK.state_dict()


def add_prefix(prefix, weights=WEIGHTS):
    return {prefix + name: weight for name, weight in weights.items()}


def make_optimizer_state(optimizer_class, **options):
    network = make_dueling_network(2)
    optimizer = optimizer_class(network.parameters(), lr=0.1, **options)
    network(torch.ones(1, *STATE_SHAPE)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


SUBMISSIONS = {
    "state_dict": lambda: WEIGHTS,
    "any_key": lambda: {"веса": WEIGHTS, "episode": 500},
    "nested_keys": lambda: {"agent": {"networks": {"q": WEIGHTS}}},
    "tuple": lambda: (500, WEIGHTS),
    "reversed_keys": lambda: dict(reversed(WEIGHTS.items())),
    "sorted_keys": lambda: dict(sorted(WEIGHTS.items())),
    "only_target": lambda: {"target": WEIGHTS},
    "wrapper_module": lambda: nn.ModuleDict({"online": NETWORK, "target": TARGET_NETWORK}),
    "wrapper_state_dict": lambda: nn.ModuleDict({"online": NETWORK, "target": TARGET_NETWORK}).state_dict(),
    "agent_object": lambda: argparse.Namespace(frozen_net=TARGET_NETWORK, updating_net=NETWORK),
    "adam_first": lambda: {"optimizer": make_optimizer_state(torch.optim.Adam), "model": WEIGHTS},
    "sgd_first": lambda: {"optimizer": make_optimizer_state(torch.optim.SGD, momentum=0.9), "model": WEIGHTS},
    "target_first": lambda: {"frz_model_state_dict": TARGET_WEIGHTS, "upd_model_state_dict": WEIGHTS},
    "lightning": lambda: {"state_dict": add_prefix("target_net.", TARGET_WEIGHTS) | add_prefix("net.")},
    "other_network_beside": lambda: {"model": WEIGHTS, "model_icm": nn.Linear(2, 2).state_dict()},
    "numpy_scalars": lambda: {"model": WEIGHTS, "epsilon": np.float64(0.05), "returns": np.arange(3.0)},
    "deque": lambda: {"model": WEIGHTS, "buffer": collections.deque([(np.zeros(3), 1, torch.ones(2))], 10)},
    "namespace": lambda: {"args": argparse.Namespace(lr=1e-4, tags={"a"}), "model": WEIGHTS},
    "data_parallel": lambda: add_prefix("module."),
    "compiled": lambda: {"model": add_prefix("_orig_mod.module.")},
    "whole_module": lambda: NETWORK,
    "float64": lambda: {name: weight.double() for name, weight in WEIGHTS.items()},
}


def assert_holds_weights(path):
    torch.testing.assert_close(read_checkpoint(path)["driver"], dict(WEIGHTS), rtol=0, atol=0)


@pytest.mark.parametrize("layout", SUBMISSIONS)
def test_read_checkpoint_any_layout_returns_online_weights(tmp_path, layout):
    torch.save(SUBMISSIONS[layout](), tmp_path / "model.pt")
    assert_holds_weights(tmp_path / "model.pt")


@pytest.mark.parametrize("options", [{"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}])
@pytest.mark.parametrize("layout", ["state_dict", "deque", "whole_module"])
def test_read_checkpoint_other_serialization_returns_weights(tmp_path, options, layout):
    torch.save(SUBMISSIONS[layout](), tmp_path / "model.pt", **options)
    assert_holds_weights(tmp_path / "model.pt")


@pytest.mark.parametrize("layout", ["state_dict", "numpy_scalars"])
def test_read_checkpoint_without_checksums_returns_weights(tmp_path, layout):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(SUBMISSIONS[layout](), tmp_path / "model.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_holds_weights(tmp_path / "model.pt")


@pytest.mark.parametrize("name", ["model", "model.pth.tar", "model.safetensors", "модель (1).pkl"])
def test_read_checkpoint_any_file_name_returns_weights(tmp_path, name):
    torch.save(WEIGHTS, tmp_path / "model.pt")
    assert_holds_weights((tmp_path / "model.pt").rename(tmp_path / name))


def test_read_checkpoint_buffer_of_unimportable_class_returns_weights(tmp_path, monkeypatch):
    module = types.ModuleType("student_replay")
    module.ReplayBuffer = type("ReplayBuffer", (), {"__module__": module.__name__})
    buffer = module.ReplayBuffer()
    buffer.storage = {"states": torch.zeros(16, 4, 8, 8, dtype=torch.uint8), "rng": np.random.default_rng(0)}
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        torch.save({"replay_buffer": buffer, "upd_model_state_dict": WEIGHTS}, tmp_path / "model.pt")
    assert_holds_weights(tmp_path / "model.pt")


@pytest.mark.parametrize(
    "make_network",
    [PlainDQN, *(lambda width=width: DuelingDQN(STATE_SHAPE, 5, dueling=False, hidden=width) for width in (128, 256))],
)
def test_read_checkpoint_plain_dqn_keeps_q_values(tmp_path, make_network):
    torch.manual_seed(0)
    original, states = make_network(), torch.rand(2, *STATE_SHAPE)
    torch.save(original.state_dict(), tmp_path / "model.pt")
    checkpoint = read_checkpoint(tmp_path / "model.pt")
    network = DuelingDQN(STATE_SHAPE, 5, **checkpoint["settings"])
    network.load_state_dict(checkpoint["driver"])
    torch.testing.assert_close(network(states), original(states))


def replace_layer(index, layer):
    network = copy.deepcopy(NETWORK)
    network.feature_extractor[index] = layer
    return network


def remove_last_relu():
    network = copy.deepcopy(NETWORK)
    del network.feature_extractor[6]
    return network


def rename_plain_layers():
    names = [f"{layer}.{kind}" for layer in ("conv1", "conv2", "fc1", "fc2") for kind in ("weight", "bias")]
    return dict(zip(names, PlainDQN().state_dict().values(), strict=True))


OTHER_NETWORKS = {
    r"it holds conv1.weight \(16, 4, 8, 8\)": rename_plain_layers,
    r"it holds 0 \(16, 4, 8, 8\)": lambda: list(NETWORK.parameters()),
    "it holds momentum_buffer": lambda: {"optimizer": make_optimizer_state(torch.optim.SGD, momentum=0.9)},
    "also has the tensor norm.weight": lambda: WEIGHTS | {"norm.weight": torch.ones(256)},
    "also has the tensor 0.running_mean": lambda: nn.Sequential(nn.BatchNorm2d(4, affine=False), NETWORK).state_dict(),
    "also has the layer 0;": lambda: nn.Sequential(nn.InstanceNorm2d(4), NETWORK).state_dict(),
    "also has the layer 1 Softmax": lambda: nn.Sequential(NETWORK, nn.Softmax(0)),
    "feature_extractor.3 is Tanh, not ReLU": lambda: replace_layer(3, nn.Tanh()),
    r"is Conv2d\(stride=\(4, 4\), padding=\(1, 1\)": lambda: replace_layer(0, nn.Conv2d(4, 16, 8, 4, padding=1)),
    "feature_extractor.6 is missing": lambda: remove_last_relu().state_dict(),
    "it has no value_stream.2.bias": lambda: {name: WEIGHTS[name] for name in WEIGHTS.keys() - {"value_stream.2.bias"}},
    r"advantage_stream.2.weight has shape \(7, 256\)": lambda: DuelingDQN(STATE_SHAPE, 7).state_dict(),
    r"value_stream.0.weight has shape \(512, 256\), not \(256, 256\)": lambda: DuelingDQN(STATE_SHAPE, 5, hidden=512),
}


@pytest.mark.parametrize("is_zip_format", [True, False])
@pytest.mark.parametrize("expected_message", OTHER_NETWORKS)
def test_read_checkpoint_other_network_names_difference_and_remedy(tmp_path, expected_message, is_zip_format):
    torch.save(OTHER_NETWORKS[expected_message](), tmp_path / "model.pt", _use_new_zipfile_serialization=is_zip_format)
    with pytest.raises(UsageError, match=f"{expected_message}.*make_policy"):
        read_checkpoint(tmp_path / "model.pt")


def test_read_checkpoint_sparse_weight_says_what_to_resubmit(tmp_path):
    torch.save(WEIGHTS | {"value_stream.2.bias": torch.ones(1).to_sparse()}, tmp_path / "model.pt")
    with pytest.raises(UsageError, match="sparse.*resubmit"):
        read_checkpoint(tmp_path / "model.pt")


@pytest.mark.parametrize("keys", [("episode_0", "episode_500"), ("q_fixed", "q_local")])
def test_file_with_several_networks_gives_each_or_names_them(tmp_path, keys):
    contents = {keys[0]: TARGET_WEIGHTS, keys[1]: WEIGHTS, "target": make_dueling_network(2).state_dict()}
    torch.save(contents, tmp_path / "model.pt")
    found = {
        checkpoint["imported_from"]: checkpoint["driver"] for checkpoint in read_checkpoints(tmp_path / "model.pt")
    }
    torch.testing.assert_close(found, {key: dict(contents[key]) for key in keys}, rtol=0, atol=0)
    with pytest.raises(UsageError, match=f"2 networks, under the keys '{keys[0]}', '{keys[1]}'"):
        read_checkpoint(tmp_path / "model.pt")
