"""Checks of DuelingDQN. The streams are found by the shapes of their outputs, whatever their names."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from dueling_toolkit.checks.results import MismatchError, Result, UntestableError, call_form, format_values, run_check
from dueling_toolkit.checks.states import ACTION_COUNT, StateFormat

VALUES = torch.tensor([[1.0], [-2.0], [0.5]])
ADVANTAGES = torch.tensor([[1.0, -2.0, 3.0, 0.0, 8.0], [4.0, 0.5, -1.0, 2.0, -3.0], [-6.0, 1.0, 0.0, -1.5, 2.0]])
BATCH_SIZE = len(VALUES)


def make_network(network_class: type, state_format: StateFormat) -> tuple[nn.Module, Tensor]:
    """Return a network in evaluation mode, and a batch of states on its device."""
    network = call_form(network_class, state_format.shape, ACTION_COUNT).eval()
    device = next(network.parameters(), VALUES).device
    return network, torch.rand(BATCH_SIZE, *state_format.shape).to(device)


def trace_layers(network: nn.Module, states: Tensor) -> tuple[Tensor, dict[nn.Module, Tensor]]:
    """Return Q, and the output of each layer that has parameters, in the order of the calls."""
    outputs = {}

    def record_output(module: nn.Module, inputs: Any, output: Any) -> None:
        if module is not network and isinstance(output, Tensor) and list(module.parameters(recurse=False)):
            outputs[module] = output

    with register_module_forward_hook(record_output):
        return network(states.clone()), outputs


def check_output(network_class: type, state_format: StateFormat) -> None:
    network, states = make_network(network_class, state_format)
    q_values, expected = network(states), (BATCH_SIZE, ACTION_COUNT)
    actual = tuple(q_values.shape) if isinstance(q_values, Tensor) else type(q_values).__name__
    if actual != expected:
        raise MismatchError(f"Q of shape {expected}", actual, "forward does not return one value per state and action")


def check_parameters(network_class: type, state_format: StateFormat) -> None:
    network, states = make_network(network_class, state_format)
    if unregistered := [module for module in trace_layers(network, states)[1] if module not in network.modules()]:
        cause = "a layer is created in forward or kept in a plain list, so no optimizer trains it"
        raise MismatchError("every layer in parameters()", f"{unregistered[0]} outside it", cause)


def check_layers(network_class: type, state_format: StateFormat) -> None:
    network, states = make_network(network_class, state_format)
    q_values, outputs = trace_layers(network, states)
    names = {module: name for name, module in network.named_modules()}
    if q_values.requires_grad:
        q_values.sum().backward()
    for module in outputs:
        if all(parameter.requires_grad and parameter.grad is None for parameter in module.parameters()):
            cause = "its output is detached or never used"
            raise MismatchError("a gradient in every layer", f"none in {names[module]}", cause)
    with torch.no_grad():
        first, second, _ = 255 * torch.randn_like(states)
        low, middle, high = network(torch.stack([first, (first + second) / 2, second]))
    if (low + high - 2 * middle).abs().max() < 1e-4 * (high - low).abs().max():
        raise MismatchError("a nonlinear Q", "a linear one", "there are no activations between the layers")


def replace_streams(network: nn.Module, states: Tensor) -> list[Tensor]:
    """Return Q with the streams' outputs replaced by VALUES and ADVANTAGES. One joint layer has two layouts."""
    layers: dict[int, list[nn.Module]] = {}
    for module, output in trace_layers(network, states)[1].items():
        layers.setdefault(output[0].numel(), []).append(module)
    value_layers, advantage_layers = layers.get(1), layers.get(ACTION_COUNT)
    if value_layers and advantage_layers:
        layouts = [{value_layers[-1]: VALUES, advantage_layers[-1]: ADVANTAGES}]
    elif joint_layers := layers.get(ACTION_COUNT + 1):
        layouts = [{joint_layers[-1]: torch.cat(parts, 1)} for parts in ([VALUES, ADVANTAGES], [ADVANTAGES, VALUES])]
    elif advantage_layers:
        cause = "the value stream is unused, or has one output per action"
        raise MismatchError("a stream with one output, V(s)", "none", cause)
    else:
        raise UntestableError(f"no layer has {ACTION_COUNT} outputs, so the streams were not found")

    def compute_q_values(tables: dict[nn.Module, Tensor]) -> Tensor:
        def replace_output(module: nn.Module, inputs: Any, output: Any) -> Any:
            return tables[module].to(output, copy=True).view_as(output) if module in tables else None

        with register_module_forward_hook(replace_output), torch.no_grad():
            return network(states.clone()).float().cpu()

    return [compute_q_values(tables) for tables in layouts]


