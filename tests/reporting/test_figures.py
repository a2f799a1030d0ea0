from dueling_toolkit.reporting.figures import make_figure, plot_band


def test_plot_band_unordered_rows_gives_mean_and_range():
    _, axes = make_figure(1, 1, 2, 2)
    first = [{"step": 2, "y": 4}, {"step": 0, "y": 0}]
    second = [{"step": 1, "y": 4}, {"step": 2, "y": 8}, {"step": 3, "y": None}]
    plot_band(axes, [first, second], "y")
    assert axes.lines[0].get_xydata().tolist() == [[0, 0], [1, 3], [2, 6]]
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == 8
