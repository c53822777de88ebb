"""One job's output files: whether they are current, whether they may be replaced, and their commit."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from sepcli import atomic
from sepcli.batch.cache_key import CacheKey, is_same_separation
from sepcli.batch.existing import ExistingTrack, find_existing_tracks, read_existing_track
from sepcli.batch.input_file import InputFile
from sepcli.batch.integrity import Integrity
from sepcli.batch.job import STDIN, Job, JobResult
from sepcli.batch.metadata import OutputMetadata, compute_content_digest, merge_metadata
from sepcli.batch.output_config import OutputConfig
from sepcli.batch.paths import ALL_TRACKS, ListDirectory
from sepcli.batch.protection import check_output_path
from sepcli.batch.targets import Targets, get_targets
from sepcli.batch.track_names import SourceCounts, TrackNames
from sepcli.errors import SepcliError

FIRST_OFFSCREEN_NAME = "offscreen1"
EDITED_REASON = "was edited after sepcli wrote it"
UNTAGGED_REASON = "has no sepcli tag, so it was edited or written by another tool"
UNRECORDED_REASON = "no track of this input records its digest, so it may be edited or from another tool"


class JobOutputs:
    def __init__(
        self,
        job: Job,
        config: OutputConfig,
        names: TrackNames,
        cache_key: CacheKey,
        list_names: ListDirectory,
    ) -> None:
        self._job, self._config, self._names, self._cache_key = job, config, names, cache_key
        self.input = InputFile(job.input)
        self._initial_paths = list(config.paths.get_track_paths(job, names.initial_names).values())
        existing_tracks = find_existing_tracks(job, config.paths, list_names)
        # With `--overwrite`, this job also owns the other tracks of each input whose tracks it replaces.
        replaced = [
            existing_tracks[path].metadata
            for path in self._initial_paths
            if config.overwrite and path in existing_tracks
        ]
        origins = {(metadata.path, metadata.content) for metadata in replaced}
        self._own_tracks = {
            path: track
            for path, track in existing_tracks.items()
            if self.input.is_origin(track.metadata)
            or (track.metadata.path, track.metadata.content) in origins
        }

    def get_targets(self, counts: SourceCounts) -> Targets:
        return get_targets(self._job, self._config, self._names, counts, self._needs_group_name)

    def get_cached_result(self) -> JobResult | None:
        """Return a result if every output is current.

        An output is current if its input, its cache key (options, weights and pipeline version) and its own
        content are all unchanged.
        """
        # A video in which no speaker is on screen may have no first face.
        alternatives = (track for track in self._own_tracks.values() if track.name == FIRST_OFFSCREEN_NAME)
        first = self._own_tracks.get(self._initial_paths[0])
        if not first and self._names.can_include(FIRST_OFFSCREEN_NAME):
            first = next(alternatives, None)
        if self._config.overwrite or not first:
            return None
        targets = self.get_targets(first.metadata.counts)
        for name, path in targets.tracks.items():
            track = self._own_tracks.get(path)
            if not (
                track
                and self.input.has_same_content(track.metadata)
                and track.metadata.options == self._cache_key
                and track.metadata.counts == first.metadata.counts
                and track.metadata.gain_db == first.metadata.gain_db
                and (name != ALL_TRACKS or track.metadata.tracks == list(targets.track_names))
                and track.check_integrity().has_original_samples
            ):
                return None
        digests = self.get_valid_sidecar_digests(first.metadata.counts)
        if any(writer.suffix not in digests for writer in targets.sidecars):
            return None
        records = [self._own_tracks[path].metadata for path in targets.tracks.values()]
        return targets.make_result(self._job, "skipped", merge_metadata(records, targets.track_names))

    def get_valid_sidecar_digests(self, counts: SourceCounts) -> dict[str, str]:
        """Return the digests, by suffix, of the unedited sidecar files that this run would reproduce."""
        valid_tracks = [track for track in self._own_tracks.values() if self._is_valid(track, counts)]
        recorded = {item for track in valid_tracks for item in track.metadata.extras.items()}
        return {suffix: digest for suffix, digest in sorted(recorded) if self._has_digest(suffix, digest)}

    def check_targets(self, targets: Targets) -> None:
        """Raise SepcliError if a target cannot be written, or would replace a file that must be kept."""
        for path in targets.paths:
            check_output_path(path, self._config.protected)
        for name, path in targets.tracks.items():
            self._check_track_is_replaceable(name, path)
        for writer, path in targets.sidecars.items():
            digests = self._get_recorded_digests(writer.suffix)
            if digests and path.exists() and compute_content_digest(path) not in digests:
                self._require_overwrite(path, EDITED_REASON)

    def commit(self, targets: Targets, temp_paths: Mapping[Path, Path], counts: SourceCounts) -> list[str]:
        """Move each temporary file to its target path, and return warnings about kept stale files.

        Stale files are removed first and sidecar files are moved last, so a rerun recovers from a kill at
        any point.
        """
        for temp_path in temp_paths.values():
            atomic.sync_file(temp_path)
        self.check_targets(targets)
        for writer, path in targets.sidecars.items():
            digests = {*self._get_recorded_digests(writer.suffix), compute_content_digest(temp_paths[path])}
            if path.exists() and compute_content_digest(path) not in digests:
                self._require_overwrite(path, UNRECORDED_REASON)
        warnings = list(self._remove_stale_files(targets, counts))
        for name, path in targets.tracks.items():
            if not atomic.link_if_absent(temp_paths[path], path):
                self._check_track_is_replaceable(name, path)  # another process may just have created it
                temp_paths[path].replace(path)
        for path in targets.sidecars.values():
            temp_paths[path].replace(path)
        return warnings

    def _check_track_is_replaceable(self, name: str, path: Path) -> None:
        if self._config.overwrite or not os.path.lexists(path):
            return
        if not (track := read_existing_track(name, path)):
            self._require_overwrite(path, UNTAGGED_REASON)
        elif track.metadata.input == STDIN:
            self._require_overwrite(path, "was made from standard input")
        elif not self.input.is_origin(track.metadata):
            self._require_overwrite(path, f"was made from another input, named {track.metadata.input}")
        elif not (integrity := track.check_integrity()).is_replaceable:
            self._require_overwrite(path, _describe_modification(track.metadata, integrity))

    def _require_overwrite(self, path: Path, reason: str) -> None:
        if not self._config.overwrite:
            raise SepcliError(f"{path} exists and {reason}; move it, or pass --overwrite to replace it")

    def _remove_stale_files(self, targets: Targets, counts: SourceCounts) -> Iterator[str]:
        """Remove what earlier runs wrote and this run supersedes. Yield a warning per modified track."""
        tracks = list(self._own_tracks.values())
        stale_tracks = [track for track in tracks if self._is_stale(track, targets, counts)]
        valid_suffixes = self.get_valid_sidecar_digests(counts)
        for track in stale_tracks:
            is_old_content = not self.input.has_same_content(track.metadata)
            for suffix, digest in track.metadata.extras.items():
                is_superseded = is_old_content or self._names.is_selected(suffix)
                if is_superseded and suffix not in valid_suffixes and self._has_digest(suffix, digest):
                    self._remove_file(self._config.paths.get_sidecar_path(self._job, suffix))
        for track in stale_tracks:
            if track.path in targets.paths or track.path in self._config.protected or not track.path.exists():
                continue
            if (integrity := track.check_integrity()).is_replaceable:
                self._remove_file(track.path)
            else:
                reason = _describe_modification(track.metadata, integrity)
                yield f"kept the stale track {track.path}, which {reason}"

    def _remove_file(self, path: Path) -> None:
        if path not in self._config.protected:
            path.unlink(missing_ok=True)

    def _is_valid(self, track: ExistingTrack, counts: SourceCounts) -> bool:
        """Whether the track came from the same separation as this run's, in any encoding."""
        return (
            is_same_separation(track.metadata.options, self._cache_key)
            and track.metadata.counts == counts
            and self.input.has_same_content(track.metadata)
        )

    def _is_stale(self, track: ExistingTrack, targets: Targets, counts: SourceCounts) -> bool:
        """Tracks of the input's old content are all stale. Otherwise a run supersedes only its own group."""
        is_superseded = track.path in targets.paths or (
            track.metadata.group is self._names.group and self._names.is_selected(track.name)
        )
        return not self.input.has_same_content(track.metadata) or (
            is_superseded and not self._is_valid(track, counts)
        )

    def _needs_group_name(self, extension: str) -> bool:
        """Whether this group already uses `_<group><extension>`, or another group uses `<extension>`."""
        return any(
            f"_{self._names.group}{extension}" in track.metadata.extras
            if track.metadata.group is self._names.group
            else extension in track.metadata.extras and track.path not in self._initial_paths
            for track in self._own_tracks.values()
            if track.metadata.group is self._names.group or self.input.has_same_content(track.metadata)
        )

    def _get_recorded_digests(self, suffix: str) -> set[str]:
        sidecars = (track.metadata.extras for track in self._own_tracks.values())
        return {digests[suffix] for digests in sidecars if suffix in digests}

    def _has_digest(self, suffix: str, digest: str) -> bool:
        path = self._config.paths.get_sidecar_path(self._job, suffix)
        return Path(suffix).name == suffix and path.is_file() and compute_content_digest(path) == digest


def _describe_modification(metadata: OutputMetadata, integrity: Integrity) -> str:
    if integrity is Integrity.UNVERIFIABLE:
        return f"may have been edited (sepcli {metadata.sepcli} stored no digest of its samples)"
    return EDITED_REASON
