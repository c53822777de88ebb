"""The tracks themselves, as WAV or FLAC files that carry their metadata."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from sepcli.audio.write import Encoding, compute_headroom_gain_db, write_tracks
from sepcli.batch.integrity import write_digests
from sepcli.batch.metadata import BLANK_DIGEST, OutputMetadata
from sepcli.errors import SepcliError
from sepcli.inference.separator import Separation

MAX_FLAC_CHANNELS = 8


def write_track_files(
    paths: Mapping[str, Path], separation: Separation, encoding: Encoding, metadata: OutputMetadata
) -> OutputMetadata:
    """Write one track to each path, or all tracks to a single path, and return the final metadata.

    If integer samples would clip, all tracks are written again with one gain.
    """
    subtype = encoding.choose_subtype(separation.recording.source.subtype)
    channel_count = len(metadata.tracks) // len(paths)
    if encoding.format == "flac" and channel_count > MAX_FLAC_CHANNELS:
        raise SepcliError(
            f"a FLAC file holds at most {MAX_FLAC_CHANNELS} channels, got {channel_count} tracks; "
            "pass a WAV file or a directory to -o"
        )

    def write_with_gain(metadata: OutputMetadata) -> float:
        gain = 10 ** (metadata.gain_db / 20)
        return write_tracks(
            (gain * block for block in separation.render_blocks()),
            list(paths.values()),
            separation.sample_rate,
            separation.sample_count,
            encoding.format,
            subtype,
            replace(metadata, sample_digest=BLANK_DIGEST, file_digest=BLANK_DIGEST).to_json(),
            channel_count,
        )

    peak = write_with_gain(metadata)
    if (gain_db := compute_headroom_gain_db(peak)) and subtype.startswith("PCM"):
        warning = f"all tracks were attenuated by {-gain_db:.2f} dB so that none clips"
        metadata = replace(metadata, gain_db=gain_db, warnings=[*metadata.warnings, warning])
        write_with_gain(metadata)
    for name, path in paths.items():
        write_digests(path, name)
    return metadata
