import pytest

from experiments import compare, study


def make_agents(bias):
    """Return one seed per agent, whose predicted Q exceeds its return by `bias`."""
    rows = [{"step": step, "validation_score": 0, "predicted_q": bias, "actual_return": 0} for step in (1, 2)]
    return {label: [rows] for label in study.AGENTS}


@pytest.mark.parametrize("bias", [-5, 5])
def test_overestimation_figure_any_bias_has_only_agent_names_as_titles(bias):
    figure = compare.make_overestimation_figure(make_agents(bias))
    assert [axes.get_title() for axes in figure.axes] == list(study.AGENTS)


def test_score_figure_one_seed_has_a_curve_per_agent():
    curve_panel, *_ = compare.make_score_figure(make_agents(0)).axes
    assert [line.get_label() for line in curve_panel.lines] == list(study.AGENTS)


def test_textbook_variants_cover_all_combinations_of_double_and_dueling():
    variants = study.make_textbook_variants(study.AGENTS, 1000)
    actual = [(settings.double_q, settings.dueling) for settings, _ in variants.values()]
    assert actual == [(False, False), (True, False), (False, True), (True, True)]
