from dueling_toolkit.tasks.racing import Racing
from experiments import hidden_bias, study
from tests.documented_tables import find_mismatched_rows


def find_differences(settings, base):
    base_values = base.to_dict()
    return {name: value for name, value in settings.to_dict().items() if value != base_values[name]}


def test_slow_sync_variant_changes_only_the_target_sync_period():
    variants = study.make_textbook_variants(hidden_bias.TEXTBOOK_VARIANTS, 1000)
    differences = find_differences(variants["5x target sync period"].settings, variants["DQN"].settings)
    assert differences == {"target_network_frequency": 3200}


def test_course_variant_keeps_the_courses_learner():
    settings = hidden_bias.make_course_variants()["course settings, Dueling Double"]
    differences = find_differences(settings, Racing.create("course"))
    assert differences.keys() == {"renderer", "num_envs", "eval_episodes", "eval_freq"}


def test_redraw_compares_each_change_with_dqn(run_redraw, write_biases):
    write_biases("hidden_bias", {label: [5 if label == "DQN" else 2] for label in hidden_bias.TEXTBOOK_VARIANTS})
    differences = [line.split("|")[2].strip() for line in run_redraw(hidden_bias) if "minus DQN" in line]
    assert differences == ["-3.0"] * len(hidden_bias.OVERRIDES_BY_LABEL)


def test_redraw_stored_data_prints_the_documented_table(run_redraw):
    assert find_mismatched_rows(hidden_bias.__name__, run_redraw(hidden_bias)) == []
