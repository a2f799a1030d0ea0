import io
import os
import tracemalloc

import gymnasium as gym
import numpy as np
import pygame
import pytest
import torch
from PIL import Image, ImageSequence
from torch import nn

from dueling_carracing import DuelingDQN
from dueling_toolkit.evaluation.policy import Policy, load_policy
from dueling_toolkit.reporting import video
from dueling_toolkit.reporting.gif import write_gif
from dueling_toolkit.reporting.viewer.canvas import Canvas
from dueling_toolkit.reporting.viewer.playback import open_playback
from dueling_toolkit.reporting.viewer.screen import draw_screen
from tests.helpers import PRETRAINED_POLICY, run_python
from tests.reporting.viewer_tasks import SCENE_COLOR, CounterEnv, CounterSettings, make_counter_policy

SCENE_PIXEL = (190, 160)  # in a GIF of one policy


def read_durations(file):
    with Image.open(file) as gif:
        return [frame.info["duration"] for frame in ImageSequence.Iterator(gif)]


def read_scene_color(path):
    video.write_video(make_counter_policy(), 0, path, max_frames=1)
    with Image.open(path) as gif:
        return gif.convert("RGB").getpixel(SCENE_PIXEL)


def draw_texts(sources, size=(640, 360), step_count=0, is_interactive=False):
    """Return the strings on the screen."""
    texts = []
    with open_playback(sources, 0, is_interactive=is_interactive) as playback:
        for _ in range(step_count):
            playback.step_forward()
        canvas = Canvas(pygame.Surface(size, depth=32))
        canvas.render_text = lambda text, *style: texts.append(text) or canvas.render_uncached_text(text, *style)
        draw_screen(canvas, playback, has_key_help=True)
    return set(texts)


def test_run_gif_plays_in_real_time(shared_run_directory):
    assert set(read_durations(shared_run_directory / "lap.gif")[:-1]) == {320}  # 16 frames at 50 per second


@pytest.mark.parametrize("fps", [1, 12.5, 15, 30, 60, 240])
def test_gif_of_two_seconds_lasts_two_seconds(fps):
    file = io.BytesIO()
    write_gif(file, (np.full((2, 2, 4), index % 256, np.uint8) for index in range(int(2 * fps) + 1)), fps)
    *durations, final_duration = read_durations(file)
    assert (sum(durations), final_duration) == (2000, 2000)
    assert min(durations) >= 20


def test_gif_frames_match_rendered_frames(tmp_path):
    policy = load_policy(PRETRAINED_POLICY)
    video.write_video(policy, 0, tmp_path / "lap.gif", max_frames=15)
    with Image.open(tmp_path / "lap.gif") as gif, open_playback([("", policy)], 0) as playback:
        pairs = zip(ImageSequence.Iterator(gif), video.render_frames(playback, gif.size), strict=False)
        errors = [np.abs(np.asarray(frame.convert("RGB"), int) - expected[..., :3]).mean() for frame, expected in pairs]
    assert len(errors) == 15
    assert max(errors) < 1


def test_gif_writer_does_not_keep_frames(tmp_path):
    rng = np.random.default_rng(0)
    frames = (rng.integers(4, size=(100, 100, 4), dtype=np.uint8) * 64 for _ in range(200))  # 8 MB
    tracemalloc.start()
    with open(tmp_path / "noise.gif", "wb") as file:
        write_gif(file, frames, 10)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < (tmp_path / "noise.gif").stat().st_size / 2


def test_mp4_of_two_policies_plays_in_real_time_in_browsers(tmp_path):
    import av

    policies = [("a", make_counter_policy(fps=12.5)), ("b", make_counter_policy(fps=12.5, length=6))]
    video.write_videos(policies, 0, tmp_path / "new" / "lap.mp4")
    with av.open(tmp_path / "new" / "lap.mp4") as container:
        stream = container.streams.video[0]
        actual = stream.codec_context.name, stream.codec_context.pix_fmt, stream.average_rate, stream.frames
    assert actual == ("h264", "yuv420p", 12.5, 7)


@pytest.mark.slow
def test_gif_does_not_import_pyav(tmp_path):
    code = "import sys, dueling_carracing; dueling_carracing.main(); assert 'av' not in sys.modules"
    run_python("-c", code, "--watch", PRETRAINED_POLICY, "--video", tmp_path / "lap.gif")
    assert (tmp_path / "lap.gif").exists()


