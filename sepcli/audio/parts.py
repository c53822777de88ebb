"""Split a file into the recordings that were concatenated in it, and read each as a file of its own.

Decoders stop without an error at the length that the first header declares, or at the end of a truncated
file. So `framing.py` checks the structure first, and each decoder gets exactly one complete recording.
"""

import io
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from sepcli.audio.chunks import READ_BYTES
from sepcli.audio.framing import Extent, FileScanner
from sepcli.errors import SepcliError

type FileOpener = Callable[[], BinaryIO]
"""Returns a new unbuffered handle of the same file on each call."""


@dataclass(frozen=True)
class Part:
    open_file: FileOpener
    extent: Extent
    is_whole_file: bool
    suffix: str
    """The file's extension, which the probe uses only if the content is ambiguous."""

    def read_bytes(self, offset: int = 0) -> Iterator[bytes]:
        """Yield the unpatched bytes from `offset`, relative to the start of the part."""
        with self.open_file() as file:
            end = self.extent.end - self.extent.trailing_tag_bytes
            for position in range(self.extent.start + offset, end, READ_BYTES):
                file.seek(position)
                yield file.read(min(READ_BYTES, end - position))

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open the file itself, or an unnamed copy of this part with its header fields corrected.

        A Python file wrapper would avoid the copy, but the decoders' callbacks discard KeyboardInterrupt.
        """
        needs_copy = bool(self.extent.patches or self.extent.trailing_tag_bytes) or not self.is_whole_file
        with tempfile.TemporaryFile() if needs_copy else self.open_file() as file:
            if needs_copy:
                file.writelines(self.read_bytes())
                for offset, data in self.extent.patches.items():
                    file.seek(offset - self.extent.start)
                    file.write(data)
                file.flush()
            with io.FileIO(file.fileno(), closefd=False) as reader:
                reader.name = f"input{self.suffix}"
                reader.seek(0)
                yield reader


def split_file(path: Path) -> list[Part]:
    return split_into_parts(lambda: path.open("rb", buffering=0), path.suffix)


def split_into_parts(open_file: FileOpener, suffix: str = "") -> list[Part]:
    """Return at least one part. Raises SepcliError if the file is empty or truncated."""
    suffix = suffix if suffix.isascii() and suffix[1:].isalnum() else ""
    with open_file() as file:
        scanner = FileScanner(file)
        if not scanner.size:
            raise SepcliError("empty file: expected audio, found 0 bytes")
        extents = [scanner.measure_recording(0)]
        while extents[-1].end < scanner.size:
            extents.append(scanner.measure_recording(extents[-1].end))
    return [Part(open_file, extent, len(extents) == 1, suffix) for extent in extents]
