"""The backend for `raw`: the whole audio-visual network, which takes two faces, on any number of faces."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from sepcli.checkpoints.format import Model
from sepcli.dsp.blocks import Blocks
from sepcli.dsp.chunks import align_to_tail, split_chunks, stitch_chunks
from sepcli.inference.backends.chunk_runner import ChunkRunner, Inputs
from sepcli.inference.optimize import optimize_for_inference
from sepcli.inference.options import Options
from sepcli.inference.recording import Recording
from sepcli.inference.threads import InferencePool
from sepcli.video.faces import Faces, make_invisible_features
from sepcli.video.frames import FPS

NO_FACE = -1
"""The index of a face that is never visible, and so receives the remaining speech."""


class ChunkPlan(NamedTuple):
    face_pairs: list[tuple[int, int]]
    """One pair per run of the network."""
    has_visible_face: bool


class AudioVisualBackend:
    """Chunks start on video frames, which keeps audio and video aligned."""

    def __init__(self, model: Model, options: Options, device: torch.device, pool: InferencePool) -> None:
        optimized = optimize_for_inference(model.network, device, options.precision)
        self.runner = ChunkRunner(optimized, model, 2, device, pool)
        self.samples_per_frame = model.sample_rate // FPS
        chunk_frames, overlap_frames = options.get_chunk_size(FPS)
        self.step_frames = chunk_frames - overlap_frames
        self.chunk_length = chunk_frames * self.samples_per_frame
        self.overlap = overlap_frames * self.samples_per_frame

    def separate(self, mixture: Blocks, recording: Recording, *, read_ahead: bool) -> Blocks:
        """Output one stream per selected face."""
        assert recording.faces is not None
        return self.separate_faces(mixture, recording.faces, recording.face_indices, read_ahead)

    def separate_faces(
        self,
        mixture: Iterable[np.ndarray],
        faces: Faces,
        face_indices: Sequence[int],
        read_ahead: bool = True,
    ) -> Blocks:
        """Return (faces, samples) blocks. In a video with one face, index 1 is the remaining speech."""
        results = self.runner.run_jobs(self._plan_chunks(mixture, faces, face_indices), read_ahead)
        chunks = (tracks[list(face_indices)] for tracks in self._merge_pairs(results, len(faces)))
        return stitch_chunks(chunks, self.overlap, is_ordered=True)

    def _plan_chunks(
        self, mixture: Iterable[np.ndarray], faces: Faces, face_indices: Sequence[int]
    ) -> Iterator[tuple[ChunkPlan, list[Inputs]]]:
        for index, chunk in enumerate(split_chunks(mixture, self.chunk_length, self.overlap)):
            start_frame, frame_count = index * self.step_frames, -(-len(chunk) // self.samples_per_frame)
            features = [faces.read_features(face, start_frame, frame_count) for face in range(len(faces))]
            visible_indices = [face for face in range(len(faces)) if features[face].visibility_mask.any()]
            features.append(make_invisible_features(frame_count))  # at index NO_FACE
            pairs = _pair_faces(len(faces), visible_indices, face_indices)
            inputs = [(chunk, *map(np.stack, zip(features[a], features[b], strict=True))) for a, b in pairs]
            yield ChunkPlan(pairs, bool(visible_indices)), inputs

    def _merge_pairs(self, results: Iterable[tuple[ChunkPlan, list[np.ndarray]]], face_count: int) -> Blocks:
        """Yield (face_count + 1, samples) per chunk. With no visible face, continue the previous order."""
        tail = np.zeros((2, 0))
        for plan, outputs in results:
            if not plan.has_visible_face:
                outputs[0] = align_to_tail(tail, outputs[0])
            tail = outputs[0][:, self.chunk_length - self.overlap :]
            tracks = np.zeros((face_count + 1, outputs[0].shape[1]), np.float32)
            for pair, streams in zip(plan.face_pairs, outputs, strict=True):
                tracks[list(pair)] = streams
            yield tracks


def _pair_faces(
    face_count: int, visible_indices: list[int], selected_indices: Sequence[int]
) -> list[tuple[int, int]]:
    """Up to two faces run together, visible or not. With more visible, each runs paired with `NO_FACE`."""
    candidates = list(range(face_count)) if face_count <= 2 else visible_indices
    if len(candidates) <= 2:
        first, second, *_ = (*candidates, NO_FACE, NO_FACE)
        return [(first, second)]
    return [(face, NO_FACE) for face in selected_indices if face in visible_indices] or [(NO_FACE, NO_FACE)]
