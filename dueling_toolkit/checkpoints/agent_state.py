"""Convert Agent.state_dict() to and from the types that `torch.load(weights_only=True)` accepts."""

from collections import Counter, defaultdict, deque
from typing import Any

import numpy as np
import torch

TYPE_KEY = "__type__"
DEFAULT_FACTORIES = {factory.__name__: factory for factory in (int, float, list, set, dict)}


def encode_value(value: Any) -> Any:
    """Raise TypeError for a value that cannot be restored."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, int | float):  # a subclass
        return value.real
    if type(value) is bytes and value:  # weights_only loading rejects the pickle of b""
        return value
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, np.ndarray):
        return {TYPE_KEY: "ndarray", "value": torch.from_numpy(value.copy())}
    if isinstance(value, np.random.Generator) and isinstance(value.bit_generator, np.random.PCG64):
        return {TYPE_KEY: "Generator", "value": value.bit_generator.state}
    if isinstance(value, deque):
        return {TYPE_KEY: "deque", "value": encode_value(list(value)), "maxlen": value.maxlen}
    if type(value) is set:
        return {TYPE_KEY: "set", "value": encode_value(list(value))}
    if type(value) is Counter:
        return {TYPE_KEY: "Counter", "value": encode_value(dict(value))}
    if type(value) is defaultdict:
        factory_name = getattr(value.default_factory, "__name__", "")
        return {TYPE_KEY: "defaultdict", "value": encode_value(dict(value)), "factory": factory_name}
    if type(value) in (list, tuple):
        return type(value)(map(encode_value, value))
    if isinstance(value, dict):
        return {encode_value(key): encode_value(item) for key, item in value.items()}
    raise TypeError(f"a {type(value).__name__} cannot be saved")


def encode_state(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the encoded attributes, and the reason for each omitted one. Functions are omitted without a reason."""
    encoded, omitted = {}, {}
    for name, value in state.items():
        try:
            encoded[name] = encode_value(value)
        except TypeError as error:
            if not callable(value):
                omitted[name] = str(error)
    return encoded, omitted


def decode_value(value: Any, initial: Any = None) -> Any:
    """Invert `encode_value`. `initial` is the value in a new agent, which supplies a defaultdict's factory."""
    if type(value) in (list, tuple):
        return type(value)(map(decode_value, value))
    if not isinstance(value, dict):
        return value
    match value.get(TYPE_KEY):
        case "ndarray":
            return value["value"].numpy()
        case "deque":
            return deque(decode_value(value["value"]), value["maxlen"])
        case "set":
            return set(decode_value(value["value"]))
        case "Counter":
            return Counter(decode_value(value["value"]))
        case "defaultdict":
            factory = getattr(initial, "default_factory", DEFAULT_FACTORIES.get(value["factory"]))
            return defaultdict(factory, decode_value(value["value"]))
        case "Generator":
            generator = np.random.default_rng()
            generator.bit_generator.state = value["value"]
            return generator
    initial_items = initial if isinstance(initial, dict) else {}
    return {key: decode_value(item, initial_items.get(key)) for key, item in value.items()}
