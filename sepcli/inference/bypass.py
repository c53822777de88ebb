"""Find the chunks that need no separation: those with no speech, and those with one clean speaker."""

from functools import partial

import numpy as np
import soxr
import torch

from sepcli.checkpoints.format import Model
from sepcli.diarization.config import DiarizationConfig
from sepcli.diarization.frames import compute_frame_powers, get_frame_length
from sepcli.inference.speech_detector import SpeechDetector
from sepcli.inference.threads import InferencePool
from sepcli.models.voiceprint import Voiceprint

WINDOW_SECONDS = 1
NOISE_FLOOR_PERCENTILE = 5
MIN_WINDOW_POWER = 3e-3
"""A window below this fraction of the loudest one's power is a pause, whose overlap logit is meaningless."""


class BypassDetector:
    def __init__(
        self,
        encoder: Model,
        speech_detector: SpeechDetector,
        sample_rate: int,
        pool: InferencePool,
        config: DiarizationConfig,
    ) -> None:
        self._network, self._model_rate = encoder.network.require_interface(Voiceprint), encoder.sample_rate
        self._speech_detector, self._sample_rate, self._pool = speech_detector, sample_rate, pool
        self.config = config

    def can_bypass(self, chunk: np.ndarray) -> bool:
        return self._pool.run_task(partial(self._is_separation_unnecessary, chunk))

    def _is_separation_unnecessary(self, chunk: np.ndarray) -> bool:
        if self._is_clean(chunk):
            return self._has_one_speaker(chunk)
        probabilities = np.hstack(list(self._speech_detector.detect_speech([chunk[None]], self._sample_rate)))
        return probabilities.max() < self.config.bypass_speech_threshold

    def _is_clean(self, chunk: np.ndarray) -> bool:
        powers = compute_frame_powers(chunk, get_frame_length(self._sample_rate))
        noise_floor = np.percentile(powers, NOISE_FLOOR_PERCENTILE)
        return noise_floor <= 10 ** (self.config.bypass_noise_floor_db / 10) * powers.mean()

    def _has_one_speaker(self, chunk: np.ndarray) -> bool:
        """Test adjacent windows, and then the windows across their boundaries."""
        if self._sample_rate != self._model_rate:
            chunk = soxr.resample(chunk, self._sample_rate, self._model_rate, "LQ")
        length = min(WINDOW_SECONDS * self._model_rate, len(chunk))
        starts = np.linspace(0, len(chunk) - length, 2 * -(-len(chunk) // length) - 1).astype(int)
        windows = np.lib.stride_tricks.sliding_window_view(chunk, length)[starts]
        powers = np.square(windows).mean(1)
        is_audible = powers >= MIN_WINDOW_POWER * powers.max()
        embeddings = []
        for phase in (0, 1):
            if len(batch := windows[phase::2][is_audible[phase::2]]):
                with torch.inference_mode():
                    vectors, logits = self._network(torch.from_numpy(batch))
                embeddings.append(vectors.numpy())
                if logits.max() > self.config.bypass_overlap_logit:
                    return False
        vectors = np.vstack(embeddings)
        return (vectors @ vectors.T).min() >= self.config.bypass_similarity
