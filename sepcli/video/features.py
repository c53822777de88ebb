"""Features of one face in one frame. The `*_LANDMARKS` lists are indices into the face mesh."""

import numpy as np

from sepcli.video.landmarks import EYE_CORNER_LANDMARKS, FaceMesh, RotatedSquare

MOUTH_SIZE, PORTRAIT_SIZE = 88, 224
"""Side lengths in pixels."""
NOSE_LANDMARKS = [1, 2, 4, 5, 6, 98, 195, 197, 327]
FOREHEAD_LANDMARK, NOSE_BASE_LANDMARK = 10, 2
# fmt: off
RIGHT_LANDMARKS = [
    0, 37, 39, 40, 185, 61, 17, 84, 181, 91, 146, 13, 82, 81, 80, 191, 78, 14, 87, 178, 88, 95, 199, 148,
]
LEFT_LANDMARKS = [
    0, 267, 269, 270, 409, 291, 17, 314, 405, 321, 375, 13,
    312, 311, 310, 415, 308, 14, 317, 402, 318, 324, 199, 377,
]
"""The lips and then two chin points, mirroring `RIGHT_LANDMARKS`."""
# fmt: on
LIP_LANDMARKS = RIGHT_LANDMARKS[:-2] + LEFT_LANDMARKS[:-2]
OUTLINE_SIZE = 2 * len(RIGHT_LANDMARKS)
MOUTH_CENTRE = np.s_[..., 30:62, 28:60]
MOUTH_BOX_SCALE = 1.1
"""The width of a mouth crop, relative to the distance between the outer eye corners."""


def compute_outline(mesh: FaceMesh) -> np.ndarray:
    """Return (OUTLINE_SIZE,): each landmark pair's frontal half width, then its height, in eye distances."""
    points, x_axis = mesh.crop_points, _compute_eye_axis(mesh)
    y_axis = points[NOSE_BASE_LANDMARK] - points[FOREHEAD_LANDMARK]
    y_axis -= x_axis * (y_axis @ x_axis) / (x_axis @ x_axis)
    right, left = (points[side] - points[NOSE_BASE_LANDMARK] for side in (RIGHT_LANDMARKS, LEFT_LANDMARKS))
    widths = (left - right) @ x_axis / np.linalg.norm(x_axis)
    heights = (left + right) @ y_axis / np.linalg.norm(y_axis)
    return np.concatenate([widths, heights]) / (2 * np.linalg.norm(x_axis))


def compute_frontality(mesh: FaceMesh) -> float:
    """Return the cosine of the yaw: 1 for a frontal face, 0 for a profile."""
    x_axis = _compute_eye_axis(mesh)
    return float(np.linalg.norm(x_axis[:2]) / np.linalg.norm(x_axis))


def compute_mouth_opening(outlines: np.ndarray) -> np.ndarray:
    """Map (..., OUTLINE_SIZE) to the distance from the upper lip's inner edge to the lower's outer edge."""
    heights = outlines[..., OUTLINE_SIZE // 2 :]
    return heights[..., RIGHT_LANDMARKS.index(17)] - heights[..., RIGHT_LANDMARKS.index(13)]


def compute_mouth_darkness(mouths: np.ndarray) -> np.ndarray:
    """Map (..., MOUTH_SIZE, MOUTH_SIZE) crops to how much darker the lips' region is than the whole crop."""
    return -mouths[MOUTH_CENTRE].mean((-2, -1), np.float32) / (mouths.mean((-2, -1), np.float32) + 1)


def _compute_eye_axis(mesh: FaceMesh) -> np.ndarray:
    return np.diff(mesh.crop_points[EYE_CORNER_LANDMARKS], axis=0)[0]


class MouthBoxSmoother:
    """An exponentially smoothed mouth box that tracks the head, but not lip motion or landmark jitter."""

    def __init__(self) -> None:
        self._state: np.ndarray | None = None

    def update_box(self, mesh: FaceMesh) -> RotatedSquare:
        points = mesh.image_points
        eye_axis = np.diff(points[EYE_CORNER_LANDMARKS])[0]
        x_axis = MOUTH_BOX_SCALE * eye_axis / max(compute_frontality(mesh), 0.5)
        nose = points[NOSE_LANDMARKS].mean()
        observation = np.array([nose, x_axis, (points[LIP_LANDMARKS].mean() - nose) / x_axis])
        state = observation if self._state is None else self._state
        displacement = abs(nose - state[0]) / abs(x_axis)
        gains = (np.array([0.3, 0.15, 0.05]) + 10 * displacement).clip(max=1)
        self._state = state + (observation - state) * gains
        nose, x_axis, mouth_offset = self._state
        return RotatedSquare(nose + x_axis * mouth_offset, x_axis)