@pytest.mark.parametrize(
    ("pixel", "expected"),
    [
        ([1.0, 0.2, 0.0], SCENE_COLOR),
        ([255.0, 51.0, 0.0], SCENE_COLOR),
        ([255, 51, 0, 255], SCENE_COLOR),
        (0.2, (51, 51, 51)),
    ],
)
def test_video_shows_any_pixel_format(monkeypatch, tmp_path, pixel, expected):
    monkeypatch.setattr(CounterEnv, "render", lambda _: np.array([[pixel] * 30] * 20))
    assert read_scene_color(tmp_path / "lap.gif") == expected


@pytest.mark.parametrize("driver", [None, "dummy"])
def test_video_shows_scene_that_the_dummy_driver_disables(monkeypatch, tmp_path, driver):
    def render_like_highway_env(_):
        pygame.display.init()
        assert pygame.display.get_driver() == "dummy"
        return np.full((20, 30, 3), 0 if os.environ.get("SDL_VIDEODRIVER") == "dummy" else SCENE_COLOR, np.uint8)

    pygame.display.quit()
    monkeypatch.setattr(CounterEnv, "render", render_like_highway_env)
    monkeypatch.setenv("SDL_VIDEODRIVER", driver) if driver else monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)
    assert read_scene_color(tmp_path / "lap.gif") == SCENE_COLOR
    assert (os.environ.get("SDL_VIDEODRIVER"), pygame.display.get_init()) == (driver, False)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("render_mode", None),
        ("render", lambda _: None),
        ("render", lambda _: "text"),
        ("render", lambda _: [[1], [1, 2]]),
        ("render", lambda env: np.ones((2, 2)) * (1 // (2 - env.count))),  # raises on the third frame
        ("render", gym.Env.render),
    ],
)
def test_failed_render_raises_cannot_render_and_writes_nothing(monkeypatch, tmp_path, name, value):
    monkeypatch.setattr(CounterEnv, name, value)
    with pytest.raises(video.CannotRenderError):
        video.write_video(make_counter_policy(), 0, tmp_path / "lap.gif")
    assert not list(tmp_path.iterdir())


def test_screen_shows_hand_calculated_values():
    network = DuelingDQN((1,), 3, trunk=lambda _: nn.Identity(), hidden=2, advantage="none")
    for parameter in network.parameters():
        nn.init.zeros_(parameter)
    network.value_stream[-1].bias.data = torch.tensor([7.0])
    network.advantage_stream[-1].bias.data = torch.tensor([-1.0, 2.0, 5.0])
    texts = draw_texts([("", Policy(CounterSettings(), network))], is_interactive=True)
    assert {"V(s) 7.00", "max Q 12.00", "+2.00", "+5.00", "your action: action 0, −1.00", "hand over"} <= texts


def test_screen_of_two_policies_shows_each_gap_and_names_the_fallback():
    texts = draw_texts([("exact", make_counter_policy()), ("biased", make_counter_policy(3))], step_count=4)
    assert {"Mean gap, max Q − return: +0.00", "Mean gap, max Q − return: +3.00", "final score 4.0"} <= texts
    assert "Q − mean Q (no value stream)" in texts
    assert not any("V(s)" in text for text in texts)


@pytest.mark.parametrize("size", [(1, 1), (40, 900), (1280, 720)])
@pytest.mark.parametrize("action_count", [1, 2, 100])
def test_screen_of_any_size_names_the_greedy_action(size, action_count):
    policy = make_counter_policy(action_count=action_count)
    assert "action 0" in draw_texts([("путь/" * 99, policy), ("\udcff\0", policy)], size, step_count=1)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--watch", PRETRAINED_POLICY], "there is no display for a window; add --video lap.gif"),
        (["--play"], "there is no display for a window; --play needs one"),
        (["--watch", "a", "b", "c"], "--watch takes one or two policies, not 3"),
    ],
)
def test_command_that_cannot_run_names_the_cause(run_cli, monkeypatch, arguments, expected):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    pygame.display.quit()
    status, _, stderr = run_cli(*arguments)
    assert (status, stderr) == (2, f"error: {expected}\n")


def test_video_in_unwritable_location_names_requested_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"cannot write .*lap\.gif"):
        video.write_video(make_counter_policy(), 0, tmp_path / "file" / "lap.gif", max_frames=1)
