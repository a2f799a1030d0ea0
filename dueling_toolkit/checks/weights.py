"""Checks of what update_net and sync do to the real networks' weights, and of the pixels that reach them."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dueling_toolkit.checks.probes import AgentFactory, update_agent
from dueling_toolkit.checks.results import MismatchError, UntestableError, call_form, require_attributes
from dueling_toolkit.checks.states import BRIGHT, DARK

UPDATE_COUNT = 4
MIN_CONTRAST, MAX_CONTRAST = 0.02, 30.0  # between DARK and BRIGHT at the first layer: 0.78 in the chapter


def copy_weights(network: nn.Module) -> dict[str, Tensor]:
    return {name: parameter.detach().clone() for name, parameter in network.named_parameters()}


def find_changed_names(network: nn.Module, weights: dict[str, Tensor]) -> list[str]:
    return [name for name, parameter in network.named_parameters() if not torch.equal(parameter, weights[name])]


@torch.no_grad()
def shift_weights(network: nn.Module) -> None:
    for parameter in network.parameters():
        parameter.add_(1)


def check_optimizer(factory: AgentFactory) -> None:
    agent = factory.make_filled_agent()
    parameters = {name: value for name, value in agent.updating_net.named_parameters() if value.requires_grad}
    weights = copy_weights(agent.updating_net)
    optimizers: list[torch.optim.Optimizer] = []  # one entry per step
    backward_steps: dict[str, int] = {}  # len(optimizers) at each parameter's latest gradient
    stale_names, forward_calls = [], []

    def record_gradient(name: str, gradient: Tensor) -> None:
        previous = parameters[name].grad
        if backward_steps.get(name, len(optimizers)) < len(optimizers) and previous is not None and previous.any():
            stale_names.append(name)
        backward_steps[name] = len(optimizers)

    for name, parameter in parameters.items():
        parameter.register_hook(lambda gradient, name=name: record_gradient(name, gradient))
    for module in agent.updating_net.modules():
        module.register_forward_pre_hook(lambda *_: forward_calls.append(True))
    with register_optimizer_step_pre_hook(lambda optimizer, *_: optimizers.append(optimizer)):
        for _ in range(UPDATE_COUNT):
            update_agent(agent)
    if not forward_calls and not optimizers:
        raise UntestableError("update_net does not call updating_net on a small memory's transitions")

    optimized = {value for optimizer in optimizers for group in optimizer.param_groups for value in group["params"]}
    omitted_names = [name for name in backward_steps if parameters[name] not in optimized]
    if not find_changed_names(agent.updating_net, weights):
        causes = {
            "the parameters of updating_net have requires_grad=False": not parameters,
            "loss.backward() is not called, or the loss does not depend on updating_net": not backward_steps,
            "optimizer.step() is not called": not optimizers,
            "the optimizer holds the parameters of frozen_net": optimized & set(agent.frozen_net.parameters()),
            "the optimizer holds the parameters of another network": omitted_names,
            "the learning rate is 0": optimizers and not optimizers[-1].param_groups[0]["lr"],
            "zero_grad() runs between backward() and step(), or step() runs before backward()": True,
        }
        cause = next(cause for cause, is_match in causes.items() if is_match)
        raise MismatchError("new weights in updating_net after update_net", "the same weights", cause)
    if optimizers and omitted_names:
        cause = "the optimizer holds only some of the parameters of updating_net"
        raise MismatchError("every layer to be trained", f"no update of {omitted_names[0]}", cause)
    if stale_names:
        cause = "optimizer.zero_grad() is not called, so gradients accumulate"
        raise MismatchError("no gradient before backward()", "that of the previous update", cause)
    if len(set(optimizers)) >= UPDATE_COUNT and optimizers[0].state:
        cause = "the optimizer is created in update_net, so it loses its state"
        raise MismatchError("one optimizer", f"{len(set(optimizers))} in {UPDATE_COUNT} updates", cause)


def verify_separate_weights(agent: Any, cause: str) -> None:
    weights = copy_weights(agent.frozen_net)
    shift_weights(agent.updating_net)
    if names := find_changed_names(agent.frozen_net, weights):
        raise MismatchError("frozen_net to keep its weights when updating_net changes", f"a new {names[0]}", cause)


def check_sync(factory: AgentFactory) -> None:
    """A soft update, which moves part of the way, is correct too."""
    agent = factory.make_agent()
    verify_separate_weights(agent, "frozen_net is an alias of updating_net, or shares its layers, and is not a copy")
    require_attributes(agent, "sync")
    online, frozen = copy_weights(agent.updating_net), copy_weights(agent.frozen_net)
    call_form(agent.sync)
    if find_changed_names(agent.updating_net, online):
        cause = "sync copies in the wrong direction, from frozen_net to updating_net"
        raise MismatchError("sync to leave updating_net unchanged", "new weights in it", cause)
    for name, weight in copy_weights(agent.frozen_net).items():
        before, after = ((value - online[name]).norm() for value in (frozen[name], weight))
        if after >= before:
            cause = "sync does not copy this weight from updating_net"
            raise MismatchError(f"a distance below {before:.3g} in {name} after sync", f"{after:.3g}", cause)
        fraction = 1 - after / before
        if not torch.allclose(weight, frozen[name].lerp(online[name], fraction), atol=1e-3):
            cause = "the coefficients of the soft update do not sum to 1"
            raise MismatchError(f"{name} between the two networks' values", "another value", cause)
    verify_separate_weights(agent, "sync makes frozen_net an alias of updating_net, and not a copy")


def check_initial_copy(factory: AgentFactory) -> None:
    agent = factory.make_agent()
    if names := find_changed_names(agent.frozen_net, copy_weights(agent.updating_net)):
        cause = "frozen_net is not initialised as a copy of updating_net"
        raise MismatchError("equal networks before the first update", f"a difference in {names[0]}", cause)


def measure_contrasts(agent: Any, call: Callable[[], Any]) -> list[float]:
    """Return the range of the first layer's input, for each forward pass in `call`."""
    inputs: list[tuple[nn.Module, float]] = []

    def record_input(module: nn.Module, arguments: Any) -> None:
        if list(module.parameters(recurse=False)):
            pixels = arguments[0].detach().float()
            inputs.append((module, float(pixels.max() - pixels.min())))

    names = {}
    with contextlib.ExitStack() as hooks:
        for network in (agent.updating_net, agent.frozen_net):
            for name, module in list(network.named_modules())[1:]:
                names[module] = name
                hooks.enter_context(module.register_forward_pre_hook(record_input))
        call()
    if not inputs or "Norm" in type(inputs[0][0]).__name__:
        raise UntestableError("the network's first layer was not called, or normalises its input")
    return [contrast for module, contrast in inputs if names.get(module) == names.get(inputs[0][0])]


