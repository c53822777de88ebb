"""Find an audio-video offset too large for `lip_synchrony`, such as that of a badly trimmed file."""

from collections.abc import Iterable
from itertools import islice

import numpy as np

from sepcli.diarization.frames import split_frames
from sepcli.dsp.blocks import resize_blocks
from sepcli.inference.lip_synchrony import FORMANT_BAND_HZ, compute_log_envelope, remove_trend
from sepcli.models.audio_visual import SAMPLES_PER_VIDEO_FRAME
from sepcli.video.faces import Faces
from sepcli.video.features import compute_mouth_darkness, compute_mouth_opening
from sepcli.video.frames import FPS

MAX_COARSE_OFFSET_FRAMES, BLOCK_FRAMES = 3 * FPS, 10 * FPS
MAX_BLOCKS = 60
"""A longer video is subsampled."""
OPENING_SCALE, DARKNESS_SCALE = 0.02, 0.03
"""Each cue's typical movement in speech. Larger ones, as from a hand or a profile, are limited to it."""


def find_coarse_offset(mixture: Iterable[np.ndarray], faces: Faces, min_deviations: float) -> int:
    """Return the video frames by which the audio is later than the lips, or 0 with no significant peak."""
    if faces.frame_count < BLOCK_FRAMES:
        return 0
    correlations = np.zeros(2 * MAX_COARSE_OFFSET_FRAMES + 1)
    blocks = enumerate(resize_blocks(mixture, BLOCK_FRAMES * SAMPLES_PER_VIDEO_FRAME))
    for index, block in islice(blocks, 0, None, 1 + faces.frame_count // (MAX_BLOCKS * BLOCK_FRAMES)):
        frames = split_frames(block, SAMPLES_PER_VIDEO_FRAME) * np.hanning(SAMPLES_PER_VIDEO_FRAME)
        spectra = np.fft.rfft(frames)[:, slice(*(frequency // FPS for frequency in FORMANT_BAND_HZ))]
        envelope = remove_trend(compute_log_envelope(np.vecdot(spectra, spectra).real))
        span = index * BLOCK_FRAMES - MAX_COARSE_OFFSET_FRAMES, len(envelope) + 2 * MAX_COARSE_OFFSET_FRAMES
        for face_index in faces.find_visible_faces(*span):
            mouths, outlines, is_visible, _ = faces.read_features(face_index, *span)
            for cue in (
                compute_mouth_opening(outlines) / OPENING_SCALE,
                compute_mouth_darkness(mouths) / DARKNESS_SCALE,
            ):
                correlations += np.correlate(np.tanh(remove_trend(cue, is_visible)) * is_visible, envelope)
    deviation = np.median(np.abs(correlations)) / 0.6745  # robust to the peak and its side lobes
    return (
        MAX_COARSE_OFFSET_FRAMES - int(correlations.argmax())
        if correlations.max() > min_deviations * deviation
        else 0
    )
