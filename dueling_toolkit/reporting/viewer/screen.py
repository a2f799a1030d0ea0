"""The whole picture, for the window and for videos: its layout, the scene, the map and the network's input."""

import math
from collections.abc import Sequence

import numpy as np
import pygame
from pygame import Rect

from dueling_toolkit.reporting.viewer import charts
from dueling_toolkit.reporting.viewer.canvas import (
    BACKGROUND,
    BLUE,
    GRID,
    LARGE_FONT_SIZE,
    MUTED,
    ORANGE,
    PANEL,
    PINK,
    SMALL_FONT_SIZE,
    TEXT,
    Canvas,
    split_rect,
)
from dueling_toolkit.reporting.viewer.playback import Playback
from dueling_toolkit.reporting.viewer.recording import Recording

CAR_COLOR = (255, 70, 70)
MAX_INPUT_FRAMES = 4


def draw_map(canvas: Canvas, scene_rect: Rect, track: np.ndarray, position: complex) -> None:
    """Draw in the scene's top right corner."""
    size, margin = 0.36 * scene_rect.height, canvas.convert_to_pixels(6)
    rect = Rect(scene_rect.right - size - margin, scene_rect.top + margin, size, size)
    pygame.draw.rect(canvas.surface, PANEL, rect, border_radius=canvas.convert_to_pixels(8))
    center = complex(track.real.min() + track.real.max(), track.imag.min() + track.imag.max()) / 2
    zoom = 0.84 * size / max(np.ptp(track.real), np.ptp(track.imag))
    points = (np.append(track, [track[0], position]) - center).conj() * zoom + complex(*rect.center)
    *path, car = np.column_stack([points.real, points.imag]).clip(rect.topleft, rect.bottomright).tolist()
    canvas.draw_line(path, MUTED, 3)
    pygame.draw.circle(canvas.surface, TEXT, car, canvas.convert_to_pixels(8))
    pygame.draw.circle(canvas.surface, CAR_COLOR, car, canvas.convert_to_pixels(6))


def draw_vector(canvas: Canvas, area: Rect, vector: np.ndarray) -> None:
    """Draw a bar per entry, with its value if there is room."""
    row_height, limit = area.height / len(vector), max(float(abs(vector).max()), 1)
    has_labels = row_height >= canvas.convert_to_pixels(SMALL_FONT_SIZE)
    plot = canvas.shrink_rect(area, right=88 if has_labels else 0)
    for index, value in enumerate(vector.tolist()):
        y, length = plot.top + (index + 0.5) * row_height, value / limit * plot.width / 2
        bar = (plot.centerx + min(length, 0), y - 0.3 * row_height, abs(length), max(0.6 * row_height, 1))
        canvas.surface.fill(BLUE, bar)
        if has_labels:
            canvas.draw_text(charts.format_number(value), TEXT, SMALL_FONT_SIZE, midright=(area.right, y))
    canvas.draw_line([plot.midtop, plot.midbottom], MUTED)


def draw_inputs(canvas: Canvas, rect: Rect, inputs: np.ndarray) -> None:
    """Draw a vector as bars, and a stack as its latest frames, oldest first."""
    area = canvas.shrink_rect(canvas.draw_panel(rect, "Network input"), bottom=4)
    if inputs.ndim == 1:
        return draw_vector(canvas, area, np.nan_to_num(inputs))
    frames = inputs.reshape(-1, *inputs.shape[-2:])[-MAX_INPUT_FRAMES:]
    if frames.dtype != np.uint8:
        frames = np.interp(frames, (frames.min(), frames.max()), (0, 255)).astype(np.uint8)
    row_count = 2 if len(frames) > 1 and area.width < 2 * area.height else 1
    gap, column_weights = canvas.convert_to_pixels(4), [1] * math.ceil(len(frames) / row_count)
    rows = split_rect(area, [1] * row_count, gap, is_vertical=True)
    cells = [cell for row in rows for cell in split_rect(row, column_weights, gap)]
    for frame, cell in zip(frames, cells, strict=False):
        canvas.draw_image(np.dstack([frame] * 3), cell, is_smooth=False)


