"""The identity of a job's input, as a track's metadata records it."""

from functools import cached_property
from pathlib import Path

from sepcli.batch.job import STDIN
from sepcli.batch.metadata import OutputMetadata, compute_content_digest, compute_path_digest, read_stamp


class InputFile:
    """A pipe has no identity: no track is ever recognised as made from one."""

    def __init__(self, name: str) -> None:
        self.path = Path(name)
        if name != STDIN:
            self.path.stat()  # raises for a missing input
        self.is_regular = name != STDIN and self.path.is_file()
        self.path_digest = compute_path_digest(self.path) if self.is_regular else ""
        self.stamp = read_stamp(self.path) if self.is_regular else ""

    @cached_property
    def content_digest(self) -> str:
        return compute_content_digest(self.path) if self.is_regular else ""

    def has_same_content(self, metadata: OutputMetadata) -> bool:
        """Whether the track was made from the bytes that this file has now."""
        return self.is_regular and (
            (metadata.path, metadata.stamp) == (self.path_digest, self.stamp)
            or metadata.content == self.content_digest
        )

    def is_origin(self, metadata: OutputMetadata) -> bool:
        """Whether the track was made from this path or from this content."""
        return self.is_regular and (metadata.path == self.path_digest or self.has_same_content(metadata))
