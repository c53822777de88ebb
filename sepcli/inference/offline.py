"""The offline pipeline: separate a whole recording, and only then assign its streams to speakers.

downmix -> prepare_model_input -> separate_streams -> tracker.assign_offline
        -> second_pass.compute_corrections -> find_turns -> render_tracks

The first four stages overlap in time, and store their outputs in spools for the others.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from sepcli.audio.channels import SinglePassDownmix, downmix_to_mono
from sepcli.diarization.diagnostics import NO_SPEECH_WARNING, list_speaker_warnings
from sepcli.diarization.frames import SpeechInterval, compute_frame_powers, get_frame_length
from sepcli.diarization.segmentation import find_audible_frames
from sepcli.diarization.speakers import VoiceMatch
from sepcli.diarization.turns import find_turns
from sepcli.dsp.blocks import Blocks, Spool, prefetch_blocks, resize_blocks
from sepcli.inference.recording import Recording
from sepcli.inference.second_pass import Corrections
from sepcli.inference.stages import prepare_model_input, render_tracks, separate_streams
from sepcli.inference.tracking import SpeakerAssignment

if TYPE_CHECKING:
    from sepcli.inference.engine import Engine

OUTPUT_BLOCK_SECONDS = 4
LEVEL_BLOCK_FRAMES = 128


@dataclass(frozen=True)
class StoredStreams:
    """The outputs of the pass over the input."""

    mixture: Spool
    """(samples,) at the input's rate."""
    streams: Spool
    """(1 + streams, samples) at the model's rate: the model's input, then its outputs."""
    assignment: SpeakerAssignment | None
    """None if each stream is a track."""
    track_indices: list[int]
    """The tracks that are written."""
    is_speech: np.ndarray
    """(written tracks, frames)"""
    corrections: Corrections | None = None
    """The second pass's changes to all tracks."""

    def read_tracks(self) -> Blocks:
        if self.assignment is None:
            return (block[1:] for block in self.streams)
        tracks = self.assignment.mix_streams(self.streams)
        tracks = self.corrections.apply_to_tracks(tracks) if self.corrections else tracks
        return (block[self.track_indices] for block in tracks)

    def close(self) -> None:
        self.mixture.close()
        self.streams.close()


@dataclass(frozen=True)
class OfflineResult:
    """A separated recording. It is valid until `recording` is closed."""

    engine: "Engine"
    recording: Recording
    stored: StoredStreams
    gain: float
    speech_intervals: list[list[SpeechInterval]]

    @property
    def sample_rate(self) -> int:
        return self.recording.source.sample_rate

    @property
    def sample_count(self) -> int:
        return self.stored.mixture.length

    @property
    def source_count(self) -> int:
        """The number of tracks that the recording has, of which `face` selects one."""
        if self.recording.face_number is None:
            return len(self.stored.track_indices)
        assignment = self.stored.assignment
        return assignment.track_count if assignment else self.recording.face_count

    @property
    def offscreen_count(self) -> int:
        """How many of those tracks, in a video, belong to no face."""
        return 0 if self.recording.faces is None else self.source_count - self.recording.face_count

    @property
    def track_names(self) -> tuple[str, ...]:
        return self.engine.layout.get_track_names(self.source_count, self.offscreen_count)

    @property
    def voice_matches(self) -> dict[str, VoiceMatch]:
        matches = self.stored.assignment.track_labels.voice_matches if self.stored.assignment else []
        return dict(zip(self.track_names, matches, strict=False))

    @property
    def warnings(self) -> list[str]:
        warnings, assignment = list(self.recording.warnings), self.stored.assignment
        if assignment:
            warnings += assignment.warnings + list_speaker_warnings(assignment.track_labels, self.track_names)
            if not assignment.track_labels.has_speech:
                warnings.append(NO_SPEECH_WARNING)
        if self.offscreen_count and not self.recording.face_count:
            warnings.append("no speaker is on screen, so there is no face track, thumbnail or video")
        return warnings

    def render_blocks(self) -> Blocks:
        """Return (tracks, samples) blocks at the input's rate. Each call starts from the beginning."""
        stored, model_rate, options = self.stored, self.engine.sample_rate, self.engine.options
        tracks = resize_blocks(stored.read_tracks(), OUTPUT_BLOCK_SECONDS * model_rate)
        blocks = prefetch_blocks(
            render_tracks(
                tracks, len(stored.track_indices), iter(stored.mixture), self.sample_rate, model_rate, options
            )
        )
        return blocks if self.gain == 1 else (self.gain * block for block in blocks)

    def measure_powers(self) -> np.ndarray:
        """Return (1 + tracks, frames): the power of the mixture and of each track, in equally long frames."""
        sample_rate = self.engine.sample_rate
        mixture_powers = measure_frame_powers((block[:1] for block in self.stored.streams), sample_rate)
        return np.vstack([mixture_powers, measure_frame_powers(self.stored.read_tracks(), sample_rate)])

    def read_portraits(self) -> list[np.ndarray]:
        """Return an RGB image of each track's face, if the tracks belong to faces."""
        faces = self.recording.faces
        return [faces.read_portrait(index) for index in self.recording.face_indices] if faces else []


