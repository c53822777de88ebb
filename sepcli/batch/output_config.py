"""Where and how a batch writes."""

from dataclasses import dataclass, field

from sepcli.audio.write import Encoding
from sepcli.batch.paths import OutputPaths
from sepcli.batch.protection import ProtectedFiles


@dataclass(frozen=True, kw_only=True)
class OutputConfig:
    paths: OutputPaths
    encoding: Encoding
    write_rttm: bool = False
    write_plot: bool = False
    write_videos: bool = False
    overwrite: bool = False
    protected: ProtectedFiles = field(default_factory=ProtectedFiles)