def draw_header(canvas: Canvas, rect: Rect, playback: Playback, recording: Recording) -> None:
    snapshot = playback.get_snapshot(recording)
    score = f"{snapshot.score:z.1f}" if abs(snapshot.score) >= 0.1 else f"{snapshot.score:z.2g}"
    is_final = recording.env.is_done and snapshot is recording.latest
    text = f"{'final score' if is_final else 'score'} {score}".replace("-", "−")
    canvas.draw_text(text, ORANGE if is_final else TEXT, LARGE_FONT_SIZE, midleft=rect.midleft)
    position = f"{recording.env.episode_noun} {playback.seed}, step {snapshot.step}"
    position_rect = canvas.draw_text(position, MUTED, SMALL_FONT_SIZE, midright=rect.midright)
    label, color = ("you are in control", PINK) if playback.is_human_in_control else (recording.label, TEXT)
    if playback.is_human_in_control and playback.is_paused and not playback.step:
        label = "press Space to start"
    if len(playback.recordings) > 1:
        canvas.draw_text(label, color, LARGE_FONT_SIZE, rect.width, bottomleft=rect.topleft)
    else:
        max_width = 2 * (position_rect.left - rect.centerx) - canvas.convert_to_pixels(160)
        canvas.draw_text(label, color, LARGE_FONT_SIZE, max_width, center=rect.center)


def layout_panels(rect: Rect, gap: int, is_wide: bool) -> tuple[Rect, Rect, Rect, Rect]:
    """Return the rectangles of the scene, the network's input, the advantages and the curves."""
    if is_wide:
        left, right = split_rect(rect, (1, 1), gap)
        scene, inputs = split_rect(left, (2, 1), gap, is_vertical=True)
        advantages, curves = split_rect(right, (1, 1), gap, is_vertical=True)
    else:
        top, advantages, curves = split_rect(rect, (31, 28, 41), gap, is_vertical=True)
        scene, inputs = split_rect(top, (1, 1), gap)
    return scene, inputs, advantages, curves


def draw_recording(canvas: Canvas, rect: Rect, playback: Playback, recording: Recording) -> None:
    snapshot, is_alone = playback.get_snapshot(recording), len(playback.recordings) == 1
    rect = canvas.shrink_rect(rect, top=0 if is_alone else 34)
    draw_header(canvas, Rect(rect.topleft, (rect.width, canvas.convert_to_pixels(38))), playback, recording)
    scene = body = canvas.shrink_rect(rect, top=44)
    if prediction := snapshot.prediction:
        scene, inputs, advantages, curves = layout_panels(body, canvas.convert_to_pixels(8), is_wide=is_alone)
        draw_inputs(canvas, inputs, snapshot.inputs)
        limit = charts.compute_advantage_limit(recording.curves, snapshot.step)
        human_action = playback.get_human_action(recording)
        charts.draw_advantages(canvas, advantages, prediction, recording.env.action_names, limit, human_action)
        value_range = charts.compute_value_range([item.curves for item in playback.recordings])
        value_name = "V(s)" if prediction.has_value_stream else "mean Q"
        gamma = recording.env.settings.gamma
        charts.draw_curves(canvas, curves, recording.curves, snapshot.step, value_name, gamma, value_range)
    scene = canvas.draw_image(snapshot.scene, scene, is_smooth=min(snapshot.scene.shape[:2]) > scene.height / 3)
    if recording.track is not None:
        draw_map(canvas, scene, recording.track, snapshot.position)


def draw_key_help(canvas: Canvas, rect: Rect, entries: Sequence[tuple[str, str]]) -> None:
    font, padding = canvas.get_font(SMALL_FONT_SIZE), canvas.convert_to_pixels(7)
    widths = [font.size(key + effect)[0] + 4 * padding for key, effect in entries]
    for (key, effect), cell in zip(entries, split_rect(rect, widths, padding), strict=True):
        keycap = Rect(cell.topleft, (font.size(key)[0] + 2 * padding, cell.height))
        pygame.draw.rect(canvas.surface, GRID, keycap, border_radius=padding)
        canvas.draw_text(key, TEXT, SMALL_FONT_SIZE, center=keycap.center)
        canvas.draw_text(effect, MUTED, SMALL_FONT_SIZE, midleft=(keycap.right + padding, cell.centery))


def draw_screen(canvas: Canvas, playback: Playback, has_key_help: bool) -> None:
    canvas.surface.fill(BACKGROUND)
    rect = canvas.shrink_rect(canvas.surface.get_rect(), 12, 8, 12, 10)
    if has_key_help:
        height = canvas.convert_to_pixels(28)
        draw_key_help(canvas, Rect(rect.left, rect.bottom - height, rect.width, height), playback.get_key_help())
        rect = canvas.shrink_rect(rect, bottom=36)
    columns = split_rect(rect, [1] * len(playback.recordings), canvas.convert_to_pixels(24))
    for recording, column in zip(playback.recordings, columns, strict=True):
        draw_recording(canvas, column, playback, recording)
