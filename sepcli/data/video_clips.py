"""Videos for training. Each is cropped once into a cache file, and read from there as it is needed."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import safetensors.numpy

from sepcli.atomic import write_atomically
from sepcli.data import corpus
from sepcli.data.config import DataConfig
from sepcli.dsp.blocks import pad_or_trim
from sepcli.errors import SepcliError, SetupError, prefix_errors
from sepcli.machine import get_cpu_count
from sepcli.video.faces import Faces, VisualFeatures
from sepcli.video.frames import FPS

CACHE_VERSION = 3
MIN_FRAME_COUNT = 12


class VideoClip:
    def __init__(self, video: Path, sample_rate: int, cache_directory: Path) -> None:
        self.video, self.sample_rate = video, sample_rate
        cache_key = (CACHE_VERSION, sample_rate, str(video.resolve()), video.stat().st_mtime_ns)
        self.path = cache_directory / "faces" / hashlib.sha256(repr(cache_key).encode()).hexdigest()[:24]
        if not self.path.exists():
            self._write_cache()
        with safetensors.safe_open(self.path, "numpy") as file:
            visibility_mask = file.get_tensor("visibility_mask")
        self.face_count, self.frame_count = visibility_mask.shape
        if self.frame_count < MIN_FRAME_COUNT:
            raise SepcliError(
                f"{video}: expected at least {MIN_FRAME_COUNT} frames, found {self.frame_count}"
            )
        self.main_face_index = int(visibility_mask.sum(1).argmax())

    def read_samples(self, start: int, stop: int) -> np.ndarray:
        """The normalized samples of the frames from `start` to `stop`."""
        with safetensors.safe_open(self.path, "numpy") as file:
            return file.get_slice("sound")[start:stop].ravel().astype(np.float32) / corpus.INT16_SCALE

    def read_features(self, face_index: int, start: int, stop: int) -> VisualFeatures:
        with safetensors.safe_open(self.path, "numpy") as file:
            per_frame = (file.get_slice(name)[face_index, start:stop] for name in VisualFeatures._fields[:-1])
            return VisualFeatures._make([*per_frame, file.get_slice("portrait")[face_index]])

    def _write_cache(self) -> None:
        with prefix_errors(self.video), closing(Faces(self.video)) as faces:
            features = [faces.read_features(index, 0, faces.frame_count) for index in range(len(faces))]
        tensors = dict(zip(VisualFeatures._fields, map(np.stack, zip(*features, strict=True)), strict=True))
        samples = pad_or_trim(
            corpus.load_normalized_audio(self.video, self.sample_rate),
            faces.frame_count * self.sample_rate // FPS,
        )
        tensors["sound"] = corpus.quantize_to_int16(samples).reshape(faces.frame_count, -1)
        with write_atomically(self.path) as temp_path:
            safetensors.numpy.save_file(tensors, temp_path)


def get_cache_directory(data: DataConfig) -> Path:
    return Path(data.cache or "runs/cache")


def load_clips(
    videos: Sequence[Path], sample_rate: int, cache_directory: Path
) -> list[VideoClip | SepcliError]:
    """Each video's clip, or the error that loading it raised."""

    def try_load_clip(video: Path) -> VideoClip | SepcliError:
        try:
            return VideoClip(video, sample_rate, cache_directory)
        except SetupError:
            raise
        except SepcliError as error:
            return error

    pool = ThreadPoolExecutor(get_cpu_count())
    try:
        return list(pool.map(try_load_clip, videos))
    finally:
        pool.shutdown(cancel_futures=True)
