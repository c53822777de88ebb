"""Atomic file writes: the final path never holds a partial file."""

import os
import platform
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

TEMP_FILE_PREFIX = f".sepcli-{zlib.crc32(platform.node().encode()):08x}"


@contextmanager
def create_temp_path(path: Path) -> Iterator[Path]:
    """Yield a hidden path in the directory of `path`, and unlink it when the block exits."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f"{TEMP_FILE_PREFIX}-{os.getpid()}-{secrets.token_hex(6)}.part")
    try:
        yield temp_path
    finally:
        temp_path.unlink(missing_ok=True)


def sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` if the block succeeds."""
    with create_temp_path(path) as temp_path:
        yield temp_path
        sync_file(temp_path)
        temp_path.replace(path)


def link_if_absent(temp_path: Path, path: Path) -> bool:
    """Link `temp_path` to `path` atomically. Returns False if `path` already exists."""
    try:
        path.hardlink_to(temp_path)
    except OSError:
        if os.path.lexists(path):
            return False
        temp_path.replace(path)  # a file system without hard links
    return True


def remove_stale_temp_files(directory: Path) -> None:
    """Remove the temporary files in `directory` of this host's processes that no longer exist."""
    if os.name != "posix":
        return
    for path in directory.glob(f"{TEMP_FILE_PREFIX}-*-*.part"):
        try:
            os.kill(int(path.name.split("-")[2]), 0)
        except ProcessLookupError:
            with suppress(OSError):
                path.unlink()
        except (PermissionError, ValueError):
            pass
