"""Checks on an output path that hold even with `--overwrite`, and that run before any work."""

import errno
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sepcli.errors import SepcliError


class ProtectedFiles:
    """The files that a run reads, which it must neither replace nor remove.

    A file is identified by inode, size and modification time. That also matches links and case-insensitive
    names, and unlike a device number it is the same on every client of a network file system.
    """

    def __init__(self, files: Iterable[str | Path | int] = ()) -> None:
        """`files` are paths or file descriptors."""
        self._identities = set(map(_get_identity, files)) - {None}

    def __contains__(self, path: Path) -> bool:
        return _get_identity(path) in self._identities


def check_output_path(path: Path, protected: ProtectedFiles) -> None:
    """Raise SepcliError if `path` is an input or a directory, or if no file can be created there."""
    if path in protected:
        raise SepcliError(f"the output would replace the input {path}; choose another output path")
    if path.is_dir():
        raise SepcliError(f"{path}: expected a file or an unused name, found a directory")
    absolute_path = path.absolute()
    ancestor = next(filter(os.path.exists, absolute_path.parents))
    if not ancestor.is_dir():
        raise SepcliError(f"cannot write {path}: expected a directory at {ancestor}, found a file")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise SepcliError(f"cannot write {path}: the directory {ancestor} is not writable")
    # The file system checks a name's length only when it looks that name up in an existing directory.
    for name in absolute_path.relative_to(ancestor).parts:
        try:
            (ancestor / name).lstat()
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                raise SepcliError(
                    f"output name too long: {name} has {len(os.fsencode(name))} bytes, more than the "
                    "file system's limit (usually 255)"
                ) from error


def _get_identity(file: str | Path | int) -> tuple[int, int, int] | None:
    with suppress(OSError, ValueError):
        status = os.stat(file)
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None
