"""Choose the regions of each frame in which the detector searches for new faces."""

import math
from itertools import product

import numpy as np

from sepcli.video.landmarks import INPUT_SIZE, RotatedSquare

DETECTION_INTERVAL_FRAMES = 5
TILE_INTERVAL_FRAMES = 15
TILE_FRACTION, TILE_OVERLAP = 0.4, 0.15
"""A tile's side relative to the frame's longer side, and the least overlap relative to the tile's side."""
LOST_FACE_FRAMES = 50
"""The region around a lost face is searched for this many frames."""
LOST_FACE_REGION_SCALE = 3.0
SMALL_FACE_FRACTION = 0.12
"""In the whole frame, the detector may miss a box that is smaller than this fraction of the longer side."""


class FaceSearch:
    """The detector's input is small, so tiles and the regions around lost faces add to the whole frame."""

    def __init__(self, width: int, height: int) -> None:
        self._frame_region = RotatedSquare(complex(width, height) / 2, max(width, height))
        side = min(TILE_FRACTION * max(width, height), width, height)
        xs, ys = (
            np.linspace(side / 2, length - side / 2, 1 + math.ceil((length / side - 1) / (1 - TILE_OVERLAP)))
            for length in (width, height)
        )
        has_detail = side >= INPUT_SIZE
        self._tiles = [RotatedSquare(complex(x, y), side) for y, x in product(ys, xs) if has_detail]
        self._lost_boxes: list[tuple[int, RotatedSquare]] = []
        self._loss_index, self._full_search_index = -1, 0

    def add_lost_face(self, frame_index: int, box: RotatedSquare) -> None:
        self._loss_index = frame_index
        if abs(box.x_axis) < SMALL_FACE_FRACTION * abs(self._frame_region.x_axis):
            self._lost_boxes.append((frame_index, box))

    def choose_regions(self, frame_index: int, tracked_boxes: list[RotatedSquare]) -> list[RotatedSquare]:
        is_possible_cut = frame_index == self._loss_index and not tracked_boxes
        is_interval_over = frame_index - self._full_search_index >= TILE_INTERVAL_FRAMES
        if frame_index == 0 or (is_possible_cut and is_interval_over):
            self._full_search_index = frame_index
            return [self._frame_region, *self._tiles]
        self._lost_boxes = [
            (index, box)
            for index, box in self._lost_boxes
            if frame_index - index <= LOST_FACE_FRAMES
            and not any(tracked.is_near_centre(box.centre) for tracked in tracked_boxes)
        ]
        is_detection_frame = frame_index % DETECTION_INTERVAL_FRAMES == 0
        regions = [self._frame_region] if is_detection_frame or frame_index == self._loss_index else []
        if is_detection_frame and self._lost_boxes:
            _, box = self._lost_boxes[frame_index // DETECTION_INTERVAL_FRAMES % len(self._lost_boxes)]
            regions.append(RotatedSquare(box.centre, LOST_FACE_REGION_SCALE * abs(box.x_axis)))
        if self._tiles and frame_index % TILE_INTERVAL_FRAMES == 0:
            regions.append(self._tiles[frame_index // TILE_INTERVAL_FRAMES % len(self._tiles)])
        return regions
