import errno
import os

import av
import numpy as np
import pygame
import pytest
import torch
from PIL import Image, ImageSequence

from dueling_carracing import Agent
from dueling_toolkit.evaluation.policy import Policy, load_policy
from dueling_toolkit.reporting import video
from dueling_toolkit.tasks.construction import make_cpu_network
from dueling_toolkit.tasks.racing import Racing
from tests.helpers import PRETRAINED_POLICY


def test_gif_plays_in_real_time(shared_run_directory):
    with Image.open(shared_run_directory / "lap.gif") as gif:
        assert {frame.info["duration"] for frame in ImageSequence.Iterator(gif)} == {320}  # 16 frames at 50 per second


def test_gif_frames_match_rendered_frames(tmp_path):
    policy = load_policy(PRETRAINED_POLICY)
    video.write_video(policy, 0, tmp_path / "lap.gif", max_frames=15)
    with Image.open(tmp_path / "lap.gif") as gif:
        frames = zip(ImageSequence.Iterator(gif), video.render_episode(policy, 0), strict=False)
        errors = [np.abs(np.asarray(frame.convert("RGB"), int) - expected.image).mean() for frame, expected in frames]
    assert len(errors) == 15
    assert max(errors) < 4


def test_mp4_plays_in_real_time_in_browsers(tmp_path):
    video.write_video(load_policy(PRETRAINED_POLICY), 0, tmp_path / "new" / "lap.mp4", max_frames=10)
    with av.open(tmp_path / "new" / "lap.mp4") as container:
        stream = container.streams.video[0]
        actual = stream.codec_context.name, stream.codec_context.pix_fmt, stream.average_rate, stream.frames
    assert actual == ("h264", "yuv420p", 12.5, 10)


@pytest.mark.parametrize(("values", "reduce"), [({"advantage": "max"}, torch.amax), ({"dueling": False}, torch.mean)])
def test_panel_shows_state_value(monkeypatch, values, reduce):
    torch.manual_seed(0)
    settings, texts = Racing(**values), []
    policy = Policy(settings, make_cpu_network(settings, Agent))
    monkeypatch.setattr(video.cv2, "putText", lambda _, text, *rest: texts.append(text))
    next(video.render_episode(policy, 0))
    assert texts[1] == f"V(s) {reduce(policy.q_values(settings.make_env('score').reset(seed=0)[0])):.2f}"


def test_watch_without_display_suggests_video(run_cli, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "offscreen")
    pygame.display.quit()
    status, _, stderr = run_cli("--watch", PRETRAINED_POLICY)
    assert (status, stderr) == (2, "error: there is no display for a window; add --video lap.gif\n")


def test_video_on_read_only_disk_names_requested_file(run_cli, monkeypatch):
    def open_read_only(path, *arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system", path)

    monkeypatch.setattr(video, "encode_video", lambda *arguments: b"frames")
    monkeypatch.setattr(os, "open", open_read_only)
    stderr = run_cli("--watch", PRETRAINED_POLICY, "--video", "lap.gif")[2]
    monkeypatch.undo()
    assert stderr == "error: cannot write lap.gif: Read-only file system\n"


def test_use_dummy_display_restores_the_environment(monkeypatch):
    monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)
    with video.use_dummy_display():
        assert os.environ["SDL_VIDEODRIVER"] == "dummy"
    assert "SDL_VIDEODRIVER" not in os.environ
