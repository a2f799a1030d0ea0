"""A study's table, summary.csv and summary.png."""

from collections.abc import Mapping, Sequence

import numpy as np

from dueling_toolkit.checkpoints.config import read_config
from dueling_toolkit.checkpoints.reader import read_checkpoint
from dueling_toolkit.common.csv_files import CsvRow, write_csv
from dueling_toolkit.evaluation.grading import hash_weights
from dueling_toolkit.evaluation.statistics import compute_confidence_interval, compute_difference_interval
from dueling_toolkit.reporting import tables
from dueling_toolkit.reporting.figures import get_line_styles, make_figure, plot_band, plot_intervals, save_figure
from dueling_toolkit.training.study import Study

type Scores = Mapping[str, Mapping[int, float]]  # by label and seed


def find_confounds(study: Study, scores: Scores) -> dict[str, str]:
    """Return for each variant the inactive settings that only some have, and the variants with identical weights."""
    inactive, weights, notes = {}, {}, {}
    for label, seeds in scores.items():
        directories = {seed: study.get_run_directory(label, seed) for seed in seeds}
        entries = [item for path in directories.values() for item in read_config(path)["inactive"].items()]
        inactive[label] = {f"{name} ran as {entry['effective']} ({entry['reason']})" for name, entry in entries}
        weights[label] = {seed: hash_weights(read_checkpoint(path / "last.pt")) for seed, path in directories.items()}
    for label in scores:
        identical_labels = [
            other for other in scores if other != label and weights[label].items() & weights[other].items()
        ]
        differences = sorted(inactive[label] - set.intersection(*inactive.values()))
        notes[label] = "; ".join(
            differences + [f"trained identical weights to {other}" for other in identical_labels[:3]]
        )
    return notes


def compute_statistics(sample: Sequence[float], first_sample: Sequence[float]) -> dict[str, float]:
    numbers = {"mean": float(np.mean(sample))}
    numbers |= zip(("ci95_low", "ci95_high"), compute_confidence_interval(sample) or (), strict=False)
    if sample is not first_sample:
        numbers["difference"] = float(np.mean(sample) - np.mean(first_sample))
        interval = compute_difference_interval(sample, first_sample) or ()
        numbers |= zip(("difference_ci95_low", "difference_ci95_high"), interval, strict=False)
    return numbers


def plot_study(study: Study, samples: Mapping[str, Sequence[float]]) -> None:
    figure, (curves, finals) = make_figure(1, 2, 13, max(4.2, 1 + 0.45 * len(samples)))
    styles = get_line_styles(len(samples))
    for label, style in zip(samples, styles, strict=True):
        plot_band(curves, study.read_logs(label).values(), "validation_score", **style)
    curves.set(title="mean and range, colored as on the right", ylabel="validation score")
    colors = [style["color"] for style in styles]
    plot_intervals(finals, {label or "all": values for label, values in samples.items()}, colors)
    finals.set(title="seeds, mean and 95% interval", xlabel="score")
    save_figure(figure, study.directory / "summary.png")


def summarize_study(study: Study, grid_values: Mapping[str, CsvRow]) -> None:
    """Report the finished runs. `grid_values` has each label's settings, which become columns of summary.csv."""
    scores = {label: by_seed for label in study.variants if (by_seed := study.read_scores(label))}
    if not scores:
        return
    samples = {label: list(by_seed.values()) for label, by_seed in scores.items()}
    number_format = tables.choose_score_format(np.concatenate(list(samples.values())))
    first_sample, notes = next(iter(samples.values())), find_confounds(study, scores)
    table, rows = [], []
    for label, sample in samples.items():
        numbers = compute_statistics(sample, first_sample) | {
            f"seed_{seed}": score for seed, score in scores[label].items()
        }
        rounded = {name: tables.round_score(number) for name, number in numbers.items()}
        rows.append({"variant": label or "all", **grid_values.get(label, {}), **rounded, "note": notes[label]})
        interval = tables.format_interval(compute_confidence_interval(sample), number_format)
        difference = tables.format_difference_with_ci(sample, first_sample, f"+{number_format}")
        cells = [
            f"{scores[label][seed]:{number_format}}" if seed in scores[label] else "failed" for seed in study.seeds
        ]
        summary = (f"{numbers['mean']:{number_format}}", interval, difference if "difference" in numbers else "")
        table.append((label or "all", *summary, *cells, notes[label]))
    seed_headings = (f"seed {seed}" for seed in study.seeds)
    tables.print_table(("variant", "mean score", "95% interval", "minus the first", *seed_headings, "note"), table)
    columns = ["variant", *next(iter(grid_values.values()), {}), "mean", "ci95_low", "ci95_high"]
    columns += [f"seed_{seed}" for seed in study.seeds]
    columns += ["difference", "difference_ci95_low", "difference_ci95_high", "note"]
    write_csv(study.directory / "summary.csv", rows, columns, for_spreadsheet=True)
    plot_study(study, samples)
    print(f"summary: {study.directory / 'summary.csv'} and {study.directory / 'summary.png'}")
