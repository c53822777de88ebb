"""The options of `separate` and `denoise` that concern files, and their validation."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sepcli.audio.find import RECORDING_SUFFIXES, VIDEO_SUFFIXES
from sepcli.audio.write import SUBTYPES, Encoding
from sepcli.batch.job import STDIN
from sepcli.batch.paths import OutputPaths, SingleFilePaths, TemplatePaths
from sepcli.cli.flags import DEFAULT_NAME_TEMPLATE
from sepcli.errors import UsageError

STDOUT = "-"


@dataclass(frozen=True, kw_only=True)
class BatchRequest:
    """No field has a default, so that mypy reports a flag that a command does not pass on."""

    inputs: list[str]
    file_list: str | None
    root: Path | None
    output: str
    name_template: str
    format: str | None
    subtype: str | None
    references: list[Path]
    write_rttm: bool
    write_plot: bool
    write_videos: bool
    overwrite: bool
    shard: str | None
    cluster_address: str | None
    print_json: bool
    quiet: bool

    def __post_init__(self) -> None:
        if not self.inputs and self.file_list is None:
            raise UsageError("expected an input: a file, a directory, - or --files-from LIST")
        for option, values in (
            ("INPUT", self.inputs),
            ("--files-from", [self.file_list]),
            ("-o", [self.output]),
        ):
            if "" in values:
                raise UsageError(f"{option} must be a path, got an empty string")
        if STDIN in self.inputs:
            conflicts = {
                "--files-from": self.file_list,
                "--cluster": self.cluster_address,
                "--ref": self.references,
            }
            reject_conflicts("- (standard input)", conflicts)

    @property
    def is_single_file(self) -> bool:
        """Whether `output` names an audio file: it has such an extension and is no existing directory."""
        suffix = os.path.splitext(self.output)[1].lower()
        return suffix in RECORDING_SUFFIXES | VIDEO_SUFFIXES and not os.path.isdir(self.output)

    def get_encoding(self) -> Encoding:
        file_format = self.format and self.format.lower()
        if self.is_single_file:
            extension = Path(self.output).suffix[1:].lower()
            if extension not in SUBTYPES:
                raise UsageError(
                    f"-o {self.output}: expected a directory, or the extension .{' or .'.join(SUBTYPES)}, "
                    f"got .{extension}"
                )
            if file_format not in (None, extension):
                raise UsageError(f"-o {self.output} needs --format {extension}, got --format {self.format}")
            file_format = extension
        return Encoding(file_format or "wav", self.subtype and self.subtype.upper())

    def get_output_paths(self) -> OutputPaths:
        output = Path(self.output)
        if self.is_single_file:
            conflicts = {"--name": self.name_template != DEFAULT_NAME_TEMPLATE, "--root": self.root}
            reject_conflicts(f"-o {output} writes one file and", conflicts)
            return SingleFilePaths(output.parent, output.name)
        if output.exists() and not output.is_dir():
            raise UsageError(
                f"-o {output}: expected a directory, or a .wav or .flac file, found another file"
            )
        return TemplatePaths(output, self.name_template, self.get_encoding().format)


def reject_conflicts(subject: str, conflicts: Mapping[str, object]) -> None:
    """Raise UsageError for the first key of `conflicts` whose value is true."""
    for description, is_present in conflicts.items():
        if is_present:
            raise UsageError(f"{subject} cannot be used with {description}")
