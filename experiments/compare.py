"""DQN, Double, Dueling and Dueling Double on --preset textbook: predicted Q, actual return and score."""

import argparse
from pathlib import Path
from typing import Any

from dueling_toolkit.reporting.figures import make_figure, plot_intervals
from experiments import analysis, common, study

PAIRS = (
    ("Double", "DQN"),
    ("Dueling", "DQN"),
    ("Dueling Double", "DQN"),
    ("Dueling Double", "Double"),
    ("Dueling Double", "Dueling"),
)


def make_score_figure(agents: dict[str, study.Validations]) -> Any:
    figure, (curve_panel, *sample_panels) = make_figure(1, 3, 12, 3.8, width_ratios=(3, 2, 2))
    analysis.plot_scores(curve_panel, agents)
    for axes, statistic in zip(sample_panels, (analysis.CURVE_AREA, analysis.FINAL_SCORE), strict=True):
        samples = {label: statistic.compute_sample(validations) for label, validations in agents.items()}
        plot_intervals(axes, samples, [line.get_color() for line in curve_panel.lines])
        axes.set(title="seeds, mean and 95% interval", xlabel=statistic.name)
    return figure


def make_overestimation_figure(agents: dict[str, study.Validations]) -> Any:
    figure, panels = make_figure(1, len(agents), 12, 3.4, sharey=True)
    for axes, (label, validations) in zip(panels, agents.items(), strict=True):
        analysis.plot_bias(axes, validations, label)
        axes.label_outer()
    panels[0].legend(loc="upper left")
    return figure


def report_results(data_directory: Path, output_directory: Path) -> None:
    agents = study.read_study(data_directory / "compare.csv", study.AGENTS)
    analysis.print_comparison(agents, (analysis.BIAS, analysis.FINAL_SCORE, analysis.CURVE_AREA), PAIRS)
    for label, validations in agents.items():
        print(f"{label} overestimates on {analysis.format_overestimation_count(validations)} seeds")
    common.save_plot(make_score_figure(agents), output_directory / "compare.png")
    common.save_plot(make_overestimation_figure(agents), output_directory / "overestimation.png")


def run_experiment(arguments: argparse.Namespace) -> None:
    if not arguments.redraw:
        variants = study.make_textbook_variants(study.AGENTS, arguments.steps)
        results = study.run_study(variants, range(arguments.seeds), arguments)
        study.write_validations(results, "compare")
    report_results(arguments.redraw or arguments.out, arguments.out)


def main() -> None:
    study.make_parser(__doc__, "compare").run(run_experiment)


if __name__ == "__main__":
    main()
