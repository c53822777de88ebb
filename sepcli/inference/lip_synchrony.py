"""Measure how each face's lips move with each stream of each segment.

S streams, V video frames, O offsets.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from sepcli.diarization.activity import SpeechActivity
from sepcli.diarization.frames import FRAME_SECONDS, compute_moving_sum
from sepcli.diarization.lip_evidence import MAX_OFFSET_FRAMES, OFFSETS, LipMeasurements
from sepcli.dsp.blocks import BlockReader, pad_or_trim
from sepcli.inference.optimize import OptimizedNetwork
from sepcli.inference.threads import InferencePool
from sepcli.models.audio_visual import FFT_SIZE, SAMPLES_PER_VIDEO_FRAME, AudioVisual
from sepcli.models.lips import MOVING_AVERAGE_FRAMES, SPECTRA_PER_FRAME
from sepcli.video.faces import Faces, VisualFeatures
from sepcli.video.features import compute_mouth_darkness, compute_mouth_opening
from sepcli.video.frames import FPS

MIN_BATCH_FRAMES, BATCH_FRAME_MULTIPLE = 80, 16
"""The networks run on batches of consecutive segments. Padding them makes shapes repeat."""
SPEECH_MARGIN_FRAMES = 4
"""The mouth's closing and opening around speech are evidence too."""
FORMANT_BAND_HZ = (500, 3100)
"""The level in this band follows the mouth's opening."""
FORMANT_BINS = slice(
    *(frequency * FFT_SIZE // (FPS * SAMPLES_PER_VIDEO_FRAME) for frequency in FORMANT_BAND_HZ)
)
ENVELOPE_FLOOR = 0.05
CUE_COUNT = 3


class Batch(NamedTuple):
    first_segment: int
    boundaries: np.ndarray
    """The video frames at which the segments start, and the last ends, from the start of the batch."""
    samples: np.ndarray
    """(1 + S, samples): the mixture and the streams."""
    is_speech: np.ndarray
    """(S, V)"""
    features: dict[int, VisualFeatures]
    """Of each visible face, with `MAX_OFFSET_FRAMES` more on each side."""


type Row = tuple[int, int, np.ndarray, np.ndarray, np.ndarray]
"""One entry of each field of `LipMeasurements`."""


@dataclass(frozen=True)
class LipSynchronyMeter:
    optimized: OptimizedNetwork[AudioVisual]
    pool: InferencePool

    def measure_lips(
        self, blocks: Iterable[np.ndarray], activity: SpeechActivity, faces: Faces, offset: int
    ) -> LipMeasurements:
        """`blocks` are (1 + S, samples): the mixture, and the streams that `activity` describes.

        `OFFSETS` are relative to `offset`.
        """
        rows: list[Row] = []
        pending: deque[Future[list[Row]]] = deque()
        for batch in _read_batches(blocks, activity, faces, offset):
            pending.append(self.pool.submit(self._measure_batch, batch))
            if len(pending) > self.pool.worker_count:
                rows += pending.popleft().result()
        rows += [row for future in pending for row in future.result()]
        segments, face_indices, seconds, motion, correlations = zip(*rows, strict=True) if rows else [()] * 5
        stream_count = len(activity.is_speech)
        return LipMeasurements(
            np.array(segments, int),
            np.array(face_indices, int),
            np.reshape(seconds, (-1, stream_count)),
            np.reshape(motion, (-1, stream_count)),
            np.reshape(correlations, (-1, stream_count, len(OFFSETS), CUE_COUNT)),
        )

    def _measure_batch(self, batch: Batch) -> list[Row]:
        is_near_speech = compute_moving_sum(batch.is_speech, SPEECH_MARGIN_FRAMES) > 0
        encodings, silence, envelopes = self._encode_audio(batch.samples)
        audio_cues = (
            _subtract_masked_mean(encodings, is_near_speech),
            *[remove_trend(envelopes)[..., None]] * 2,
        )
        rows = []
        for face_index, features in batch.features.items():
            lips, is_visible = self._encode_lips(features), features.visibility_mask
            lip_cues = (
                _subtract_masked_mean(lips, is_visible),
                remove_trend(compute_mouth_opening(features.outlines), is_visible)[:, None],
                remove_trend(compute_mouth_darkness(features.mouths), is_visible)[:, None],
            )
            # (cues, 3, S, O, V): the products of lips and audio, and the energy of each.
            moments = np.stack([_compute_moments(*cues) for cues in zip(audio_cues, lip_cues, strict=True)])
            mask = is_near_speech[:, None] & _shift_frames(is_visible)
            sums = np.add.reduceat(moments * mask, batch.boundaries[:-1], -1)
            correlations = sums[:, 0] / (np.sqrt(sums[:, 1] * sums[:, 2]) + 1e-9)
            unshifted = slice(MAX_OFFSET_FRAMES, -MAX_OFFSET_FRAMES)
            is_counted = batch.is_speech & is_visible[unshifted]
            frame_counts, motion_sums = (
                np.add.reduceat(is_counted * values, batch.boundaries[:-1], -1)
                for values in (np.float32(1), -lips[unshifted] @ silence)
            )
            rows += [
                (
                    batch.first_segment + index,
                    face_index,
                    frame_counts[:, index] / FPS,
                    motion_sums[:, index] / frame_counts[:, index].clip(1),
                    correlations[..., index].transpose(1, 2, 0).astype(np.float16),
                )
                for index in np.flatnonzero(frame_counts.any(0)).tolist()
            ]
        return rows

    def _encode_audio(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the (S, V, channels) encodings of the streams, that of silence, and (S, V) log envelopes."""
        network, frame_count = self.optimized.network, samples.shape[1] // SAMPLES_PER_VIDEO_FRAME
        with torch.inference_mode(), self.optimized.autocast():
            tensor = torch.from_numpy(samples / np.abs(samples).max()).to(self.optimized.device)
            powers = network.compute_relative_powers(tensor[None, 1:], tensor[:1])[0]
            powers = torch.nn.functional.pad(powers[:, : SPECTRA_PER_FRAME * frame_count], (0, 0, 0, 0, 0, 1))
            encodings = network.matcher.project_audio(network.matcher.encode_audio(powers)).cpu().numpy()
            envelopes = (
                powers[:-1, :, FORMANT_BINS].reshape(len(samples) - 1, frame_count, -1).mean(2).cpu().numpy()
            )
        return encodings[:-1], encodings[-1, frame_count // 2], compute_log_envelope(envelopes)

    def _encode_lips(self, features: VisualFeatures) -> np.ndarray:
        network, device = self.optimized.network, self.optimized.device
        with torch.inference_mode(), self.optimized.autocast():
            lips = network.lips(
                *(torch.from_numpy(np.array(array))[None].to(device) for array in features[:-1])
            )
            return network.matcher.project_lips(lips[0]).cpu().numpy()


def count_moving_mouths(faces: Faces, frame_count: int, min_movement: float) -> int:
    """Return how many mouths move at the same time, on average over the first `frame_count` frames."""
    movements = []
    for face_index in range(len(faces)):
        _, outlines, is_visible, _ = faces.read_features(face_index, 0, frame_count)
        deviations = abs(remove_trend(compute_mouth_opening(outlines), is_visible)) * is_visible
        movements.append(compute_moving_sum(deviations, MOVING_AVERAGE_FRAMES // 2) / MOVING_AVERAGE_FRAMES)
    return int((np.sort(movements, 0).mean(1) > min_movement).sum())


def _read_batches(
    blocks: Iterable[np.ndarray], activity: SpeechActivity, faces: Faces, offset: int
) -> Iterator[Batch]:
    """Yield the batches that have both speech and a visible face."""
    frames_per_video_frame = 1 / (FRAME_SECONDS * FPS)
    boundaries = np.ceil(np.cumsum([0, *activity.frame_counts]) / frames_per_video_frame - 1e-6).astype(int)
    reader, first = BlockReader(blocks), 0
    while first < len(boundaries) - 1:
        last = min(
            int(np.searchsorted(boundaries, boundaries[first] + MIN_BATCH_FRAMES)), len(boundaries) - 1
        )
        start, frame_count = int(boundaries[first]), int(boundaries[last] - boundaries[first])
        padded_count = frame_count + 1 + -(frame_count + 1) % BATCH_FRAME_MULTIPLE
        length = padded_count * SAMPLES_PER_VIDEO_FRAME
        samples = np.array(pad_or_trim(reader.peek(length), length))
        reader.read(frame_count * SAMPLES_PER_VIDEO_FRAME)
        indices = ((start + np.arange(frame_count)) * frames_per_video_frame).astype(int)
        is_speech = pad_or_trim(activity.is_speech.take(indices, 1, mode="clip"), padded_count)
        if is_speech.any() and (face_indices := faces.find_visible_faces(start - offset, frame_count)):
            features = {
                index: faces.read_features(
                    index, start - offset - MAX_OFFSET_FRAMES, padded_count + 2 * MAX_OFFSET_FRAMES
                )
                for index in face_indices
            }
            yield Batch(first, boundaries[first : last + 1] - start, samples, is_speech, features)
        first = last


def _shift_frames(values: np.ndarray) -> np.ndarray:
    """Map (V + O - 1, ...) to (O, ..., V): for each entry of `OFFSETS`, the frames that match the audio."""
    return sliding_window_view(values, len(values) - len(OFFSETS) + 1, 0)[::-1]


def _compute_moments(audio: np.ndarray, lips: np.ndarray) -> np.ndarray:
    products = np.einsum("svc,ocv->sov", audio, _shift_frames(lips))
    energies = np.square(audio).sum(-1)[:, None], _shift_frames(np.square(lips).sum(-1))
    return np.stack(np.broadcast_arrays(products, *energies))


def _subtract_masked_mean(encodings: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Subtract from (..., V, channels) its mean over the frames in (..., V) `mask`."""
    weights = (mask / mask.sum(-1, keepdims=True).clip(1)).astype(np.float32)
    return encodings - weights[..., None, :] @ encodings


def compute_log_envelope(powers: np.ndarray) -> np.ndarray:
    return np.log(powers / (powers.mean(-1, keepdims=True) + 1e-30) + ENVELOPE_FLOOR)


def remove_trend(values: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    """Subtract from (..., V) its moving average over the frames in `mask`."""
    weights = np.ones_like(values) if mask is None else mask
    sums, counts = (compute_moving_sum(x, MOVING_AVERAGE_FRAMES // 2) for x in (values * weights, weights))
    return values - sums / counts.clip(1)
