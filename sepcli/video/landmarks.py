"""Detect faces and their 468 landmarks with MediaPipe's face detector and face mesh.

Both networks run in LiteRT, since the `mediapipe` package would need OpenCV and OpenGL.
Image coordinates are complex numbers, x + iy.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from sepcli.errors import make_missing_extra_error

MODEL_DIRECTORY = Path(__file__).with_name("mediapipe")
DETECTOR_FILE = "face_detection_full_range_sparse.tflite"
MESH_FILE = "face_landmark.tflite"
INPUT_SIZE, ANCHOR_STRIDE, BOX_SCALE = 192, 4, 1.5
EYE_CORNER_LANDMARKS = [33, 263]
SAME_FACE_RADIUS = 0.3
"""Relative to a box's side length."""
_STDERR_LOCK, _HAS_LOADED = threading.Lock(), threading.Event()


@dataclass(frozen=True)
class RotatedSquare:
    centre: complex
    x_axis: complex
    """The vector from the left edge to the right edge, which gives the side length and the rotation."""

    def is_near_centre(self, point: complex) -> bool:
        """Whether a face at `point` is the one that this square bounds."""
        return abs(point - self.centre) < SAME_FACE_RADIUS * abs(self.x_axis)

    def crop_image(self, image: Image.Image, size: int) -> Image.Image:
        """Return this region of `image`, upright, as `size` x `size` pixels."""
        if not self.x_axis.imag and self.x_axis.real > 0:
            return self._resize_region(image, size)
        step, radius = self.x_axis / size, (abs(self.x_axis.real) + abs(self.x_axis.imag)) / 2 + 2
        left, top = int(self.centre.real - radius), int(self.centre.imag - radius)
        extent = round(2 * radius + 1)
        reduction = max(int(abs(step)), 1)  # box filtering first prevents aliasing of a large face
        corner = (self.centre - self.x_axis * (0.5 + 0.5j) - complex(left, top)) / reduction
        step /= reduction
        matrix = (step.real, -step.imag, corner.real, step.imag, step.real, corner.imag)
        region = image.crop((left, top, left + extent, top + extent)).reduce(reduction)
        return region.transform((size, size), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)

    def _resize_region(self, image: Image.Image, size: int) -> Image.Image:
        """Without rotation, the filter is separable and the padding need not be filtered."""
        step = self.x_axis.real / size
        corner = np.array([self.centre.real, self.centre.imag]) - self.x_axis.real / 2
        start = np.ceil(-corner / step - 1e-6).clip(0, size).astype(int)
        stop = np.floor((image.size - corner) / step + 1e-6).clip(0, size).astype(int)
        crop = Image.new(image.mode, (size, size))
        if (start < stop).all():
            box = (corner + step * np.array([start, stop])).clip(0, image.size).ravel().tolist()
            resized = image.resize((stop - start).tolist(), Image.Resampling.BILINEAR, box, reducing_gap=1)
            crop.paste(resized, start.tolist())
        return crop


@dataclass(frozen=True)
class FaceMesh:
    image_points: np.ndarray
    """(468,) complex coordinates in the frame."""
    crop_points: np.ndarray
    """(468, 3) coordinates in `crop`, with depth."""
    crop: Image.Image
    """The input of the mesh network."""

    def compute_box(self) -> RotatedSquare:
        """Return the region of interest for this face in the next frame."""
        rotation = np.diff(self.image_points[EYE_CORNER_LANDMARKS])[0]
        rotation /= abs(rotation)
        upright = self.image_points / rotation
        corner = complex(upright.real.min(), upright.imag.min())
        size = complex(upright.real.max(), upright.imag.max()) - corner
        return RotatedSquare((corner + size / 2) * rotation, BOX_SCALE * max(size.real, size.imag) * rotation)


@contextmanager
def _suppress_first_load_stderr() -> Iterator[None]:
    """LiteRT prints a banner on its first load in a process, and has no option to disable it."""
    with _STDERR_LOCK, ExitStack() as stack:
        if not _HAS_LOADED.is_set():
            _HAS_LOADED.set()
            stack.callback(os.close, saved_stderr := os.dup(2))
            stack.callback(os.dup2, saved_stderr, 2)
            os.dup2(stack.enter_context(open(os.devnull, "wb")).fileno(), 2)
        yield


class LiteRtNetwork:
    def __init__(self, file_name: str) -> None:
        try:
            from ai_edge_litert.interpreter import Interpreter
        except ImportError as error:
            raise make_missing_extra_error("video", "face detection") from error
        self.interpreter = Interpreter(
            model_content=(MODEL_DIRECTORY / file_name).read_bytes(), num_threads=1
        )
        with _suppress_first_load_stderr():
            self.interpreter.allocate_tensors()
        self.input_index = self.interpreter.get_input_details()[0]["index"]
        self.output_indices = [output["index"] for output in self.interpreter.get_output_details()]

    def __call__(self, pixels: np.ndarray) -> list[np.ndarray]:
        self.interpreter.set_tensor(self.input_index, pixels[None])
        self.interpreter.invoke()
        return [self.interpreter.get_tensor(index)[0] for index in self.output_indices]


class Landmarker:
    """Not thread-safe."""

    def __init__(self) -> None:
        self._detector, self._mesh_network = LiteRtNetwork(DETECTOR_FILE), LiteRtNetwork(MESH_FILE)
        centres = np.arange(ANCHOR_STRIDE / 2, INPUT_SIZE, ANCHOR_STRIDE)
        self._anchors = (centres + 1j * centres[:, None]).ravel()

    def detect_faces(self, image: Image.Image, region: RotatedSquare) -> list[RotatedSquare]:
        """Return a box for each face in the upright `region`, in descending order of confidence."""
        scale = abs(region.x_axis) / INPUT_SIZE
        pixels = np.asarray(region.crop_image(image, INPUT_SIZE), np.float32) / 127.5 - 1
        regressions, logits = self._detector(pixels)
        boxes: list[RotatedSquare] = []
        for index in sorted(np.flatnonzero(logits > 0), key=lambda index: -logits[index, 0]):
            centre, size, right_eye, left_eye = regressions[index].view(np.complex64)[:4]
            centre = region.centre + scale * (self._anchors[index] + centre - INPUT_SIZE * (0.5 + 0.5j))
            if not any(box.is_near_centre(centre) for box in boxes):
                rotation = np.exp(1j * np.angle(left_eye - right_eye))
                boxes.append(RotatedSquare(centre, BOX_SCALE * scale * max(size.real, size.imag) * rotation))
        return boxes

    def fit_mesh(self, image: Image.Image, box: RotatedSquare) -> FaceMesh | None:
        """Return None if `box` contains no face."""
        crop = box.crop_image(image, INPUT_SIZE)
        points, logit = self._mesh_network(np.asarray(crop, np.float32) / 255)
        if logit.item() < 0:
            return None
        points = points.reshape(-1, 3)
        image_points = box.centre + box.x_axis * (points[:, :2] @ [1, 1j] / INPUT_SIZE - (0.5 + 0.5j))
        return FaceMesh(image_points, points, crop)
