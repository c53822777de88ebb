"""The Python API, on which every command is built. Only loading a model imports torch."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from sepcli.audio.read import open_audio
from sepcli.audio.source import wrap_array
from sepcli.checkpoints import registry
from sepcli.errors import SepcliError, SetupError, UsageError, prefix_errors
from sepcli.inference.enrollment import VoiceArgument, parse_voice
from sepcli.inference.layout import check_second_pass, choose_stream_count, create_layout
from sepcli.inference.offline import OfflineResult, run_offline_pipeline
from sepcli.inference.online import OnlinePipeline
from sepcli.inference.options import CHUNK_SECONDS, Options, check_max_attenuation
from sepcli.inference.per_channel import PerChannelResult, split_channels_offline
from sepcli.inference.recording import Progress, Recording, ignore_progress
from sepcli.inference.tracks import Tracks
from sepcli.models.capabilities import Capabilities

if TYPE_CHECKING:
    from sepcli.checkpoints.format import Model
    from sepcli.inference.engine import Engine

type Separation = OfflineResult | PerChannelResult


class Separator:
    """Loads a model once, on first use, and separates any number of recordings with it.

    >>> first, second = Separator()("mix.wav")

    The keywords match the flags of `sepcli separate`. A separator may be called from many threads, pickled,
    and used in a forked process.
    """

    def __init__(
        self,
        model: "str | os.PathLike[str] | Model | None" = None,
        *,
        second_pass: "str | os.PathLike[str] | Model | None" = None,
        speakers: int | Literal["auto"] | None = None,
        min_speakers: int | None = None,
        max_speakers: int | None = None,
        denoise: bool = False,
        voices: Mapping[str, VoiceArgument] | Iterable[tuple[str, VoiceArgument]] | None = None,
        face: int | None = None,
        channel: int | None = None,
        raw: bool = False,
        residual: bool = False,
        max_attenuation: float | None = None,
        chunk: float = CHUNK_SECONDS,
        overlap: float | None = None,
        model_rate: int | None = None,
        precision: str = "auto",
        device: str = "auto",
        threads: int | None = None,
    ) -> None:
        self._voices = {name: parse_voice(voice) for name, voice in dict(voices or {}).items()}
        self.options = Options(
            model=os.fspath(model) if isinstance(model, str | os.PathLike) else None,
            second_pass=os.fspath(second_pass) if isinstance(second_pass, str | os.PathLike) else None,
            speakers=None if speakers == "auto" else speakers,
            min_speakers=min_speakers,
            max_speakers=max_speakers,
            denoise=denoise,
            voices=tuple((name, voice) for name, voice in self._voices.items() if isinstance(voice, Path)),
            face=face,
            channel=channel,
            raw=raw,
            residual=residual,
            max_attenuation=max_attenuation,
            chunk=chunk,
            overlap=overlap,
            model_rate=model_rate,
            precision=precision,
            device=device,
            threads=threads,
        )
        self._model: Model | None = None
        self._engine: Engine | None = None
        self._is_in_memory = False
        if model is None or isinstance(model, str | os.PathLike):
            self.location = registry.locate_model(
                registry.choose_model(self.options.model, self.options.speakers, denoise)
            )
            self.name, declared = self.location.name, registry.read_capabilities(self.location)
        else:
            self._model, self.name, declared, self._is_in_memory = model, "the model", None, True
        self.capabilities: Capabilities = declared or self.model.capabilities
        self.stream_count = choose_stream_count(self.name, self.capabilities, self.options)
        self.layout = create_layout(
            self.name, self.capabilities, self.stream_count, self.options, list(self._voices)
        )
        check_max_attenuation(max_attenuation, self.stream_count)
        self.second_pass = None if second_pass is None else Separator(second_pass)
        """Only locates and loads the second pass's model."""
        if self.second_pass:
            check_second_pass(self.second_pass.name, self.second_pass.capabilities, self.layout)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the engine, whose threads cannot be pickled. The copy creates its own on first use."""
        return self.__dict__ | {"_engine": None}

    @property
    def names(self) -> tuple[str, ...]:
        """The track names, as in `mix_s1.wav`, that every recording gets. More speakers or faces add more."""
        return self.layout.get_track_names(self.layout.min_source_count)

    @property
    def model_files(self) -> tuple[Path, ...]:
        """The files of the models that were given by name or path."""
        own_files = () if self._is_in_memory else self.location.files
        return own_files + (self.second_pass.model_files if self.second_pass else ())

    @property
    def model(self) -> "Model":
        from sepcli.inference.threads import run_isolated

        if self._model is None:
            self._model = run_isolated(
                lambda: registry.load_model_files(self.location, self.options.model_rate)
            )
        return self._model

    def load(self) -> "Engine":
        """Load everything now, so that an invalid model or voice sample fails before any work."""
        from sepcli.inference.engine import Engine
        from sepcli.inference.threads import get_setup_lock

        with get_setup_lock():
            if self._engine is None or self._engine.process_id != os.getpid():  # a fork has no threads
                try:
                    second_pass_model = self.second_pass.model if self.second_pass else None
                    self._engine = Engine(
                        self.model,
                        self.options,
                        self.layout,
                        self.stream_count,
                        self._voices,
                        second_pass_model,
                    )
                except SepcliError as error:
                    raise SetupError(str(error)) from error
            return self._engine

    def __call__(self, audio: "str | os.PathLike[str] | np.ndarray", rate: int | None = None) -> Tracks:
        """Separate a file, or an array sampled at `rate`."""
        if isinstance(audio, str | os.PathLike):
            with prefix_errors(os.fspath(audio)), self.open_recording(Path(audio)) as recording:
                if rate not in (None, file_rate := recording.source.sample_rate):
                    raise SepcliError(f"rate must be omitted or match the file's {file_rate} Hz, got {rate}")
                return self._collect_tracks(recording)
        if self.capabilities.needs_video:
            raise UsageError("the audio-visual model needs a video file, got an array")
        if rate is None:
            raise UsageError("an array needs its sample rate: separator(samples, rate=16000)")
        with closing(Recording(wrap_array(np.asarray(audio), rate))) as recording:
            return self._collect_tracks(recording)

    @contextmanager
    def open_recording(
        self,
        file: Path | BufferedIOBase,
        create_scratch_directory: Callable[[], Path | None] = lambda: None,
        progress: Progress = ignore_progress,
    ) -> Iterator[Recording]:
        """Open `file`, load the model, and find the faces if the model needs them."""
        video_path = None
        if self.capabilities.needs_video:
            if not isinstance(file, Path) or (file.exists() and not file.is_file()):
                raise SepcliError(
                    "the audio-visual model reads a video twice, so it needs a file, not a pipe"
                )
            video_path = file
        with open_audio(file) as source:
            self.load()
            pass_count = 2 if video_path or self.second_pass else 1
            if video_path and self.layout.needs_diarization:
                pass_count = 3  # the faces, the first stage and the second stage
            with closing(Recording(source, create_scratch_directory(), progress, pass_count)) as recording:
                if video_path:
                    recording.scan_faces(video_path)
                    recording.face_number = self.options.face
                    recording.check_face_number()
                yield recording

    def separate_offline(self, recording: Recording) -> Separation:
        engine = self.load()
        return split_channels_offline(engine, recording) or run_offline_pipeline(engine, recording)

    def separate_online(self, recording: Recording) -> OnlinePipeline:
        if self.second_pass:
            raise UsageError(
                "second_pass needs the whole recording, so it cannot run from a pipe to standard output; "
                "use a file for either"
            )
        return OnlinePipeline(self.load(), recording)

    def _collect_tracks(self, recording: Recording) -> Tracks:
        result = self.separate_offline(recording)
        return Tracks(
            audio=np.hstack(list(result.render_blocks())),
            rate=result.sample_rate,
            names=result.track_names,
            segments=result.speech_intervals,
            warnings=result.warnings,
            voices=result.voice_matches,
            faces=result.read_portraits(),
        )
