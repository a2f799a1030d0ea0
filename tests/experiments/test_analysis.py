from experiments import analysis


def make_validations(step_biases):
    return [{"step": step, "predicted_q": 10 + bias, "actual_return": 10} for step, bias in step_biases.items()]


def test_compute_bias_averages_the_second_half():
    assert analysis.compute_bias(make_validations({11: 100, 21: 100, 31: 1, 40: 2})) == 1.5


def test_compute_curve_area_weights_each_score_by_its_interval():
    rows = [{"step": step, "validation_score": score} for step, score in ((10, 100), (40, 500))]
    assert analysis.compute_curve_area(rows) == 400


def test_print_comparison_three_seeds_uses_students_t_and_welchs_interval(capsys):
    variants = {
        label: [make_validations({10: bias}) for bias in biases]
        for label, biases in (("a", (1, 2, 3)), ("b", (5, 5, 5)))
    }
    analysis.print_comparison(variants, [analysis.BIAS], [("b", "a")])
    cells = [line.split("|")[2].strip() for line in capsys.readouterr().out.splitlines()[2:5]]
    # t(2 degrees of freedom) is 4.303, and the standard error is 1 / sqrt(3).
    assert cells == ["2.0 (-0.5 to 4.5)", "5.0 (5.0 to 5.0)", "+3.0 (+0.5 to +5.5)"]


def test_format_overestimation_count_counts_positive_biases():
    assert analysis.format_overestimation_count([make_validations({10: bias}) for bias in (-1, 0, 2)]) == "1 of 3"
