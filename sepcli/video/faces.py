"""The face tracks of a video, ordered left to right, with the model's input features for each."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from sepcli.errors import SepcliError
from sepcli.video.config import FaceTrackingConfig
from sepcli.video.face_linking import FaceTrack, compute_link_scores, link_tracklets
from sepcli.video.face_tracking import FaceFrame, Tracklet, track_faces
from sepcli.video.features import MOUTH_SIZE, OUTLINE_SIZE, PORTRAIT_SIZE, compute_frontality
from sepcli.video.frames import FPS, read_frames
from sepcli.video.landmarks import Landmarker

FRAME_DTYPE = np.dtype([("mouth", np.uint8, (MOUTH_SIZE, MOUTH_SIZE)), ("outline", np.float32, OUTLINE_SIZE)])
PORTRAIT_DTYPE = np.dtype((np.uint8, (PORTRAIT_SIZE, PORTRAIT_SIZE, 3)))
MAX_TRACKS = 64


class VisualFeatures(NamedTuple):
    """The features of one face over a range of frames, as arrays or as tensors."""

    mouths: Any
    """uint8 (frames, MOUTH_SIZE, MOUTH_SIZE)"""
    outlines: Any
    """(frames, OUTLINE_SIZE)"""
    visibility_mask: Any
    """bool (frames,)"""
    portrait: Any
    """uint8 (PORTRAIT_SIZE, PORTRAIT_SIZE, 3)"""


def make_invisible_features(frame_count: int) -> VisualFeatures:
    records = np.zeros(frame_count, FRAME_DTYPE)
    return VisualFeatures(
        records["mouth"], records["outline"], np.zeros(frame_count, bool), np.zeros((), PORTRAIT_DTYPE)
    )


class Faces:
    """Decodes the video once, and stores the crops in an unnamed file so that memory use is constant."""

    def __init__(
        self,
        path: Path,
        temp_directory: Path | None = None,
        on_progress: Callable[[float], None] = lambda seconds: None,
        config: FaceTrackingConfig = FaceTrackingConfig(),  # noqa: B008
    ) -> None:
        self._config = config
        self.warnings: list[str] = []
        self.frame_count = 0
        self._file = tempfile.TemporaryFile(dir=temp_directory)  # noqa: SIM115
        try:
            tracks = link_tracklets(self._scan_video(path, on_progress), config)
            self._tracks = self._linked_tracks = self._select_tracks(tracks)
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._tracks)

    @property
    def visible_seconds(self) -> np.ndarray:
        return np.array([track.frame_count / FPS for track in self._tracks])

    def compute_link_scores(self) -> np.ndarray:
        """Return (faces, faces) log odds that two tracks show one person, or -inf if they co-occur."""
        return compute_link_scores(self._tracks, self._config)

    def merge_tracks(self, groups: Sequence[Sequence[int]]) -> list[int]:
        """Replace the tracks by one per group of indices. Return the group of each new track."""
        tracks = [
            FaceTrack(chain.from_iterable(self._tracks[index].tracklets for index in group))
            for group in groups
        ]
        order = sorted(range(len(tracks)), key=lambda index: tracks[index].mean_x)
        self._tracks = [tracks[index] for index in order]
        return order

    def undo_merge(self) -> None:
        self._tracks = self._linked_tracks

    def find_visible_faces(self, start: int, frame_count: int) -> list[int]:
        return [
            index
            for index, track in enumerate(self._tracks)
            if track.find_tracklets(start, start + frame_count)
        ]

    def read_portrait(self, face_index: int) -> np.ndarray:
        best = max(
            self._tracks[face_index].tracklets,
            key=lambda tracklet: tracklet.portrait_quality * min(tracklet.frame_count, FPS),
        )
        return self._read_record(best.portrait_offset, PORTRAIT_DTYPE)

    def read_features(self, face_index: int, start: int, frame_count: int) -> VisualFeatures:
        features = make_invisible_features(frame_count)
        for tracklet in self._tracks[face_index].find_tracklets(start, start + frame_count):
            for frame_index in range(max(tracklet.start, start), min(tracklet.end, start + frame_count)):
                record = self._read_record(tracklet.record_offsets[frame_index - tracklet.start], FRAME_DTYPE)
                row = frame_index - start
                features.mouths[row], features.outlines[row] = record["mouth"], record["outline"]
                features.visibility_mask[row] = True
        if features.visibility_mask.any():
            return features._replace(portrait=self.read_portrait(face_index))
        return features

    def close(self) -> None:
        self._file.close()

    def _scan_video(self, path: Path, on_progress: Callable[[float], None]) -> list[Tracklet]:
        landmarker, tracklets = Landmarker(), []
        with closing(read_frames(path, self.warnings)) as images:
            for image, face_frames in track_faces(images, landmarker, self._config):
                for tracklet, frame in face_frames.items():
                    if tracklet.frame_count == 1:
                        tracklets.append(tracklet)
                    self._store_features(tracklet, frame, image)
                self.frame_count += 1
                on_progress(1 / FPS)
        return tracklets

    def _store_features(self, tracklet: Tracklet, frame: FaceFrame, image: Image.Image) -> None:
        record = np.array((frame.mouth, frame.outline), FRAME_DTYPE)
        tracklet.record_offsets.append(self._write_record(record))
        quality = compute_frontality(frame.mesh) ** 4 * min(abs(tracklet.last_box.x_axis), PORTRAIT_SIZE)
        if quality > 1.05 * tracklet.portrait_quality:
            portrait = np.asarray(tracklet.last_box.crop_image(image, PORTRAIT_SIZE))
            tracklet.portrait_offset, tracklet.portrait_quality = self._write_record(portrait), quality

    def _select_tracks(self, tracks: list[FaceTrack]) -> list[FaceTrack]:
        min_frame_count = min(self._config.min_track_seconds * FPS, self.frame_count / 2)
        tracks = sorted(
            (track for track in tracks if track.frame_count >= min_frame_count),
            key=lambda track: track.frame_count,
        )
        if not tracks:
            raise SepcliError(
                f"no face was found: expected one in {min_frame_count:g} or more of {self.frame_count} frames"
            )
        if len(tracks) > MAX_TRACKS:
            self.warnings.append(
                f"the video has {len(tracks)} faces; only the {MAX_TRACKS} with the most frames are used"
            )
        return sorted(tracks[-MAX_TRACKS:], key=lambda track: track.mean_x)

    def _write_record(self, record: np.ndarray) -> int:
        offset = self._file.tell()
        self._file.write(record.tobytes())
        return offset

    def _read_record(self, offset: int, dtype: np.dtype) -> Any:
        self._file.seek(offset)
        return np.frombuffer(self._file.read(dtype.itemsize), dtype)[0]
