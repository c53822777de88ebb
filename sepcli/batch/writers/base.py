"""The interface of the writers of sidecar files, which accompany the tracks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from sepcli.batch.job import Job, JobResult
from sepcli.inference.separator import Separation


@dataclass(frozen=True)
class JobContext:
    job: Job
    separation: Separation
    track_names: Sequence[str]

    @cached_property
    def peak(self) -> float:
        """The highest magnitude of any track's samples."""
        return max(float(np.abs(block).max()) for block in self.separation.render_blocks())


@dataclass(frozen=True)
class SidecarWriter(ABC):
    suffix: str
    """What follows the job's stem in the file's name, such as `.rttm` or `_face1.jpg`."""

    @abstractmethod
    def write(self, path: Path, context: JobContext) -> None:
        """Write the file to `path`, a temporary name whose extension does not indicate the format."""

    @abstractmethod
    def add_to_result(self, result: JobResult, path: str) -> None:
        """Report the file's final path in the field for its kind."""
