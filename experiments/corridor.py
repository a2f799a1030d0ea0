"""Policy evaluation in the corridor of Wang et al. (2016, section 4.1): one stream against two, with 5 to 20 actions.

Both networks run at a shared learning rate, and each at a learning rate that is tuned on other seeds.
The policy is epsilon-greedy on Q* with epsilon 0.001, and its exact Q comes from a linear solve. The single-stream
network has two hidden layers of 50 units, and the dueling one splits the second into two streams of 25. The error is
the sum of squares over all states and actions. The paper does not specify the following, so they are our choices:

rewards        1 at the top right, 0.2 below the start, and gamma 0.99; these match the paper's initial errors
input          one-hot states, with PyTorch's default initialization
sampling       batches of 32; uniform states; half of the actions from the policy, and half uniform
optimizer      plain SGD on half the mean squared TD error
learning rate  shared: 0.4; tuned: the fastest of 0.2, 0.4, 0.8, 1.6 and 3.2 for the slowest of 3 other seeds
convergence    the error is checked every 10 iterations, and must stay at or under 10 for 20 checks
"""

import argparse
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dueling_carracing import dueling_sum
from dueling_toolkit.cli.parsing import make_integer_parser
from dueling_toolkit.common.csv_files import CsvRow
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.common.processes import create_process_pool
from dueling_toolkit.common.system import DEFAULT_CORE_COUNT
from dueling_toolkit.reporting.figures import make_figure
from dueling_toolkit.reporting.tables import print_table
from experiments import common

# Up the left side, along the middle, and up the right side.
CELLS = [(0, y) for y in range(10)] + [(x, 9) for x in range(1, 51)] + [(51, y) for y in range(9, 19)]
TERMINAL_REWARDS = {(0, -1): 0.2, (51, 19): 1.0}
MOVES = [(0, 1), (0, -1), (-1, 0), (1, 0)]  # every further action is a no-op
GAMMA = 0.99
EPSILON = 0.001
BATCH_SIZE = 32
CHECK_PERIOD = 10  # iterations between measurements of the squared error
ERROR_THRESHOLD = 10
CONVERGENCE_WINDOW = 20  # consecutive checks. At a high learning rate, noise can cross the threshold briefly
LEARNING_RATES = (0.2, 0.4, 0.8, 1.6, 3.2)  # at 6.4 some networks diverge
TUNING_SEED_COUNT = 3
NETWORKS = ("single", "dueling")
PROTOCOL_TITLES = {"shared": "shared learning rate", "tuned": "tuned learning rates"}
# By action count: each network's iterations to ERROR_THRESHOLD, read off the paper's Figure 3.
PAPER_ITERATIONS = {5: (6430, 4680), 10: (10_350, 5710), 20: (18_310, 6580)}
CURVE_COLUMNS = ("iteration", "low", "median", "high")


class Corridor(NamedTuple):
    """Each array has shape (states, actions)."""

    next_states: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray  # 0 for a terminal transition


class Layer(NamedTuple):
    weight: Tensor  # (networks, inputs, outputs)
    bias: Tensor  # (networks, 1, outputs)

    def apply(self, inputs: Tensor) -> Tensor:
        return self.bias.baddbmm(inputs, self.weight)


class Measurement(NamedTuple):
    curve_rows: list[CsvRow]
    convergence_rows: list[CsvRow]


def make_corridor(action_count: int) -> Corridor:
    next_states = np.repeat(np.arange(len(CELLS))[:, None], action_count, 1)
    rewards = np.zeros(next_states.shape)
    for state, (x, y) in enumerate(CELLS):
        for action, (dx, dy) in enumerate(MOVES):
            cell = (x + dx, y + dy)
            rewards[state, action] = TERMINAL_REWARDS.get(cell, 0)
            next_states[state, action] = CELLS.index(cell) if cell in CELLS else state
    return Corridor(next_states, rewards, GAMMA * (rewards == 0))


