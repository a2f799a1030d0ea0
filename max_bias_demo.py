"""Why the max of noisy estimates is biased upward, and what a second estimate changes.

    python max_bias_demo.py --K 10                     ten equally good actions
    python max_bias_demo.py --K 2 4 10 --plot b.png    a table and a figure
    python max_bias_demo.py --K 10 --gap 1             one action is better than the others by 1

Each action has two estimates, q_a and q_b, each its true value plus independent Gaussian noise.
The best action's true value is 0, so an estimator's mean is its bias.
"""

import argparse
import contextlib
import io
import math
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np


def estimate_best_value(true_values: np.ndarray, trials: int, rng: np.random.Generator) -> np.ndarray:
    """Return each trial's max estimate and its double estimate. The rest of this file only reports on them."""
    q_a = true_values + rng.standard_normal((trials, len(true_values)))  # a noisy estimate of each action's value
    q_b = true_values + rng.standard_normal((trials, len(true_values)))  # a second one, with independent noise
    selected = q_a.argmax(1)  # in each trial, the action that looks best to q_a
    max_estimate = q_a[np.arange(trials), selected]  # q_a evaluates its own choice, as in DQN
    double_estimate = q_b[np.arange(trials), selected]  # q_b evaluates that choice, as in Double DQN
    return np.array([max_estimate, double_estimate])


MAX_K = 1_000_000
MAX_DRAWS = 10**10
DRAWS_PER_CHUNK = 200_000
BIN_EDGES = np.linspace(-5, 7, 121)  # in units of sigma
ESTIMATORS = ("max", "double")


class Sample(NamedTuple):
    """Each field has one entry per estimator, in the order of ESTIMATORS."""

    mean: np.ndarray
    std: np.ndarray
    histogram: np.ndarray


def compute_normal_pdf(points: np.ndarray) -> np.ndarray:
    return np.exp(-(points**2) / 2) / math.sqrt(2 * math.pi)


def compute_normal_cdf(points: np.ndarray) -> np.ndarray:
    return np.array([math.erfc(-point / math.sqrt(2)) / 2 for point in points])


def compute_expected_bias(k: int, gap: float = 0.0) -> tuple[float, float]:
    """Return the expected max and double estimates at sigma 1, when one action is worth 0 and k - 1 are worth -gap."""
    x, dx = np.linspace(-12, 12, 4801, retstep=True)
    best_pdf, best_cdf = compute_normal_pdf(x), compute_normal_cdf(x)
    other_pdf, other_cdf = compute_normal_pdf(x + gap), compute_normal_cdf(x + gap)
    # The density of the max at x has two terms: the argmax is the best action, or it is another.
    best_is_max_density = best_pdf * other_cdf ** (k - 1)
    other_is_max_density = (k - 1) * other_pdf * best_cdf * other_cdf ** max(k - 2, 0)
    max_bias = (x * (best_is_max_density + other_is_max_density)).sum() * dx
    double_bias = -gap * other_is_max_density.sum() * dx
    return float(max_bias), float(double_bias)


def simulate(k: int, gap: float, trials: int, seed: int) -> Sample:
    """Sample both estimators at sigma 1. Trials run in chunks, so memory does not grow with `trials`."""
    rng = np.random.default_rng(seed)
    true_values = np.r_[0.0, np.full(k - 1, -gap)]
    sums, squared_sums = np.zeros(2), np.zeros(2)
    bin_counts = np.zeros((2, len(BIN_EDGES) - 1))
    chunk_size = max(DRAWS_PER_CHUNK // k, 1)
    for first_trial in range(0, trials, chunk_size):
        estimates = estimate_best_value(true_values, min(chunk_size, trials - first_trial), rng)
        sums += estimates.sum(1)
        squared_sums += (estimates**2).sum(1)
        bin_counts += [np.histogram(values, BIN_EDGES)[0] for values in estimates]
    std = np.sqrt((squared_sums - sums**2 / trials) / (trials - 1))
    return Sample(sums / trials, std, bin_counts / trials)


def count_decimals(sigma: float) -> int:
    """Return the decimal places that resolve a thousandth of `sigma`, and at least three."""
    return max(3 - math.floor(math.log10(sigma)), 3)


def write_atomically(path: Path, contents: bytes) -> None:
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        temporary_path.write_bytes(contents)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def plot_histograms(samples: dict[int, Sample], sigma: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 1 + 1.6 * len(samples)), layout="constrained")
    panels = figure.subplots(len(samples), squeeze=False)[:, 0]
    for (k, sample), axes in zip(samples.items(), panels, strict=True):
        for estimator, mean, histogram in zip(ESTIMATORS, sample.mean, sample.histogram, strict=True):
            label = f"{estimator}: mean {mean * sigma:+.{count_decimals(sigma)}f}"
            axes.stairs(histogram, BIN_EDGES * sigma, fill=True, alpha=0.55, label=label)
        axes.axvline(0, color="black", linewidth=1, label="true value")
        axes.set(ylabel=f"K = {k}", yticks=[])
        axes.legend(loc="upper right")
    figure.supxlabel("estimate of the best action's value")
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:] or "png", dpi=110)
    write_atomically(path, image.getvalue())


