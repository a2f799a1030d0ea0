"""Muon (Jordan et al. 2024) in float32. torch.optim.Muon computes in bfloat16, which most CPUs only emulate."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEPS = 3
MOMENTUM = 0.95
WIDE_ASPECT_RATIO = 8  # a matrix this wide is orthogonalized through a square one, with fewer multiplications


def orthogonalize(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values moved close to 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    if matrix.is_cpu and matrix.shape[1] > WIDE_ASPECT_RATIO * len(matrix):
        # The result is p(X X^T) X. If L L^T = X X^T, then orthogonalize(L) is p(X X^T) L, which gives p(X X^T).
        factor, _ = torch.linalg.cholesky_ex(matrix @ matrix.T + 1e-5 * torch.eye(len(matrix)))
        multiplier = torch.linalg.solve_triangular(factor, orthogonalize(factor), upper=False, left=False)
        return multiplier @ matrix
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)  # b G + c G^2
        matrix = torch.addmm(matrix, polynomial, matrix, beta=a)  # a X + polynomial X
    return matrix


class MuonWithAdam(torch.optim.Optimizer):
    """Muon for the hidden layers' weights, with updates whose RMS is about `lr`, and Adam for the other parameters."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, action_count: int) -> None:
        parameters = list(parameters)
        weights = [tensor for tensor in parameters if tensor.ndim > 1 and len(tensor) > 1]  # V's output has one row
        output_shapes = [weight.shape for weight in weights if len(weight) == action_count][-1:]
        hidden_weights = [weight for weight in weights if weight.shape not in output_shapes]
        others = [tensor for tensor in parameters if not any(tensor is weight for weight in hidden_weights)]
        self.adam = torch.optim.Adam(others, lr, fused=True)
        super().__init__([self.adam.param_groups[0], {"params": hidden_weights}], {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        adam_group, muon_group = self.param_groups
        self.adam.param_groups, self.adam.state = [adam_group], self.state  # load_state_dict replaces both
        loss = self.adam.step(closure)
        for weight in muon_group["params"]:
            if weight.grad is None:
                continue
            if not (state := self.state[weight]):
                state["momentum"] = torch.zeros_like(weight)
            state["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
            nesterov_gradient = weight.grad.lerp(state["momentum"], MOMENTUM)
            update = orthogonalize(nesterov_gradient.flatten(1))
            rms_scale = math.sqrt(max(update.shape))  # an orthogonal matrix has an RMS of 1 / rms_scale
            weight.sub_(update.reshape(weight.shape), alpha=muon_group["lr"] * rms_scale)
        return loss
