"""Track faces across consecutive frames."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from sepcli.video.appearance import (
    APPEARANCE_SIZE,
    compute_appearance,
    compute_context_descriptor,
    compute_skin_descriptor,
)
from sepcli.video.config import FaceTrackingConfig
from sepcli.video.face_search import FaceSearch
from sepcli.video.features import MOUTH_SIZE, MouthBoxSmoother, compute_outline
from sepcli.video.landmarks import FaceMesh, Landmarker, RotatedSquare

MAX_VISIBLE_FACES = 9
APPEARANCE_INTERVAL_FRAMES = 8
MOUTH_REDUCTION = 4
MAX_UNCORRECTED_ROLL = 0.15
"""In radians. The mesh network tolerates this roll, and an upright crop takes half the time."""


class FaceFrame(NamedTuple):
    """One face in one frame."""

    mesh: FaceMesh
    mouth: Image.Image
    outline: np.ndarray


@dataclass(eq=False)
class Tracklet:
    """One face in consecutive frames."""

    start: int
    first_box: RotatedSquare
    last_box: RotatedSquare
    frame_count: int = 0
    x_sum: float = 0.0
    appearance_sum: np.ndarray = field(default_factory=lambda: np.zeros(APPEARANCE_SIZE, np.float32))
    appearance_count: int = 0
    record_offsets: "array[int]" = field(default_factory=lambda: array("q"))
    """The offset of each frame's features in the temporary file of `Faces`."""
    portrait_offset: int = -1
    portrait_quality: float = 0.0

    @property
    def end(self) -> int:
        return self.start + self.frame_count


class _ActiveTracklet:
    """The state of a tracklet that has not ended."""

    frame: FaceFrame
    _fitted_mouth: np.ndarray
    _reuse_count: int

    def __init__(self, start: int, mesh: FaceMesh, image: Image.Image, config: FaceTrackingConfig) -> None:
        self._config = config
        self.tracklet = Tracklet(start, mesh.compute_box(), mesh.compute_box())
        self._smoother = MouthBoxSmoother()
        self._set_mesh(mesh, image)
        self._count_frame(image)

    def track_face(self, image: Image.Image, previous_image: Image.Image, landmarker: Landmarker) -> bool:
        """Add `image` to the tracklet, or return False if the face was lost or the shot changed."""
        mouth = self._crop_mouth(image)
        change = np.std(_reduce_mouth(mouth) - self._fitted_mouth) / (self._fitted_mouth.std() + 1)
        if change < self._config.still_mouth_threshold and self._reuse_count < self._config.max_reuse_frames:
            self.frame = self.frame._replace(mouth=mouth)
            self._reuse_count += 1
        else:
            box = self.tracklet.last_box
            if abs(np.angle(box.x_axis)) < MAX_UNCORRECTED_ROLL:
                box = RotatedSquare(box.centre, abs(box.x_axis))
            mesh = landmarker.fit_mesh(image, box)
            if mesh is None or self._is_shot_change(mesh, image, previous_image):
                return False
            self._set_mesh(mesh, image)
        self._count_frame(image)
        return True

    def _is_shot_change(self, mesh: FaceMesh, image: Image.Image, previous_image: Image.Image) -> bool:
        box = self.tracklet.last_box
        contexts = (compute_context_descriptor(box, frame) for frame in (previous_image, image))
        return (
            _compute_distance(*contexts) > self._config.context_change_threshold
            and _compute_distance(*map(compute_skin_descriptor, (mesh, self.frame.mesh)))
            > self._config.skin_change_threshold
        )

    def _set_mesh(self, mesh: FaceMesh, image: Image.Image) -> None:
        self.tracklet.last_box, self._mouth_box = mesh.compute_box(), self._smoother.update_box(mesh)
        self.frame = FaceFrame(mesh, self._crop_mouth(image), compute_outline(mesh))
        self._fitted_mouth, self._reuse_count = _reduce_mouth(self.frame.mouth), 0

    def _crop_mouth(self, image: Image.Image) -> Image.Image:
        return self._mouth_box.crop_image(image, MOUTH_SIZE).convert("L")

    def _count_frame(self, image: Image.Image) -> None:
        if self.tracklet.frame_count % APPEARANCE_INTERVAL_FRAMES == 0:
            self.tracklet.appearance_sum += compute_appearance(self.frame.mesh, image)
            self.tracklet.appearance_count += 1
        self.tracklet.frame_count += 1
        self.tracklet.x_sum += self.tracklet.last_box.centre.real


def track_faces(
    images: Iterable[Image.Image], landmarker: Landmarker, config: FaceTrackingConfig
) -> Iterator[tuple[Image.Image, dict[Tracklet, FaceFrame]]]:
    """Yield each image with its faces. A mesh is fitted in its last box; only new faces need the detector."""
    states: list[_ActiveTracklet] = []
    previous_image = Image.Image()

    def is_tracked(box: RotatedSquare) -> bool:
        boxes = (state.tracklet.last_box for state in states)
        return any(other.is_near_centre(box.centre) or box.is_near_centre(other.centre) for other in boxes)

    for index, image in enumerate(images):
        if index == 0:
            search = FaceSearch(*image.size)
        previous_states, states = states, []
        for state in previous_states:
            box = state.tracklet.last_box
            if not is_tracked(box) and state.track_face(image, previous_image, landmarker):
                states.append(state)
            else:
                search.add_lost_face(index, box)
        for region in search.choose_regions(index, [state.tracklet.last_box for state in states]):
            for box in landmarker.detect_faces(image, region):
                if len(states) == MAX_VISIBLE_FACES or is_tracked(box):
                    continue
                mesh = landmarker.fit_mesh(image, box)
                mesh = mesh and landmarker.fit_mesh(image, mesh.compute_box())  # refines the box
                if mesh and not is_tracked(mesh.compute_box()):
                    states.append(_ActiveTracklet(index, mesh, image, config))
        previous_image = image
        yield image, {state.tracklet: state.frame for state in states}


def _reduce_mouth(mouth: Image.Image) -> np.ndarray:
    return np.asarray(mouth.reduce(MOUTH_REDUCTION), np.float32)


def _compute_distance(descriptor: np.ndarray, other: np.ndarray) -> float:
    return float(np.abs(descriptor - other).mean())
