"""The two charts: the advantages in one state, and the values and the return over the episode."""

import math
from collections.abc import Sequence

import numpy as np
import pygame
from matplotlib.ticker import MaxNLocator
from pygame import Rect

from dueling_toolkit.reporting.viewer.canvas import (
    BLUE,
    FONT_SIZE,
    GREEN,
    GRID,
    MUTED,
    ORANGE,
    PINK,
    SMALL_FONT_SIZE,
    TEXT,
    Canvas,
)
from dueling_toolkit.reporting.viewer.recording import Curves, Prediction

OVERESTIMATE_COLOR, UNDERESTIMATE_COLOR = (140, 58, 58), (48, 84, 96)
MIN_LABEL_SIZE = 13
MIN_AXIS_STEPS, STEP_AXIS_INCREMENT = 25, 250
ADVANTAGE_AXIS_STEPS = 25  # the axis covers this many recent steps, so that it rarely changes


def format_number(value: float, sign: str = "") -> str:
    """Use two decimal places in the usual range, so that the text keeps its width from step to step."""
    if math.isnan(value):
        return "–"
    precision = ".2f" if 0.01 <= abs(value) < 1000 or not value else ".2g" if abs(value) < 1 else ".4g"
    return f"{value:{sign}z{precision}}".replace("-", "−")


def compute_ticks(low: float, high: float, interval_count: int) -> list[float]:
    """Return round values that span `low` to `high`."""
    return np.asarray(MaxNLocator(interval_count, steps=[1, 2, 5, 10]).tick_values(low, high)).tolist()


def compute_value_range(all_curves: Sequence[Curves]) -> tuple[float, float]:
    """Return one axis for all policies, so that their gaps are comparable. It includes 0."""
    values = np.concatenate([[0], *(line for item in all_curves for line in (item.values, item.max_q, item.returns))])
    ticks = compute_ticks(np.nanmin(values), np.nanmax(values), 20) if np.nan_to_num(values).any() else [0, 1]
    return ticks[0], ticks[-1]


def compute_step_range(steps: np.ndarray) -> tuple[float, float]:
    step_count = steps[-1] - steps[0]
    if step_count <= MIN_AXIS_STEPS:
        return steps[0], steps[0] + MIN_AXIS_STEPS
    return steps[0], steps[0] + STEP_AXIS_INCREMENT * math.ceil(step_count / STEP_AXIS_INCREMENT)


def compute_advantage_limit(curves: Curves, step: int) -> float:
    is_recent = (curves.steps <= step) & (curves.steps > step - ADVANTAGE_AXIS_STEPS)
    sizes = curves.advantage_sizes[is_recent]
    return compute_ticks(0, max(np.percentile(sizes, 75), sizes[-1]) or 1, 2)[-1]


