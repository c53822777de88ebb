"""The loaded networks and threads that all recordings of one `Separator` share, within one process."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from sepcli.checkpoints import registry
from sepcli.checkpoints.format import Model
from sepcli.diarization.clustering import SpeakerBounds
from sepcli.diarization.config import MAX_SPEAKERS, DiarizationConfig
from sepcli.diarization.overlaps import SecondPassConfig
from sepcli.errors import SepcliError
from sepcli.inference.backends import Backend
from sepcli.inference.backends.chunked import ChunkedBackend
from sepcli.inference.backends.stateful import StatefulBackend
from sepcli.inference.bypass import BypassDetector
from sepcli.inference.device import select_device
from sepcli.inference.embedder import SpeakerEmbedder
from sepcli.inference.enrollment import Enrollment, VoiceSample
from sepcli.inference.layout import TrackLayout
from sepcli.inference.options import Options
from sepcli.inference.second_pass import SecondPass
from sepcli.inference.speech_detector import SpeechDetector
from sepcli.inference.threads import InferencePool, run_isolated
from sepcli.inference.tracking import SpeakerTracker
from sepcli.machine import get_cpu_count, reuse_freed_memory

if TYPE_CHECKING:
    from sepcli.inference.face_diarization import FaceDiarizer


class Engine:
    def __init__(
        self,
        model: Model,
        options: Options,
        layout: TrackLayout,
        stream_count: int,
        voices: Mapping[str, VoiceSample],
        second_pass_model: Model | None = None,
    ) -> None:
        required_rate = model.capabilities.required_sample_rate
        if required_rate not in (None, model.sample_rate):
            raise SepcliError(
                f"model_rate must be {required_rate} Hz for this model, got {model.sample_rate} Hz"
            )
        reuse_freed_memory()
        self.process_id = os.getpid()
        self.options, self.sample_rate, self.stream_count = options, model.sample_rate, stream_count
        self.layout, self.diarization_config = layout, DiarizationConfig()
        self.device = select_device(options.device)
        thread_count = options.threads or get_cpu_count()
        # Short tasks have their own pool, so they do not queue behind the chunks that were read ahead.
        self._task_pool = InferencePool(thread_count, "sepcli-task")
        self._chunk_pool = InferencePool(thread_count if self.device.type == "cpu" else 1, "sepcli-chunk")
        self.speech_detector = run_isolated(lambda: SpeechDetector(self._task_pool))
        encoder = None
        if layout.needs_diarization:
            encoder = run_isolated(lambda: registry.load_model(registry.SPEAKER_ENCODER))
        self.backend = run_isolated(lambda: self._create_backend(model, encoder))
        self.tracker = run_isolated(lambda: self._create_tracker(encoder, voices)) if encoder else None
        self.face_diarizer: FaceDiarizer | None = None
        if layout.needs_diarization and model.capabilities.needs_video:
            self.face_diarizer = run_isolated(lambda: self._create_face_diarizer(model))
        self.second_pass = (
            run_isolated(lambda: self._create_second_pass(second_pass_model)) if second_pass_model else None
        )

    def _create_second_pass(self, model: Model) -> SecondPass:
        """Each window is one chunk, also for a causal model."""
        capabilities = model.capabilities
        runners = {
            count: ChunkedBackend(
                model, self.options, self.device, self._chunk_pool, capabilities.choose_stream_count(count)
            ).runner
            for count in range(2, capabilities.max_stream_count + 1)
        }
        return SecondPass(
            runners, self.sample_rate, model.sample_rate, self.options.chunk, SecondPassConfig()
        )

    def _create_face_diarizer(self, model: Model) -> "FaceDiarizer":
        from sepcli.inference.face_diarization import FaceDiarizer  # imports image libraries

        return FaceDiarizer(model, self.options, self.device, self._chunk_pool, self.diarization_config)

    def _create_backend(self, model: Model, encoder: Model | None) -> Backend:
        if model.capabilities.needs_video:
            from sepcli.inference.backends.audio_visual import AudioVisualBackend  # imports image libraries
            from sepcli.models.audio_visual import AudioVisual

            if self.options.raw:
                return AudioVisualBackend(model, self.options, self.device, self._chunk_pool)
            model = replace(model, network=model.network.require_interface(AudioVisual).first)
        if model.carries_state:
            return StatefulBackend(model, self.options, self.device, self._task_pool)
        bypass = None
        # A GPU separates a chunk faster than the CPU can analyze it.
        if encoder and self.options.precision != "plain" and self.device.type == "cpu":
            bypass = BypassDetector(
                encoder, self.speech_detector, self.sample_rate, self._task_pool, self.diarization_config
            )
        return ChunkedBackend(model, self.options, self.device, self._chunk_pool, self.stream_count, bypass)

    def _create_tracker(self, encoder: Model, voices: Mapping[str, VoiceSample]) -> SpeakerTracker:
        embedder = SpeakerEmbedder(
            encoder, self.sample_rate, self.device, self.options.precision, self._task_pool
        )
        options, min_track_count = self.options, self.layout.min_source_count
        bounds = SpeakerBounds(
            options.speakers or options.min_speakers or 1,
            options.speakers or options.max_speakers or MAX_SPEAKERS,
        )
        enrollment = Enrollment(voices, embedder)
        return SpeakerTracker(
            embedder, self.speech_detector, enrollment, bounds, min_track_count, self.diarization_config
        )
