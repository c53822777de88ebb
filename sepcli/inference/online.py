"""The online pipeline, for a pipe: one pass whose output stays a few seconds behind the input.

downmix -> prepare_model_input -> separate_streams -> tracker.assign_online -> render_tracks
"""

from typing import TYPE_CHECKING

from sepcli.audio.channels import downmix_to_mono
from sepcli.diarization.diagnostics import SeparationCheck
from sepcli.dsp.blocks import Blocks, tee_blocks
from sepcli.inference.per_channel import split_channels_online
from sepcli.inference.recording import Recording
from sepcli.inference.stages import prepare_model_input, render_tracks, separate_streams

if TYPE_CHECKING:
    from sepcli.inference.engine import Engine


class OnlinePipeline:
    def __init__(self, engine: "Engine", recording: Recording) -> None:
        self._engine, self._recording, self._check = engine, recording, SeparationCheck()
        self._channel_warnings: list[str] = []

    @property
    def warnings(self) -> list[str]:
        """The warnings about the input that has been read so far."""
        return self._recording.warnings + self._check.warnings + self._channel_warnings

    def render_blocks(self) -> Blocks:
        """Return (tracks, samples) blocks at the input's rate, reading the input on demand. Call it once."""
        engine, recording, options = self._engine, self._recording, self._engine.options
        # The channel count is written before any speaker is known.
        track_count = options.max_speakers or engine.layout.min_source_count
        if per_channel := split_channels_online(engine, recording, track_count):
            tracks, self._channel_warnings = per_channel
            return tracks
        input_rate, model_rate = recording.source.sample_rate, engine.sample_rate
        mixture = recording.report_progress(downmix_to_mono(recording.source, options.channel))
        mixture, delayed_mixture = tee_blocks(mixture)
        model_input = prepare_model_input(mixture, input_rate, model_rate, options)
        blocks = separate_streams(engine.backend, model_input, recording, read_ahead=False)
        if engine.tracker:
            tracks = engine.tracker.assign_online(blocks, recording, track_count, self._check)
        else:
            tracks = (block[1:] for block in blocks)
        return render_tracks(tracks, track_count, delayed_mixture, input_rate, model_rate, options)
