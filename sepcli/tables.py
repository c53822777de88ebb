"""Read and write CSV tables."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sepcli.atomic import write_atomically
from sepcli.errors import SepcliError

DELIMITERS = ",;\t|"


def read_table(path: Path, required_column: str) -> dict[int, dict[str, str]]:
    """Return the rows by line number, with snake_case keys. The header is the line with `required_column`."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise SepcliError(
            f"not UTF-8 text: found byte 0x{error.object[error.start]:02x} at offset {error.start}; "
            "save the file as CSV UTF-8"
        ) from error
    header_index = _find_header(lines, required_column)
    if header_index is None:
        raise SepcliError(f"no column {required_column} in the header: got {lines[0][:80]!r}")
    delimiter = max(DELIMITERS, key=lines[header_index].count)
    reader = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=True)
    rows = {}
    try:
        header = [_normalize_name(name) for name in next(reader)]
        if duplicates := [name for name in header if name and header.count(name) > 1]:
            raise SepcliError(f"expected one column named {duplicates[0]}, got {header.count(duplicates[0])}")
        for row in reader:
            cells, line_number = [cell.strip() for cell in row], header_index + reader.line_num
            if any(cells[len(header) :]):
                raise SepcliError(
                    f"line {line_number} has more cells than the header: "
                    f"expected {len(header)}, got {len(cells)}"
                )
            if any(cells):
                rows[line_number] = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise SepcliError(f"line {header_index + reader.line_num}: {error}") from error
    if not rows:
        raise SepcliError("no rows: expected at least one after the header, got 0")
    return rows


def _normalize_name(name: str) -> str:
    return "_".join(name.lower().split())


def _find_header(lines: Sequence[str], column: str) -> int | None:
    """Return the index of the first line with a cell named `column`, which skips a title that mentions it."""
    for index, line in enumerate(lines):
        if column in map(_normalize_name, re.split(f'["{DELIMITERS}]', line)):
            return index
    return None


def get_numbered_names(names: Iterable[str], pattern: str) -> list[str]:
    """Return the `names` that match a pattern such as `source_{}_path`, numbered consecutively from 1."""
    regex = re.escape(pattern).replace(r"\{\}", r"[1-9]\d*")
    found = {name for name in names if re.fullmatch(regex, name)}
    expected = [pattern.format(index + 1) for index in range(len(found))]
    if missing := [name for name in expected if name not in found]:
        raise SepcliError(f"{missing[0]} is missing: expected numbers from 1, got {', '.join(sorted(found))}")
    return expected


def write_table(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([rows[0].keys(), *(map(_escape_formula, row.values()) for row in rows)])
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(text.getvalue().encode(errors="backslashreplace"))


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r\n]", cell) else cell