def draw_advantages(
    canvas: Canvas, rect: Rect, prediction: Prediction, names: Sequence[str], limit: float, human_action: int | None
) -> None:
    """Draw a bar per action. If the names do not fit, name only the user's action, or else the greedy one."""
    title = "Advantage A(s, a) = Q − V" if prediction.has_value_stream else "Q − mean Q (no value stream)"
    area = canvas.shrink_rect(canvas.draw_panel(rect, title), bottom=24)
    advantages, greedy_action = prediction.advantages.tolist(), int(prediction.q.argmax())
    named_action = greedy_action if human_action is None else human_action
    if human_action is not None:
        text = f"your action: {names[human_action]}, {format_number(advantages[human_action], '+')}"
        canvas.draw_text(text, PINK, max_width=area.width, topleft=area.topleft)
        area = canvas.shrink_rect(area, top=30)
    row_height = area.height / len(names)
    label_size = min(int(row_height / canvas.unit), FONT_SIZE)
    has_all_labels = label_size >= MIN_LABEL_SIZE
    label_size = label_size if has_all_labels else SMALL_FONT_SIZE
    name_width = min(max(canvas.get_font(label_size).size(name)[0] for name in names), area.width // 2)
    plot = canvas.shrink_rect(area, left=name_width / canvas.unit + 12, right=4.6 * label_size)
    for fraction in (-1, 0, 1):
        x = plot.centerx + fraction * plot.width // 2
        canvas.draw_line([(x, plot.top), (x, plot.bottom)], GRID)
        label = f"{fraction * limit:+g}".replace("-", "−") if fraction else "0"
        canvas.draw_text(label, MUTED, SMALL_FONT_SIZE, midtop=(x, plot.bottom + canvas.convert_to_pixels(3)))
    for action, advantage in enumerate(advantages):
        y = plot.top + (action + 0.5) * row_height
        color = PINK if action == human_action else ORANGE if action == greedy_action else BLUE
        length, thickness = (
            advantage / limit * plot.width / 2,
            max(min(0.7 * row_height, canvas.convert_to_pixels(40)), 1),
        )
        canvas.surface.fill(color, (plot.centerx + min(length, 0), y - thickness / 2, abs(length) + 1, thickness))
        if has_all_labels or action == named_action:
            text_color = TEXT if color == BLUE else color
            canvas.draw_text(names[action], text_color, label_size, name_width, midleft=(area.left, y))
            canvas.draw_text(format_number(advantage, "+"), text_color, label_size, midright=(area.right, y))
    canvas.draw_line([plot.midtop, plot.midbottom], TEXT, 2)


def draw_axes(canvas: Canvas, area: Rect, step_range: tuple[float, float], value_range: tuple[float, float]) -> Rect:
    """Return the rectangle inside the axes."""
    ticks = [tick for tick in compute_ticks(*value_range, 5) if value_range[0] <= tick <= value_range[1]]
    labels = [f"{tick:zg}".replace("-", "−") for tick in ticks]
    label_width = max(canvas.get_font(SMALL_FONT_SIZE).size(label)[0] for label in labels)
    plot = canvas.shrink_rect(area, left=label_width / canvas.unit + 8, top=10, right=4, bottom=26)
    for label, y in zip(labels, np.interp(ticks, value_range, (plot.bottom, plot.top)).tolist(), strict=True):
        canvas.draw_line([(plot.left, y), (plot.right, y)], GRID)
        canvas.draw_text(label, MUTED, SMALL_FONT_SIZE, midright=(plot.left - canvas.convert_to_pixels(8), y))
    top = plot.bottom + canvas.convert_to_pixels(5)
    canvas.draw_text(f"{step_range[0]:.0f}", MUTED, SMALL_FONT_SIZE, topleft=(plot.left, top))
    canvas.draw_text("step", MUTED, SMALL_FONT_SIZE, midtop=(plot.centerx, top))
    canvas.draw_text(f"{step_range[1]:.0f}", MUTED, SMALL_FONT_SIZE, topright=(plot.right, top))
    return plot


def draw_gap(canvas: Canvas, x: np.ndarray, predicted_y: np.ndarray, return_y: np.ndarray) -> None:
    """Shade between the two curves, whose coordinates are pixels. The known returns are a prefix."""
    if known_count := np.isfinite(return_y).sum():
        columns = np.arange(x[0], x[known_count - 1])
        bounds = (np.interp(columns, x[:known_count], y[:known_count]).tolist() for y in (predicted_y, return_y))
        for column, predicted, actual in zip(columns.tolist(), *bounds, strict=True):
            color = OVERESTIMATE_COLOR if predicted < actual else UNDERESTIMATE_COLOR
            canvas.surface.fill(color, (column, min(predicted, actual), 1, abs(predicted - actual)))


def draw_curves(
    canvas: Canvas,
    rect: Rect,
    curves: Curves,
    step: int,
    value_name: str,
    gamma: float,
    value_range: tuple[float, float],
) -> None:
    gaps = (curves.max_q - curves.returns)[np.isfinite(curves.returns)]
    mean_gap = format_number(gaps.mean() if len(gaps) else math.nan, "+")
    area = canvas.draw_panel(rect, f"Mean gap, max Q − return: {mean_gap}")
    lines = [
        (value_name, curves.values, BLUE),
        ("max Q", curves.max_q, ORANGE),
        (f"return (γ {gamma:g})", curves.returns, GREEN),
    ]
    for (name, values, color), fraction in zip(lines, (0, 0.3, 0.58), strict=True):
        text = f"{name} {format_number(values[step - int(curves.steps[0])])}"
        canvas.draw_text(
            text, color, topleft=(area.left + fraction * area.width, area.top - canvas.convert_to_pixels(3))
        )
    step_range = compute_step_range(curves.steps)
    plot = draw_axes(canvas, canvas.shrink_rect(area, top=26), step_range, value_range)

    def convert_values(values: np.ndarray) -> np.ndarray:
        return np.interp(values, value_range, (plot.bottom, plot.top))

    x = np.interp(curves.steps, step_range, (plot.left, plot.right))
    draw_gap(canvas, x, convert_values(curves.max_q), convert_values(curves.returns))
    for _, values, color in lines:
        points = np.column_stack([x, convert_values(values)])[np.isfinite(values)]
        canvas.draw_line(points.tolist(), color, 3)
    cursor_x = x[step - int(curves.steps[0])]
    pygame.draw.line(canvas.surface, TEXT, (cursor_x, plot.top), (cursor_x, plot.bottom), canvas.convert_to_pixels(2))