def check_pixel_scale(factory: AgentFactory) -> None:
    """The division by 255 can be anywhere before the first layer, but must happen once on each path."""
    agent = factory.make_filled_agent(epsilon=1e-9, epsilon_min=1e-9)
    require_attributes(agent, "take_action")
    state = factory.state_format.make_state(0)
    contrasts = {"update_net": measure_contrasts(agent, lambda: update_agent(agent))}
    with contextlib.suppress(UntestableError):  # the exploration check reports a take_action that is never greedy
        contrasts["take_action"] = measure_contrasts(agent, lambda: call_form(agent.take_action, state))
    for method, values in contrasts.items():
        for contrast in values:
            if contrast > MAX_CONTRAST:
                cause = f"the pixels are not divided by 255 on the way from {method} to the network"
            elif contrast < MIN_CONTRAST:
                cause = f"the pixels are divided by 255 twice, or as integers, on the way from {method} to the network"
            elif abs(contrast / contrasts["update_net"][0] - 1) > 0.2:
                cause = "take_action and update_net scale the pixels differently"
            else:
                continue
            expected = (
                f"the pixels {DARK} and {BRIGHT} to differ by about {(BRIGHT - DARK) / 255:.2f} at the first layer"
            )
            raise MismatchError(expected, f"{contrast:.3g}", cause)
