"""Parse the list of inputs that `--files-from` names."""

import codecs
import os

from sepcli.errors import SepcliError


def parse_file_list(data: bytes) -> list[str]:
    """Split at NUL bytes if there is one, else at line ends.

    Whitespace and double quotes around a line are stripped, unless a file has exactly that name.
    """
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise SepcliError("expected a UTF-8 list of paths, found UTF-16; save the list as UTF-8")
    data = data.removeprefix(codecs.BOM_UTF8)
    if b"\0" in data:
        return [os.fsdecode(name) for name in data.split(b"\0") if name.strip()]
    lines = map(os.fsdecode, data.splitlines())
    return [path for line in lines if (path := _strip_line(line))]


def _strip_line(line: str) -> str:
    return next(filter(os.path.lexists, (line, line.strip())), line.strip().strip('"'))