def add_streams(values: Tensor, advantages: Tensor) -> Tensor:
    return values + advantages - advantages.mean(1, keepdim=True)


def check_dueling_sum(network_class: type, state_format: StateFormat) -> None:
    candidates = replace_streams(*make_network(network_class, state_format))
    expected, total = add_streams(VALUES, ADVANTAGES), VALUES + ADVANTAGES

    def is_output(table: Tensor) -> bool:
        return any(torch.allclose(actual, table.expand_as(actual), atol=0.02) for actual in candidates)

    if is_output(expected) or is_output(total - ADVANTAGES.amax(1, keepdim=True)):
        return
    causes = {
        "the mean advantage is not subtracted": total,
        "the mean is over the batch axis 0, not the action axis 1": total - ADVANTAGES.mean(0),
        "the mean has no axis, so it includes the whole batch": total - ADVANTAGES.mean(),
        "the max is over the batch axis 0, not the action axis 1": total - ADVANTAGES.amax(0),
        "the max has no axis, so it includes the whole batch": total - ADVANTAGES.max(),
        "the mean advantage is added, not subtracted": total + ADVANTAGES.mean(1, keepdim=True),
        "the sum of the advantages is subtracted, not their mean": total - ADVANTAGES.sum(1, keepdim=True),
        "the mean is subtracted from V + A, which cancels V, or V is not added": add_streams(0 * VALUES, ADVANTAGES),
        "the advantages cancel or are not added, so all actions are equal": VALUES,
        "the advantages are subtracted from V": add_streams(VALUES, -ADVANTAGES),
        "a ReLU follows the value stream, so V cannot be negative": add_streams(VALUES.relu(), ADVANTAGES),
        "a ReLU follows the advantage stream": add_streams(VALUES, ADVANTAGES.relu()),
        "a ReLU follows both streams": add_streams(VALUES.relu(), ADVANTAGES.relu()),
        "a ReLU follows the sum, so Q cannot be negative": expected.relu(),
        "a softmax follows the sum, but Q-values are not probabilities": expected.softmax(1),
    }
    cause = next((cause for cause, table in causes.items() if is_output(table)), "Q is not V + A - mean(A)")
    row = int((candidates[0] - expected).abs().amax(1).argmax())
    inputs = f"V = {VALUES[row, 0]:g} and A = {format_values(ADVANTAGES[row])} in a batch of {BATCH_SIZE}"
    raise MismatchError(f"Q = {format_values(expected[row])} for {inputs}", format_values(candidates[0][row]), cause)


def check_independence(network_class: type, state_format: StateFormat) -> None:
    network, states = make_network(network_class, state_format)
    q_values = network(states.requires_grad_().clone())
    (gradient,) = torch.autograd.grad(q_values[0, 0], states, allow_unused=True, materialize_grads=True)
    if gradient[1:].any():
        cause = "a mean, reshape or normalisation includes the batch axis"
        raise MismatchError("Q(s) to depend on s alone", "a dependence on the rest of the batch", cause)


def check_network(network_class: type, state_format: StateFormat) -> Iterator[Result]:
    checks = {
        "output": check_output,
        "parameters": check_parameters,
        "sum": check_dueling_sum,
        "layers": check_layers,
        "batch": check_independence,
    }
    for name, function in checks.items():
        reference = "equation (8.5)" if name in ("sum", "batch") else "section 5.2"
        yield (result := run_check(f"DuelingDQN.{name}", reference, function, network_class, state_format))
        if result.status == "failed":  # the later checks would repeat its cause
            return