def solve_corridor(action_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the epsilon-greedy policy on Q*, and its true Q from the linear system V = r + P V."""
    next_states, rewards, discounts = make_corridor(action_count)
    optimal_q: np.ndarray = np.zeros(next_states.shape)
    for _ in range(2 * len(CELLS)):  # value iteration is exact after as many sweeps as the longest path
        optimal_q = rewards + discounts * optimal_q.max(1)[next_states]
    policy = EPSILON / action_count + (1 - EPSILON) * np.eye(action_count)[optimal_q.argmax(1)]
    transitions = np.einsum("sa,sat->st", policy * discounts, np.eye(len(CELLS))[next_states])
    values = np.linalg.solve(np.eye(len(CELLS)) - transitions, (policy * rewards).sum(1))
    return policy, rewards + discounts * values[next_states]


class StackedNetworks:
    """Independent networks on one-hot states, stacked so that they train as one batch."""

    def __init__(self, network_count: int, action_count: int, dueling: bool) -> None:
        def make_layer(input_size: int, output_size: int) -> Layer:  # with nn.Linear's initialization
            weight, bias = (torch.rand(network_count, rows, output_size) * 2 - 1 for rows in (input_size, 1))
            return Layer((weight / input_size**0.5).requires_grad_(), (bias / input_size**0.5).requires_grad_())

        # Two streams of 25 units are one layer of 50, so only the last layer differs.
        self.first = make_layer(len(CELLS), 50)
        self.second = make_layer(50, 50)
        self.heads = [make_layer(25, 1), make_layer(25, action_count)] if dueling else [make_layer(50, action_count)]
        self.parameters = [parameter for layer in (self.first, self.second, *self.heads) for parameter in layer]

    def __call__(self) -> Tensor:
        """Return Q of every state, as (networks, states, actions)."""
        hidden = (self.first.weight + self.first.bias).relu()  # a one-hot input selects a row of the weight
        features = self.second.apply(hidden).relu().chunk(len(self.heads), 2)
        outputs = [head.apply(inputs) for head, inputs in zip(self.heads, features, strict=True)]
        return dueling_sum(outputs[0], outputs[1]) if len(outputs) == 2 else outputs[0]


def train_networks(
    action_count: int, dueling: bool, learning_rates: list[float], max_iterations: int, seed: int, group_size: int
) -> np.ndarray:
    """Run TD(0) with SGD on one network per learning rate. Return the squared errors, as (checks, networks).

    Training stops once all networks of one group of `group_size` consecutive networks have converged.
    """
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    networks = StackedNetworks(len(learning_rates), action_count, dueling)
    next_states, rewards, discounts = (torch.tensor(array).flatten() for array in make_corridor(action_count))
    rewards, discounts = rewards.float(), discounts.float()
    policy, true_q = (torch.tensor(array).float() for array in solve_corridor(action_count))
    loss_weights = torch.tensor(learning_rates)[:, None]
    # States are uniform. Half of the actions follow the policy, and half are uniform.
    cumulative_weights = (policy.double() + 1 / action_count).flatten().cumsum(0).numpy()
    converged = np.zeros(len(learning_rates), bool)
    errors = []
    for iteration in range(max_iterations + 1):
        q = networks()
        if iteration % CHECK_PERIOD == 0:
            errors.append((q.detach() - true_q).square().sum((1, 2)).numpy())
            converged |= np.isfinite(find_convergence_iteration(np.array(errors[-CONVERGENCE_WINDOW:])))
            if converged.reshape(-1, group_size).all(1).any():
                break
        draws = cumulative_weights[-1] * rng.random((len(learning_rates), BATCH_SIZE))
        indices = torch.from_numpy(cumulative_weights.searchsorted(draws))  # of (state, action) pairs
        next_values = (q.detach() * policy).sum(2).gather(1, next_states[indices])
        td_errors = q.flatten(1).gather(1, indices) - (rewards[indices] + discounts[indices] * next_values)
        loss = (loss_weights * td_errors.square()).sum() / (2 * BATCH_SIZE)
        gradients = torch.autograd.grad(loss, networks.parameters)
        for parameter, gradient in zip(networks.parameters, gradients, strict=True):
            parameter.data -= gradient
    return np.array(errors)


def find_convergence_iteration(errors: np.ndarray) -> np.ndarray:
    """Return the iteration that starts each network's first window within ERROR_THRESHOLD, or infinity."""
    is_within_threshold = np.pad(errors <= ERROR_THRESHOLD, ((0, CONVERGENCE_WINDOW), (0, 0)))
    starts_window = np.lib.stride_tricks.sliding_window_view(is_within_threshold, CONVERGENCE_WINDOW, 0).all(2)
    return np.where(starts_window.any(0), CHECK_PERIOD * starts_window.argmax(0), np.inf)


def tune_learning_rate(action_count: int, dueling: bool, max_iterations: int) -> float:
    learning_rates = np.repeat(LEARNING_RATES, TUNING_SEED_COUNT).tolist()
    errors = train_networks(action_count, dueling, learning_rates, max_iterations, seed=1, group_size=TUNING_SEED_COUNT)
    mean_iterations = find_convergence_iteration(errors).reshape(len(LEARNING_RATES), -1).mean(1)
    return LEARNING_RATES[mean_iterations.argmin()]


def measure_network(
    action_count: int, network: str, shared_learning_rate: float | None, seed_count: int, max_iterations: int
) -> Measurement:
    """Train `seed_count` networks at `shared_learning_rate`, or at a tuned learning rate if that is None."""
    dueling = network == "dueling"
    learning_rate = shared_learning_rate or tune_learning_rate(action_count, dueling, max_iterations)
    learning_rates = [learning_rate] * seed_count
    errors = train_networks(action_count, dueling, learning_rates, max_iterations, seed=0, group_size=seed_count)
    key: CsvRow = {"rates": "shared" if shared_learning_rate else "tuned", "actions": action_count, "network": network}
    curve_rows = []
    for check in np.unique(np.geomspace(1, len(errors) - 1, 40).round().astype(int)):
        cells = (CHECK_PERIOD * check, *np.nanpercentile(errors[check], (0, 50, 100)).tolist())
        curve_rows.append(key | dict(zip(CURVE_COLUMNS, cells, strict=True)))
    convergence_rows = [
        key | {"rate": learning_rate, "seed": seed, "iterations": iterations}
        for seed, iterations in enumerate(find_convergence_iteration(errors))
    ]
    return Measurement(curve_rows, convergence_rows)


def measure_networks(arguments: argparse.Namespace) -> None:
    cases = itertools.product(reversed(PAPER_ITERATIONS), NETWORKS, (arguments.rate, None))  # the slowest first
    with create_process_pool(DEFAULT_CORE_COUNT) as pool:
        assert pool
        futures = [
            pool.submit(measure_network, action_count, network, learning_rate, arguments.seeds, arguments.iterations)
            for action_count, network, learning_rate in cases
        ]
        measurements = [future.result() for future in futures]
    curve_rows = [row for measurement in measurements for row in measurement.curve_rows]
    convergence_rows = [row for measurement in measurements for row in measurement.convergence_rows]
    common.write_rows(arguments.out / "corridor_curves.csv", curve_rows)
    common.write_rows(arguments.out / "corridor_arrivals.csv", convergence_rows)


def read_groups(path: Path, number_columns: tuple[str, ...]) -> dict[Any, list[CsvRow]]:
    """Return the rows by (protocol, action count, network)."""
    rows = common.read_rows(path, ("actions", *number_columns), ("rates", "network"))
    groups = common.group_rows(rows, "rates", "actions", "network")
    if missing_keys := set(itertools.product(PROTOCOL_TITLES, PAPER_ITERATIONS, NETWORKS)) - groups.keys():
        raise UsageError(f"{path} has no rows for {min(missing_keys)}")
    return groups


def print_convergence_table(groups: dict[Any, list[CsvRow]]) -> None:
    table = []
    for protocol, action_count in itertools.product(PROTOCOL_TITLES, PAPER_ITERATIONS):
        cells, medians = [], []
        for network in NETWORKS:
            rows = groups[protocol, action_count, network]
            iterations = [row["iterations"] for row in rows]
            medians.append(np.median(iterations))
            cells += [f"{medians[-1]:,.0f} ({min(iterations):,.0f} to {max(iterations):,.0f})", rows[0]["rate"]]
        ratio = f"{medians[0] / medians[1]:.1f}" if np.isfinite(medians).all() else "not converged"
        single, dueling = PAPER_ITERATIONS[action_count]
        paper_ratio = f"{single:,} / {dueling:,} = {single / dueling:.1f}" if protocol == "shared" else ""
        table.append((protocol, action_count, *cells, ratio, paper_ratio))
    print(f"Iterations to a squared error of {ERROR_THRESHOLD}: the median over seeds, and their range")
    network_columns = ("single-stream iterations", "its learning rate", "dueling iterations", "its learning rate")
    print_table(("protocol", "actions", *network_columns, "ratio", "ratio in the paper"), table)


def make_error_figure(groups: dict[Any, list[CsvRow]]) -> Any:
    figure, grid = make_figure(2, 3, 11, 6, sharex=True, sharey=True)
    cases = itertools.product(PROTOCOL_TITLES, PAPER_ITERATIONS)
    for axes, (protocol, action_count) in zip(grid.flat, cases, strict=True):
        for network in NETWORKS:
            rows = groups[protocol, action_count, network]
            points = sorted([row[column] for column in CURVE_COLUMNS] for row in rows)
            iterations, minima, medians, maxima = np.transpose(points)
            axes.loglog(iterations, medians, label=network)
            axes.fill_between(iterations, minima, maxima, alpha=0.2)
        axes.axhline(ERROR_THRESHOLD, color="gray", linestyle=":")
        title = f"{action_count} actions, {PROTOCOL_TITLES[protocol]}"
        axes.set(title=title, xlabel="iterations", ylabel="squared error")
        axes.label_outer()
    grid[0, 0].legend()
    return figure


def report_results(data_directory: Path, output_directory: Path) -> None:
    curves = read_groups(data_directory / "corridor_curves.csv", CURVE_COLUMNS)
    print_convergence_table(read_groups(data_directory / "corridor_arrivals.csv", ("rate", "iterations")))
    common.save_plot(make_error_figure(curves), output_directory / "corridor.png")


def run_experiment(arguments: argparse.Namespace) -> None:
    if not arguments.redraw:
        measure_networks(arguments)
    report_results(arguments.redraw or arguments.out, arguments.out)


def main() -> None:
    parser = common.make_parser(__doc__, "corridor")
    add = parser.add_argument
    add("--seeds", type=make_integer_parser(1000), default=16, help="networks per curve (default: 16)")
    parse_iterations = make_integer_parser(10**6, CHECK_PERIOD)
    add("--iterations", type=parse_iterations, default=40_000, help="maximum iterations (default: 40000)")
    add("--rate", type=float, choices=LEARNING_RATES, default=0.4, help="the shared learning rate (default: 0.4)")
    parser.run(run_experiment)


if __name__ == "__main__":
    main()
