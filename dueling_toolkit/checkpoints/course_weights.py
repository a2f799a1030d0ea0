"""Find the course's network, dueling or plain, in a file that this project did not write.

Weights do not record `forward` or the preprocessing, and layers of the same shapes under other names often come with
other ones. So a network is accepted only with the course's own key names, and with no other tensors or layers.
"""

import re
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from dueling_toolkit.checkpoints.records import StateDict
from dueling_toolkit.checkpoints.saved_networks import SavedNetwork, find_saved_networks, join_keys
from dueling_toolkit.common.errors import UsageError

FIRST_WEIGHT = "feature_extractor.0.weight"
PLAIN_WIDTH = 512
TARGET_NETWORK_NAME = re.compile(r"frz|frozen|target|tgt|(^|[._])tar([._]|$)", re.IGNORECASE)
REMEDY = "hand in a Python file with make_policy(env), which --evaluate scores by its own code (docs/grading.md)"


class Layer(NamedTuple):
    description: str  # as saved_networks.describe_layer gives it
    weight_shape: tuple[int, ...] = ()


type Architecture = dict[str, Layer]  # by the name in named_modules


def make_sequential(name: str, *layers: Layer) -> Architecture:
    return {name: Layer("Sequential")} | {f"{name}.{index}": layer for index, layer in enumerate(layers)}


def make_stream(name: str, width: int, output_count: int) -> Architecture:
    return make_sequential(name, Layer("Linear", (width, 256)), Layer("ReLU"), Layer("Linear", (output_count, width)))


TRUNK_LAYERS = (
    Layer("Conv2d(stride=(4, 4), padding=(0, 0), dilation=(1, 1))", (16, 4, 8, 8)),
    Layer("ReLU"),
    Layer("Conv2d(stride=(2, 2), padding=(0, 0), dilation=(1, 1))", (32, 16, 4, 4)),
    Layer("ReLU"),
    Layer("Flatten"),
    Layer("Linear", (256, 2592)),
    Layer("ReLU"),
)
TRUNK = make_sequential("feature_extractor", *TRUNK_LAYERS)
ARCHITECTURES = [
    TRUNK | make_stream("value_stream", 256, 1) | make_stream("advantage_stream", 256, 5),
    TRUNK | make_stream("q_stream", PLAIN_WIDTH, 5),  # the script's, with dueling=False
    TRUNK | make_stream("q_stream", 256, 5),
    make_sequential("net", *TRUNK_LAYERS, Layer("Linear", (5, 256))),  # the plain DQN of the course's notebook
]
FIRST_WEIGHT_NAME = re.compile(r"(?:(.*)\.)?(feature_extractor|net)\.0\.weight")


def get_tensor_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, layer in architecture.items():
        if layer.weight_shape:
            shapes |= {f"{name}.weight": layer.weight_shape, f"{name}.bias": layer.weight_shape[:1]}
    return shapes


def list_differences(network: SavedNetwork, prefix: str, architecture: Architecture) -> list[str]:
    """Name the tensors and layers of `architecture` that `network` lacks, or holds in another form, under `prefix`."""
    differences = []
    for name, shape in get_tensor_shapes(architecture).items():
        tensor = network.tensors.get(join_keys(prefix, name))
        if tensor is None:
            differences.append(f"it has no {name}")
        elif tensor.shape != shape:
            differences.append(f"{name} has shape {tensor.shape}, not {shape}")
    if join_keys(prefix, next(iter(architecture))) in network.layers:  # a copied state_dict records no layers
        for name, layer in architecture.items():
            description = network.layers.get(join_keys(prefix, name), "missing")
            if description not in ("", layer.description):
                differences.append(f"the layer {name} is {description}, not {layer.description}")
    return differences


def list_extras(network: SavedNetwork, architectures: dict[str, Architecture]) -> list[str]:
    """Name the tensors and layers of `network` that belong to none of `architectures`, which are keyed by prefix."""
    expected_tensors, expected_layers = set(), {""}
    for prefix, architecture in architectures.items():
        expected_tensors |= {join_keys(prefix, name) for name in get_tensor_shapes(architecture)}
        expected_layers |= {join_keys(prefix, name) for name in architecture}
    extras = [f"it also has the tensor {name}" for name in network.tensors if name not in expected_tensors]
    if any(name in network.layers for name in expected_layers - {""}):
        parents = {name[: match.start()] for name in expected_layers for match in re.finditer(r"\.", name)}
        extra_layers = [name for name in network.layers if name not in expected_layers | parents]
        extras += [f"it also has the layer {name} {network.layers[name]}".strip() for name in extra_layers]
    return extras


def match_architectures(network: SavedNetwork) -> dict[str, Architecture]:
    """Return the architecture under each prefix that has the course's first key. Raise UsageError if one differs."""
    architectures, differences = {}, []
    for match in filter(None, map(FIRST_WEIGHT_NAME.fullmatch, network.tensors)):
        prefix, first_module = match[1] or "", match[2]
        candidates = [architecture for architecture in ARCHITECTURES if first_module in architecture]
        architectures[prefix] = min(candidates, key=lambda candidate: len(list_differences(network, prefix, candidate)))
        differences += list_differences(network, prefix, architectures[prefix])
    if architectures and (differences := differences or list_extras(network, architectures)):
        raise UsageError(f"{network.key or 'the file'} is not the course's network: {differences[0]}; {REMEDY}")
    return architectures


def widen_plain_stream(weights: StateDict) -> StateDict:
    """Embed a narrower or missing hidden layer in one of PLAIN_WIDTH units. The Q-values are unchanged."""
    weights = {"q_stream.0.weight": torch.eye(256), "q_stream.0.bias": torch.zeros(256)} | weights  # features are >= 0
    padding = PLAIN_WIDTH - len(weights["q_stream.0.bias"])
    return weights | {
        "q_stream.0.weight": functional.pad(weights["q_stream.0.weight"], (0, 0, 0, padding)),
        "q_stream.0.bias": functional.pad(weights["q_stream.0.bias"], (0, padding)),
        "q_stream.2.weight": functional.pad(weights["q_stream.2.weight"], (0, padding)),
    }


def load_weights(network: SavedNetwork, prefix: str, architecture: Architecture) -> StateDict:
    """Return a state_dict of the script's DuelingDQN."""
    weights = {}
    for name in get_tensor_shapes(architecture):
        weight = network.tensors[join_keys(prefix, name)].load()
        if weight.layout != torch.strided or not weight.is_floating_point():
            raise UsageError("the weights are sparse or not floating-point; resubmit the network's dense state_dict")
        weights[name.replace("net.7", "q_stream.2").replace("net.", "feature_extractor.")] = weight.float().contiguous()
    return widen_plain_stream(weights) if "q_stream.2.weight" in weights else weights


def extract_course_networks(contents: Any) -> list[tuple[str, StateDict]]:
    """Return the key and weights of each of the course's networks. A target network is omitted if there is another."""
    networks = list(find_saved_networks(contents))
    matches = [
        (join_keys(network.key, prefix), network, prefix, architecture)
        for network in networks
        for prefix, architecture in match_architectures(network).items()
    ]
    if not matches:
        names = [f"{name} {tensor.shape}" for network in networks for name, tensor in network.tensors.items()]
        raise UsageError(
            "the file is neither a checkpoint of this program nor the course's network, whose keys start with "
            f"feature_extractor.0 or net.0: it holds {', '.join(names[:2]) or 'no tensors'}; {REMEDY}"
        )
    online_matches = [match for match in matches if not TARGET_NETWORK_NAME.search(match[0])]
    return [(match[0], load_weights(*match[1:])) for match in online_matches or matches]
