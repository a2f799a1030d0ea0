"""List the state_dicts and pickled modules in a file's contents, with all that the file records about their layers."""

import dataclasses
from collections.abc import Iterator
from typing import Any, TypeGuard

from torch import Tensor

from dueling_toolkit.checkpoints.restricted_pickle import LazyTensor, Placeholder

MODULE_DICTIONARIES = ("_parameters", "_buffers", "_modules")


@dataclasses.dataclass
class SavedNetwork:
    """One state_dict, or one module with its submodules. It can hold several networks, under different prefixes."""

    key: str  # the keys that lead to it in the file, joined by dots
    tensors: dict[str, LazyTensor] = dataclasses.field(default_factory=dict)
    layers: dict[str, str] = dataclasses.field(default_factory=dict)  # a state_dict records names, but no classes


def join_keys(*keys: Any) -> str:
    return ".".join(str(key) for key in keys if isinstance(key, str | int) and key != "")


def is_module(value: Any) -> TypeGuard[Placeholder]:
    return isinstance(value, Placeholder) and isinstance(value.state, dict) and "_modules" in value.state


def select_tensors(values: dict[Any, Any], prefix: str = "") -> dict[str, LazyTensor]:
    return {
        join_keys(prefix, key): LazyTensor(tuple(value.shape), value.detach) if isinstance(value, Tensor) else value
        for key, value in values.items()
        if isinstance(value, Tensor | LazyTensor)
    }


def describe_layer(module: Placeholder) -> str:
    """Return the class name, with those arguments of a convolution that its weight's shape does not determine."""
    class_name = module.global_name
    if class_name.startswith("torch.nn.modules."):
        class_name = class_name.rpartition(".")[2]
    arguments = [f"{name}={module.state.get(name)}" for name in ("stride", "padding", "dilation")]
    return f"Conv2d({', '.join(arguments)})" if class_name == "Conv2d" else class_name


def record_module(network: SavedNetwork, module: Placeholder, name: str = "") -> Iterator[tuple[str, Any]]:
    """Add `module` and its submodules to `network`, and yield their other attributes, such as an optimizer."""
    state = module.state
    network.layers[name] = describe_layer(module)
    for values in (state, state["_parameters"], state["_buffers"]):
        network.tensors |= select_tensors(values, name)
    yield from ((join_keys(name, key), value) for key, value in state.items() if key not in MODULE_DICTIONARIES)
    for key, submodule in state["_modules"].items():
        if is_module(submodule):
            yield from record_module(network, submodule, join_keys(name, key))


def find_saved_networks(value: Any, key: str = "", visited: set[int] | None = None) -> Iterator[SavedNetwork]:
    """Yield each dictionary or module that holds tensors, at any depth of `value`."""
    visited = set() if visited is None else visited
    if (
        isinstance(value, LazyTensor)
        or not isinstance(value, dict | list | tuple | Placeholder)
        or id(value) in visited
    ):
        return
    visited.add(id(value))
    network = SavedNetwork(key)
    children: list[tuple[Any, Any]]
    if is_module(value):
        children = list(record_module(network, value))
    elif isinstance(value, Placeholder):
        children, network.tensors = [("", value.state), *value.items], select_tensors(dict(value.items))
    elif isinstance(value, dict):
        children, network.tensors = list(value.items()), select_tensors(value)
        network.layers = dict.fromkeys(getattr(value, "_metadata", ()), "")
    else:
        children, network.tensors = list(enumerate(value)), select_tensors(dict(enumerate(value)))
    if network.tensors:
        yield network
    for child_key, child in children:
        yield from find_saved_networks(child, join_keys(key, child_key), visited)
