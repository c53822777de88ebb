"""Which tracks a separation produces, and their names. Importing this module does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from sepcli.diarization.config import MAX_SPEAKERS
from sepcli.errors import UsageError
from sepcli.inference.options import Options
from sepcli.models.capabilities import Capabilities

DEFAULT_TRACK_COUNT = 2


@dataclass(frozen=True)
class SpeakerLayout:
    """One track per speaker, enrolled speakers first."""

    min_source_count: int
    voice_names: tuple[str, ...]
    has_residual: bool
    needs_diarization: bool
    name_prefix = ""
    is_ordered = False

    def get_track_names(self, source_count: int, offscreen_count: int = 0) -> tuple[str, ...]:
        names = (
            *self.voice_names,
            *(f"s{index + 1}" for index in range(len(self.voice_names), source_count)),
        )
        return (*names, "residual") if self.has_residual else names


@dataclass(frozen=True)
class SpeechLayout:
    """One track with all the speech, denoised."""

    has_residual: bool
    min_source_count = 1
    needs_diarization = False
    name_prefix = ""
    is_ordered = False

    def get_track_names(self, source_count: int, offscreen_count: int = 0) -> tuple[str, ...]:
        return ("speech", "noise") if self.has_residual else ("speech",)


@dataclass(frozen=True)
class FaceLayout:
    """One track per face, from left to right, and then one per speaker who is never on screen."""

    face_number: int | None
    """The only face to output, counted from 1."""
    has_residual: bool
    needs_diarization: bool
    min_source_count = 1
    is_ordered = True
    """Track i must be scored against reference i."""

    @property
    def name_prefix(self) -> str:
        """The start of every track's name, if only some of a recording's tracks are produced."""
        return f"face{self.face_number}" if self.face_number else ""

    def get_track_names(self, source_count: int, offscreen_count: int = 0) -> tuple[str, ...]:
        """The last `offscreen_count` of the sources have no face."""
        names = [f"face{index + 1}" for index in range(source_count - offscreen_count)]
        names += [f"offscreen{index + 1}" for index in range(offscreen_count)]
        names = [self.name_prefix] if self.face_number else names
        return (*names, f"{self.name_prefix or 'faces'}-residual") if self.has_residual else tuple(names)


type TrackLayout = SpeakerLayout | SpeechLayout | FaceLayout


def choose_stream_count(model_name: str, capabilities: Capabilities, options: Options) -> int:
    """The number of local streams to run the model with. Diarization maps them to any number of tracks."""
    counts = capabilities.stream_counts
    if not counts:
        raise UsageError(f"{model_name} does not separate or denoise")
    if options.denoise or options.raw or counts == (1,):
        default_count = DEFAULT_TRACK_COUNT if DEFAULT_TRACK_COUNT in counts else counts[-1]
        requested_count = 1 if options.denoise else options.speakers or options.min_speakers or default_count
        if requested_count not in counts:
            raise UsageError(
                f"{model_name} has {' or '.join(map(str, counts))} outputs, expected {requested_count}"
            )
        return requested_count
    return capabilities.choose_stream_count(options.speakers or options.max_speakers or counts[-1])


def create_layout(
    model_name: str,
    capabilities: Capabilities,
    stream_count: int,
    options: Options,
    voice_names: Sequence[str],
) -> TrackLayout:
    """Raises UsageError if the options ask for tracks that the model cannot produce."""
    if capabilities.needs_video:
        if voice_names:
            raise UsageError(f"{model_name} names its tracks by face: it does not take voices")
        if options.raw and (options.speakers or options.min_speakers or options.max_speakers):
            raise UsageError(
                f"speakers, min_speakers and max_speakers cannot be combined with raw for {model_name}"
            )
        return FaceLayout(options.face, options.residual, needs_diarization=not options.raw)
    if options.face:
        raise UsageError(f"face needs the audio-visual model, av, got {model_name}")
    if options.denoise or capabilities.stream_counts == (1,):
        if voice_names:
            raise UsageError(f"voices needs a model with 2 or more outputs, got {model_name} with 1")
        return SpeechLayout(options.residual)
    _check_voice_names(voice_names, options)
    track_count = stream_count if options.raw else options.speakers
    track_count = track_count or max(DEFAULT_TRACK_COUNT, options.min_speakers or 0, len(voice_names))
    return SpeakerLayout(track_count, tuple(voice_names), options.residual, needs_diarization=not options.raw)


def check_second_pass(model_name: str, capabilities: Capabilities, layout: TrackLayout) -> None:
    """Raises UsageError unless `model_name`, which has `capabilities`, can refine the tracks of `layout`."""
    if not (isinstance(layout, SpeakerLayout) and layout.needs_diarization):
        raise UsageError(
            "second_pass needs tracks that are assigned by voice: it cannot be combined with raw, "
            "a denoiser or the audio-visual model"
        )
    if capabilities.needs_video or capabilities.max_stream_count < 2:
        raise UsageError(f"second_pass needs an audio-only model with 2 or more outputs, got {model_name}")


def _check_voice_names(names: Sequence[str], options: Options) -> None:
    numbered_names = {f"s{index + 1}" for index in range(len(names), MAX_SPEAKERS)}
    for name in names:
        if not name or "/" in name:
            raise UsageError(f"a voice's name must be non-empty and contain no slash, got {name!r}")
        if name in numbered_names or (name == "residual" and options.residual):
            raise UsageError(f"two tracks could have the same name: a voice is named {name}")
    if names and options.raw:
        raise UsageError("voices cannot be combined with raw, which skips speaker assignment")
    if len(names) > (max_count := options.speakers or options.max_speakers or MAX_SPEAKERS):
        raise UsageError(f"expected at most one voice per speaker ({max_count}), got {len(names)}")