def parse_integer(text: str) -> int:
    """Also accept 1e5 and 100_000."""
    with contextlib.suppress(ValueError):
        if float(text).is_integer():
            return int(text) if text.isdigit() else int(float(text))
    raise argparse.ArgumentTypeError(f"{text!r} is not an integer, such as 100000, 100_000 or 1e5")


def parse_integer_list(text: str) -> list[int]:
    """Split at commas, unless they could be thousands separators."""
    if re.fullmatch(r"\s*\d{1,3}(,\d{3})+[,\s]*", text) or re.search(r"\d,0\d\d", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is ambiguous; write a number without commas, and separate several numbers with spaces"
        )
    return [parse_integer(part) for part in text.split(",") if part.strip()]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--K", type=parse_integer_list, nargs="+", action="extend", help="numbers of actions (default: 4)")
    add("--sigma", type=float, default=1.0, help="standard deviation of the noise (default: 1)")
    add("--gap", type=float, default=0.0, help="the best action's value minus that of the others (default: 0)")
    add("--trials", type=parse_integer, help="trials per K (default: 100000, or fewer for K over 100)")
    add("--seed", type=parse_integer, default=0, help="seed of the noise (default: 0)")
    add("--plot", type=Path, metavar="FILE", help="also plot both distributions into this file")
    arguments = parser.parse_args()
    arguments.K = [k for values in arguments.K or [] for k in values] or [4]

    def check_range(flag: str, value: float, minimum: float, maximum: float) -> None:
        if not minimum <= value <= maximum:
            parser.exit(2, f"error: {flag} must be from {minimum} to {maximum}, not {value}\n")

    for k in arguments.K:
        check_range("--K", k, 1, MAX_K)
    check_range("--sigma", arguments.sigma, 1e-9, 1e9)
    check_range("--seed", arguments.seed, 0, 2**63)
    check_range("--gap", arguments.gap, 0, 1000 * arguments.sigma)
    if arguments.trials is not None:
        check_range("--trials", arguments.trials, 2, MAX_DRAWS // max(arguments.K))
    return arguments


def run_demo() -> None:
    arguments = parse_arguments()
    sigma = arguments.sigma
    gap = arguments.gap / sigma
    decimals = count_decimals(sigma)
    width = max(len(f"{-10 * sigma:.{decimals}f}"), 9)
    print(f"sigma {sigma:g}, gap {arguments.gap:g}; the best action's true value is 0")
    headings = (heading.rjust(width) for heading in ("mean", "std error", "std", "expected"))
    print(f"{'K':>7} {'trials':>8} {'estimator':>9}", *headings)
    samples = {}
    for k in arguments.K:
        trials = arguments.trials or min(100_000, 10**7 // k)
        samples[k] = sample = simulate(k, gap, trials, arguments.seed)
        columns = [sample.mean, sample.std / math.sqrt(trials), sample.std, np.array(compute_expected_bias(k, gap))]
        for estimator, statistics in zip(ESTIMATORS, sigma * np.transpose(columns), strict=True):
            print(f"{k:7} {trials:8} {estimator:>9}", *(f"{value:z{width}.{decimals}f}" for value in statistics))
    if arguments.plot:
        try:
            plot_histograms(samples, sigma, arguments.plot)
        except (ImportError, OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error  # an OSError's text names the temporary file
            print(f"error: cannot write {arguments.plot}: {reason}", file=sys.stderr)
            sys.exit(2)
        print(f"figure: {arguments.plot}")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        run_demo()
        sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError:  # a closed pipe, as after `| head`. Windows reports it as EINVAL
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


if __name__ == "__main__":
    main()
