import numpy as np

from dueling_carracing import resize_frame
from experiments import pipeline


def test_capture_stages_follow_one_frame_through_the_wrappers():
    frames, skipped, gray, resized, stacked = (stage.observations for stage in pipeline.capture_stages(lambda _: 3, 2))
    np.testing.assert_array_equal(skipped[-1], frames[-1])
    assert not np.array_equal(skipped[-2], frames[-2])
    np.testing.assert_allclose(gray[-1], skipped[-1] @ (0.2125, 0.7154, 0.0721), atol=1)
    np.testing.assert_array_equal(resized[-1], resize_frame(gray[-1]))
    np.testing.assert_array_equal(stacked[-1], [resized[0], *resized])


def test_command_writes_figure_and_prints_each_stage(run_cli, tmp_path):
    status, stdout, stderr = run_cli("--step", 1, "--out", tmp_path, main=pipeline.main)
    assert status == 0, stderr
    assert "| FrameStackObservation | (4, 84, 84)       | 28,224 |" in stdout
    assert (tmp_path / "pipeline.png").exists()