def run_offline_pipeline(engine: "Engine", recording: Recording) -> OfflineResult:
    source = recording.source
    downmix = SinglePassDownmix(source, engine.options.channel)
    stored = separate_and_assign(engine, recording, recording.report_progress(downmix.read_blocks()))
    if downmix.gain_correction is None:  # the downmix weights estimated from the start were wrong
        mixture = recording.report_progress(downmix_to_mono(source), stored.mixture.length)
        stored.close()
        stored = separate_and_assign(engine, recording, mixture)
    if engine.second_pass:
        corrections = engine.second_pass.compute_corrections(
            stored.read_tracks(), stored.is_speech, recording
        )
        stored = replace(stored, corrections=corrections)
    if engine.face_diarizer and (assignment := stored.assignment):
        corrections = engine.face_diarizer.compute_corrections(
            assignment.mix_streams(stored.streams), assignment.is_speech, assignment.track_labels, recording
        )
        stored = replace(stored, corrections=corrections)
    frame_seconds = get_frame_length(engine.sample_rate) / engine.sample_rate
    duration = stored.mixture.length / source.sample_rate
    intervals = [
        find_turns(row, frame_seconds, duration, engine.diarization_config) for row in stored.is_speech
    ]
    return OfflineResult(engine, recording, stored, downmix.gain_correction or 1.0, intervals)


def separate_and_assign(engine: "Engine", recording: Recording, mixture: Blocks) -> StoredStreams:
    mixture_spool, stream_spool = recording.create_spool(), recording.create_spool()
    model_input = prepare_model_input(
        mixture_spool.record_blocks(mixture), recording.source.sample_rate, engine.sample_rate, engine.options
    )
    blocks = stream_spool.record_blocks(
        separate_streams(engine.backend, model_input, recording, read_ahead=True)
    )
    if engine.tracker:
        diarizer = engine.face_diarizer
        labeler = diarizer.create_labeler(stream_spool, recording) if diarizer else None
        assignment = engine.tracker.assign_offline(blocks, recording, labeler)
        indices = recording.face_indices if recording.face_number else list(range(assignment.track_count))
        return StoredStreams(mixture_spool, stream_spool, assignment, indices, assignment.is_speech[indices])
    probabilities = np.hstack(list(engine.speech_detector.detect_speech(blocks, engine.sample_rate)))[1:]
    powers, config = measure_frame_powers(stream_spool, engine.sample_rate)[1:], engine.diarization_config
    is_speech = (probabilities[:, : powers.shape[1]] > config.speech_threshold) & find_audible_frames(
        powers, config
    )
    return StoredStreams(mixture_spool, stream_spool, None, list(range(len(powers))), is_speech)


def measure_frame_powers(blocks: Iterable[np.ndarray], sample_rate: int) -> np.ndarray:
    frame_length = get_frame_length(sample_rate)
    blocks = resize_blocks(blocks, LEVEL_BLOCK_FRAMES * frame_length)
    return np.hstack([compute_frame_powers(block, frame_length) for block in blocks])
