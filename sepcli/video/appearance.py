"""Appearance descriptors for linking a person's tracklets. This is not face recognition.

An appearance vector has five parts: hair colour, hairline, clothes, the texture around each landmark, and
the scene. Colours are relative to the person's skin and textures are gradients of log intensity, so exposure
and white balance have little effect.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image

from sepcli.video.config import FaceTrackingConfig
from sepcli.video.landmarks import INPUT_SIZE, FaceMesh, RotatedSquare

CONTEXT_SIZE, BUST_SIZE, SCENE_SIZE, TEXTURE_SIZE = 12, 80, 10, 48
"""Side lengths in pixels."""
BUST_SCALE, BUST_SHIFT = 2.5, 0.5
"""The side of the crop with head and shoulders, and its downward shift, relative to the face's box."""
SKIN_REGION, HAIR_REGION, CLOTHES_REGION = np.s_[18:30, 35:45], np.s_[7:15, 32:48], np.s_[46:66, 26:54]
HAIRLINE_BOX, HAIRLINE_GRID = (30, 8, 50, 16), (3, 2)
"""The regions and the box are in pixels of that crop."""
QUANTILES = (0.15, 0.5, 0.85)
ORIENTATION_COUNT, LANDMARK_STRIDE, LANDMARK_COUNT = 8, 6, 468
TEXTURE_BLUR_PIXELS, SKIN_BLUR_PIXELS = 1.5, 8
LANDMARK_INSET = 0.12
"""The fraction by which sampling points move towards the centroid, to avoid the background."""
PART_SIZES = (
    3 * len(QUANTILES),
    3 * HAIRLINE_GRID[0] * HAIRLINE_GRID[1],
    3 * len(QUANTILES),
    ORIENTATION_COUNT * LANDMARK_COUNT // LANDMARK_STRIDE,
    SCENE_SIZE**2,
)
APPEARANCE_SIZE = sum(PART_SIZES)
DISTANCE_FLOOR = 0.3
"""Relative to the neutral distance. It bounds the score of two identical images."""


def compute_appearance(mesh: FaceMesh, image: Image.Image) -> np.ndarray:
    """Return (APPEARANCE_SIZE,). The mean of several is a valid appearance vector."""
    box = mesh.compute_box()
    side = abs(box.x_axis)
    bust = RotatedSquare(box.centre + 1j * BUST_SHIFT * side, BUST_SCALE * side).crop_image(image, BUST_SIZE)
    pixels = np.asarray(bust, np.float32)
    skin_colour = pixels[SKIN_REGION].mean((0, 1)) + 1

    def normalize_colours(colours: np.ndarray) -> np.ndarray:
        return np.log(np.reshape(colours, (-1, 3)) / skin_colour + 0.15)

    scene = _compute_log_pixels(bust.convert("L").reduce(BUST_SIZE // SCENE_SIZE))
    parts = (
        np.quantile(normalize_colours(pixels[HAIR_REGION]), QUANTILES, axis=0),
        normalize_colours(np.asarray(bust.resize(HAIRLINE_GRID, Image.Resampling.BOX, HAIRLINE_BOX))),
        np.quantile(normalize_colours(pixels[CLOTHES_REGION]), QUANTILES, axis=0),
        _compute_texture(mesh),
        scene - scene.mean(),
    )
    return np.concatenate([part.ravel() for part in parts], dtype=np.float32)


class AppearanceMatch(NamedTuple):
    scores: np.ndarray
    """The log odds of the same person."""
    max_distances: np.ndarray
    """The largest of the parts' distances, relative to its neutral value."""
    scene_correlations: np.ndarray


def compare_appearances(
    appearance: np.ndarray, others: np.ndarray, config: FaceTrackingConfig
) -> AppearanceMatch:
    """Compare `appearance` with each row of `others`."""
    part_starts = np.cumsum([0, *PART_SIZES[:-1]])
    distances = (np.add.reduceat(np.abs(others - appearance), part_starts, 1) / PART_SIZES)[:, :-1]
    distances /= config.neutral_distances
    scores = -np.log((distances + DISTANCE_FLOOR) / (1 + DISTANCE_FLOOR)) @ config.appearance_weights
    scene, other_scenes = appearance[part_starts[-1] :], others[:, part_starts[-1] :]
    norms = np.linalg.norm(other_scenes, axis=1) * np.linalg.norm(scene)
    return AppearanceMatch(scores, distances.max(1), other_scenes @ scene / (norms + 1e-9))


def compute_skin_descriptor(mesh: FaceMesh) -> np.ndarray:
    """Return the mean-normalised log colour at each landmark."""
    size = (INPUT_SIZE // 2, INPUT_SIZE // 2)
    blurred = mesh.crop.reduce(SKIN_BLUR_PIXELS).resize(size, Image.Resampling.BILINEAR)
    colours = _sample_at_landmarks(_compute_log_pixels(blurred), mesh)
    return (colours - colours.mean()).ravel()


def compute_context_descriptor(box: RotatedSquare, image: Image.Image) -> np.ndarray:
    """Return the log colours of a thumbnail of `box`, which includes hair and background."""
    return _compute_log_pixels(RotatedSquare(box.centre, abs(box.x_axis)).crop_image(image, CONTEXT_SIZE))


def _compute_texture(mesh: FaceMesh) -> np.ndarray:
    """Return a histogram of gradient orientations around every `LANDMARK_STRIDE`-th landmark."""
    gradients = np.gradient(_compute_log_pixels(mesh.crop.convert("L").reduce(INPUT_SIZE // TEXTURE_SIZE)))
    angles = np.arange(ORIENTATION_COUNT)[:, None, None] * 2 * np.pi / ORIENTATION_COUNT
    responses = np.maximum(gradients[1] * np.cos(angles) + gradients[0] * np.sin(angles), 0)
    indices = np.arange(TEXTURE_SIZE)
    blur = np.exp(-0.5 * ((indices - indices[:, None]) / TEXTURE_BLUR_PIXELS) ** 2)
    blur /= blur.sum(1, keepdims=True)
    histograms = _sample_at_landmarks((blur @ responses @ blur.T).transpose(1, 2, 0), mesh)[::LANDMARK_STRIDE]
    return np.sqrt(histograms / (histograms.sum(1, keepdims=True) + 0.02))


def _sample_at_landmarks(feature_map: np.ndarray, mesh: FaceMesh) -> np.ndarray:
    """`feature_map`, (side, side, channels), covers `mesh.crop`."""
    points = mesh.crop_points[:, :2]
    points = points + LANDMARK_INSET * (points.mean(0) - points)
    columns, rows = (points.clip(0, INPUT_SIZE - 1) * len(feature_map) / INPUT_SIZE).astype(int).T
    return feature_map[rows, columns]


def _compute_log_pixels(image: Image.Image) -> np.ndarray:
    return np.log(np.asarray(image) + np.float32(16))
