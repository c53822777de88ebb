"""One open input of a pipeline, with the resources that last as long as it is open."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sepcli.audio.source import AudioSource
from sepcli.dsp.blocks import Blocks, Spool
from sepcli.errors import SepcliError

if TYPE_CHECKING:
    from sepcli.video.faces import Faces

type Progress = Callable[[float, float], None]
"""Called with the seconds of audio just read, and the fraction of the work that they are (0 if unknown)."""


def ignore_progress(seconds: float, fraction: float) -> None:
    pass


@dataclass
class Recording:
    source: AudioSource
    scratch_directory: Path | None = None
    progress: Progress = ignore_progress
    pass_count: int = 1
    """The number of passes over the input. Each is an equal fraction of the work."""
    faces: "Faces | None" = None
    face_number: int | None = None
    """The only face that gets a track, counted from 1."""
    resources: ExitStack = field(default_factory=ExitStack)

    @property
    def face_count(self) -> int:
        return len(self.faces or ())

    @property
    def face_indices(self) -> list[int]:
        """The faces that get a track. Diarization may merge faces, and then `face_number` can be too high."""
        if self.face_number is None:
            return list(range(self.face_count))
        self.check_face_number()
        return [self.face_number - 1]

    def check_face_number(self) -> None:
        if (self.face_number or 0) > self.face_count:
            raise SepcliError(
                f"face must be at most the video's face count, {self.face_count}, got {self.face_number}"
            )

    @property
    def warnings(self) -> list[str]:
        """The decoders' warnings. Complete once the input has been read."""
        return self.source.warnings + ([] if self.faces is None else self.faces.warnings)

    def scan_faces(self, path: Path) -> None:
        """Track the faces in the video, in one of the passes."""
        from sepcli.video.faces import Faces

        def report_seconds(seconds: float) -> None:
            self.progress(0, self._get_fraction(seconds))

        self.faces = self.resources.enter_context(
            closing(Faces(path, self.scratch_directory, report_seconds))
        )

    def report_progress(self, mixture: Iterable[np.ndarray], reported_count: int = 0) -> Blocks:
        """Pass the blocks through, reporting all samples after the first `reported_count`."""
        position = 0
        for block in mixture:
            position += len(block)
            seconds = min(max(position - reported_count, 0), len(block)) / self.source.sample_rate
            self.progress(seconds, self._get_fraction(seconds))
            yield block

    def report_pass_progress(self, fraction: float) -> None:
        """Report a `fraction` of a later pass, which reads no new audio."""
        self.progress(0, self._get_fraction(fraction * (self.source.duration_seconds or 0)))

    def create_spool(self) -> Spool:
        return self.resources.enter_context(closing(Spool(self.scratch_directory)))

    def close(self) -> None:
        self.resources.close()

    def _get_fraction(self, seconds: float) -> float:
        duration = self.source.duration_seconds
        return seconds / duration / self.pass_count if duration else 0
