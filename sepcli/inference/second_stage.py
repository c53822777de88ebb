"""Run the audio-visual network's second stage where two people overlap, as a second pass over their tracks.

The tracks replace the first stage's estimates, and their sum replaces the mixture. No third person's
speech enters, so none is duplicated.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from sepcli.diarization.frames import get_frame_length
from sepcli.diarization.overlaps import OverlapWindow
from sepcli.dsp.blocks import pad_to_multiple
from sepcli.inference.backends.chunk_runner import Inputs
from sepcli.inference.optimize import OptimizedNetwork
from sepcli.inference.second_pass import SecondPass
from sepcli.models.audio_visual import SAMPLES_PER_VIDEO_FRAME, AudioVisual
from sepcli.video.faces import Faces, make_invisible_features

FRAME_MULTIPLE = 25
"""Windows are padded to a multiple of this many video frames, which makes shapes repeat."""


def run_second_stage(
    optimized: OptimizedNetwork[AudioVisual],
    evidence_scale: float,
    mixture: Tensor,
    tracks: Tensor,
    *features: Tensor,
) -> Tensor:
    """`mixture` is the sum of `tracks` at another level."""
    estimates = tracks * (mixture.norm(dim=1) / tracks.sum(1).norm(dim=1))[:, None, None]
    with optimized.autocast():
        outputs = optimized.network.run_second_stage(
            mixture, estimates, *features, evidence_scale=evidence_scale
        )
        return optimized.network.synthesize_waveforms(outputs)


@dataclass(frozen=True)
class SecondStage(SecondPass):
    """Track i belongs to face i. The tracks after the last face's are off-screen speakers."""

    faces: Faces
    offsets: list[int]
    """For each face, the video frames by which the audio is later than the lips."""

    def _separate_windows(
        self, inputs: Iterable[tuple[OverlapWindow, np.ndarray]]
    ) -> Iterator[tuple[OverlapWindow, np.ndarray, np.ndarray]]:
        jobs = (((window, tracks), self._prepare_inputs(window, tracks)) for window, tracks in inputs)
        for (window, tracks), outputs in self.runners[2].run_jobs(jobs, read_ahead=True):
            _, padding = self._locate_window(window)
            yield window, tracks, outputs[0][:, padding : padding + tracks.shape[1]] if outputs else tracks

    def _order_streams(self, first_tracks: np.ndarray, streams: np.ndarray) -> np.ndarray | None:
        return streams

    def _prepare_inputs(self, window: OverlapWindow, tracks: np.ndarray) -> list[Inputs]:
        """Return no input if neither face is visible."""
        start_frame, padding = self._locate_window(window)
        tracks = pad_to_multiple(
            np.pad(tracks, ((0, 0), (padding, 0))), FRAME_MULTIPLE * SAMPLES_PER_VIDEO_FRAME
        )
        frame_count = tracks.shape[1] // SAMPLES_PER_VIDEO_FRAME
        features = [
            self.faces.read_features(index, start_frame - self.offsets[index], frame_count)
            if index < len(self.faces)
            else make_invisible_features(frame_count)
            for index in window.track_indices
        ]
        if not any(face.visibility_mask.any() for face in features):
            return []
        return [(tracks.sum(0), tracks, *map(np.stack, zip(*features, strict=True)))]

    def _locate_window(self, window: OverlapWindow) -> tuple[int, int]:
        """Return the video frame in which `window` starts, and the samples of that frame before it."""
        return divmod(window.start_frame * get_frame_length(self.track_rate), SAMPLES_PER_VIDEO_FRAME)
