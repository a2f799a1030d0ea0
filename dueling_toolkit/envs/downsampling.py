"""The downsampled observation, or glance: a (27, 28) summary of an (84, 84) frame."""

import cv2
import numpy as np

DOWNSAMPLED_SHAPE = (27, 28)
ROAD_ROWS = 24
DASHBOARD_TOP = 74  # the first row of a frame's dashboard
ROAD_CONTRAST = np.interp(np.arange(256), (110, 155), (0, 255)).astype(np.uint8)  # road to 0, any grass to 255
# Dashboard columns for each gauge row: the four wheels; steering; yaw rate. The speed bar (11) flanks the last two.
GAUGE_COLUMNS = np.array(
    [np.repeat([15, 19, 22, 17], 7), *(np.r_[[11] * 4, left : left + 20, [11] * 4] for left in (32, 53))]
)


def layout_gauges(column_sums: np.ndarray) -> np.ndarray:
    """Convert the dashboard's column sums (..., 84) to gauge rows (..., 3, 28).

    The layout is symmetric, so that flipping an observation horizontally gives that of the mirrored world.
    """
    heights = column_sums[..., GAUGE_COLUMNS]
    heights[..., 1:, :] //= 5  # these bars are about five times as bright as the wheels'
    return np.minimum(heights, 255).astype(np.uint8)


def downsample_frames(frames: np.ndarray) -> np.ndarray:
    """Convert frames (..., 84, 84) to (..., 27, 28): ROAD_ROWS rows of the view, then three gauge rows."""
    views = cv2.LUT(frames[..., :72, :].reshape(-1, 84), ROAD_CONTRAST)  # the whole batch as one tall image
    roads = cv2.resize(views, (28, len(views) // 3), interpolation=cv2.INTER_AREA)
    gauges = layout_gauges(frames[..., DASHBOARD_TOP:, :].sum(-2, np.uint16))
    return np.concatenate([roads.reshape(*frames.shape[:-2], ROAD_ROWS, 28), gauges], -2)
