"""Drawing primitives whose sizes scale with the surface."""

import functools
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
import pygame
from pygame import Rect, Surface

type Color = tuple[int, int, int]

REFERENCE_SIZE = (1280, 720)  # at this size, a unit is a pixel
FONT_PATH = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")  # pygame's own lacks γ and arrows
FONT_SIZE, SMALL_FONT_SIZE, LARGE_FONT_SIZE = 21, 18, 30

BACKGROUND, PANEL, GRID = (14, 17, 23), (30, 35, 45), (64, 72, 88)
TEXT, MUTED = (240, 242, 246), (170, 180, 196)
BLUE, ORANGE, GREEN, PINK = (96, 170, 245), (255, 184, 48), (100, 230, 160), (255, 125, 205)


def split_rect(rect: Rect, weights: Sequence[float], gap: int, is_vertical: bool = False) -> list[Rect]:
    """Divide `rect` into columns, or rows, in proportion to `weights`."""
    start, length = (rect.top, rect.height) if is_vertical else (rect.left, rect.width)
    edges = (start + (length + gap) * np.cumsum([0, *weights]) / sum(weights)).round().astype(int).tolist()
    spans = [(first, max(last - first - gap, 1)) for first, last in zip(edges, edges[1:], strict=False)]
    if is_vertical:
        return [Rect(rect.left, top, rect.width, height) for top, height in spans]
    return [Rect(left, rect.top, width, rect.height) for left, width in spans]


class Canvas:
    """Its fonts are invalid after pygame.quit, which closing an environment can call."""

    def __init__(self, surface: Surface) -> None:
        pygame.font.init()
        self.surface = surface
        self.unit = min(surface.get_width() / REFERENCE_SIZE[0], surface.get_height() / REFERENCE_SIZE[1])
        self.get_font = functools.cache(lambda size: pygame.font.Font(FONT_PATH, max(self.convert_to_pixels(size), 4)))
        self.render_text = functools.lru_cache(512)(self.render_uncached_text)

    def convert_to_pixels(self, units: float) -> int:
        """Convert units to at least one pixel."""
        return max(round(units * self.unit), 1)

    def render_uncached_text(self, text: str, color: Color, size: int, max_width: int | None) -> Surface:
        font = self.get_font(size)
        text = "".join(character if character.isprintable() else "?" for character in text)
        while max_width is not None and len(text) > 1 and font.size(text)[0] > max_width:
            text = "…" + text[2:]  # a path's end identifies it
        return font.render(text, True, color)

    def draw_text(
        self,
        text: str,
        color: Color = TEXT,
        size: int = FONT_SIZE,
        max_width: int | None = None,
        **anchor: tuple[float, float],
    ) -> Rect:
        """`anchor` is one attribute of Rect, such as midleft=(x, y). Return the text's rectangle."""
        image = self.render_text(text, color, size, max_width)
        rect = image.get_rect(**anchor)
        self.surface.blit(image, rect)
        return rect

    def draw_panel(self, rect: Rect, title: str) -> Rect:
        """Return the area below the title."""
        pygame.draw.rect(self.surface, PANEL, rect, border_radius=self.convert_to_pixels(8))
        inner = rect.inflate(-self.convert_to_pixels(24), -self.convert_to_pixels(14))
        self.draw_text(title, max_width=inner.width, topleft=inner.topleft)
        return self.shrink_rect(inner, top=32)

    def shrink_rect(self, rect: Rect, left: float = 0, top: float = 0, right: float = 0, bottom: float = 0) -> Rect:
        """Remove margins, given in units."""
        left, top, right, bottom = (round(margin * self.unit) for margin in (left, top, right, bottom))
        width, height = rect.width - left - right, rect.height - top - bottom
        return Rect(rect.left + left, rect.top + top, max(width, 1), max(height, 1))

    def draw_line(self, points: Sequence[tuple[float, float]], color: Color, width: float = 1) -> None:
        if len(points) > 1:
            pygame.draw.lines(self.surface, color, False, points, self.convert_to_pixels(width))

    def draw_image(self, pixels: np.ndarray, rect: Rect, is_smooth: bool) -> Rect:
        """Center RGB `pixels` in `rect`, as large as their aspect ratio allows. Return the image's rectangle."""
        image = pygame.surfarray.make_surface(pixels.swapaxes(0, 1))
        target = image.get_rect().fit(rect)
        resize = pygame.transform.smoothscale if is_smooth else pygame.transform.scale
        self.surface.blit(resize(image, target.size), target)
        return target
