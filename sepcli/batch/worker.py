"""Run one job, on this machine or on a cluster's worker."""

import os
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from sepcli import __version__, atomic
from sepcli.batch.cache_key import compute_cache_key
from sepcli.batch.job import Job, JobResult, VoiceResult, resolve_input
from sepcli.batch.metadata import OutputMetadata, compute_content_digest, make_display_name
from sepcli.batch.output_config import OutputConfig
from sepcli.batch.outputs import JobOutputs
from sepcli.batch.paths import list_directory
from sepcli.batch.track_names import SourceCounts, get_track_names
from sepcli.batch.writers.base import JobContext
from sepcli.batch.writers.tracks import write_track_files
from sepcli.diarization.turns import compute_overlap_seconds, compute_speech_seconds
from sepcli.errors import SepcliError, SetupError, prefix_errors
from sepcli.inference.recording import Progress
from sepcli.inference.separator import Separator

MAX_WARNING_LENGTH = 200


class Worker:
    """Serves one batch, from any number of threads."""

    def __init__(self, separator: Separator, config: OutputConfig) -> None:
        self.separator, self.config = separator, config
        self._names = get_track_names(separator)
        self._cache_key = compute_cache_key(separator, config.encoding)
        # Once per directory, or a batch would take time quadratic in its number of files.
        self._list_directory = cache(list_directory)
        self._remove_stale_temp_files = cache(atomic.remove_stale_temp_files)

    def run_job(self, job: Job, on_progress: Progress = lambda seconds, fraction: None) -> JobResult:
        """Raise only a SetupError, which would fail every job. Any other failure is in the result."""
        if job.error:
            return JobResult(job.input, "failed", error=job.error)
        try:
            with prefix_errors(job.input):
                outputs = JobOutputs(job, self.config, self._names, self._cache_key, self._list_directory)
                for path in outputs.get_targets(self._names.min_counts).paths:
                    self._remove_stale_temp_files(path.parent)
                return outputs.get_cached_result() or self._separate_and_write(job, outputs, on_progress)
        except SetupError:
            raise
        except SepcliError as error:
            return JobResult(job.input, "failed", error=str(error))
        except Exception as error:
            return JobResult(job.input, "failed", error=f"{job.input}: unexpected {error!r}")

    def _separate_and_write(self, job: Job, outputs: JobOutputs, on_progress: Progress) -> JobResult:
        targets = outputs.get_targets(self._names.min_counts)
        outputs.check_targets(targets)
        # Read before separating: if the input changes meanwhile, the next run then finds the tracks stale.
        content_digest = outputs.input.content_digest

        def create_scratch_directory() -> Path:
            directory = targets.paths[0].parent  # not /tmp, which is often in memory
            directory.mkdir(parents=True, exist_ok=True)
            return directory

        with ExitStack() as stack:
            recording = stack.enter_context(
                self.separator.open_recording(resolve_input(job.input), create_scratch_directory, on_progress)
            )
            separation = self.separator.separate_offline(recording)
            counts = SourceCounts(separation.source_count, separation.offscreen_count)
            targets = outputs.get_targets(counts)
            outputs.check_targets(targets)
            temp_paths = {}
            for path in targets.paths:
                self._remove_stale_temp_files(path.parent)
                temp_paths[path] = stack.enter_context(atomic.create_temp_path(path))
            sidecar_digests = outputs.get_valid_sidecar_digests(counts)
            context = JobContext(job, separation, targets.track_names)
            for writer, path in targets.sidecars.items():
                writer.write(temp_paths[path], context)
                sidecar_digests[writer.suffix] = compute_content_digest(temp_paths[path])
            model = self.separator.location.name
            metadata = OutputMetadata(
                sepcli=__version__,
                input=make_display_name(outputs.input.path.name),
                path=outputs.input.path_digest,
                stamp=outputs.input.stamp,
                content=content_digest,
                model=make_display_name(Path(model).name if os.path.exists(model) else model),
                options=self._cache_key,
                samples=separation.sample_count,
                tracks=list(targets.track_names),
                active=[bool(intervals) for intervals in separation.speech_intervals],
                speech_seconds=list(map(compute_speech_seconds, separation.speech_intervals)),
                overlap_seconds=compute_overlap_seconds(separation.speech_intervals),
                voices={
                    name: VoiceResult(bool(match.is_found), round(match.similarity, 3))
                    for name, match in separation.voice_matches.items()
                },
                faces=recording.face_count,
                offscreen=counts.offscreen,
                warnings=[warning[:MAX_WARNING_LENGTH] for warning in separation.warnings],
                extras=sidecar_digests,
            )
            track_paths = {name: temp_paths[path] for name, path in targets.tracks.items()}
            metadata = write_track_files(track_paths, separation, self.config.encoding, metadata)
            result = targets.make_result(job, "ok", metadata)
            result.warnings += outputs.commit(targets, temp_paths, counts)
        return result
