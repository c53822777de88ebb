"""What `separate` and `denoise` share: plan the jobs, run them, and report each result."""

import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path

import typer

from sepcli.batch.cluster import run_on_cluster
from sepcli.batch.file_list import parse_file_list
from sepcli.batch.job import STDIN, Job, JobResult
from sepcli.batch.local import run_locally
from sepcli.batch.output_config import OutputConfig
from sepcli.batch.plan import plan_batch, select_shard
from sepcli.batch.protection import ProtectedFiles
from sepcli.batch.references import ReferenceScores, score_tracks
from sepcli.batch.track_names import TrackGroup, get_track_names
from sepcli.batch.worker import Worker
from sepcli.batch.writers.pipe import separate_to_wav_stream
from sepcli.cli.request import STDOUT, BatchRequest, reject_conflicts
from sepcli.cli.terminal import (
    escape_unprintable,
    format_duration,
    format_number,
    print_json,
    print_stderr,
    print_table,
    show_progress,
)
from sepcli.errors import SepcliError, UsageError, prefix_errors
from sepcli.inference.separator import Separator
from sepcli.plural import format_count


def run_batch(separator: Separator, request: BatchRequest) -> None:
    names = get_track_names(separator)
    if request.write_videos and names.group is not TrackGroup.FACES:
        raise UsageError(f"--mux needs an audio-visual model such as av, got {separator.name}")
    if request.output == STDOUT:
        _write_to_stdout(separator, request)
        return
    encoding, paths = request.get_encoding(), request.get_output_paths()
    listed_paths = _read_file_list(request.file_list)
    if request.is_single_file:
        _check_single_input(request, [*request.inputs, *listed_paths])
    plan = plan_batch(request.inputs, listed_paths, paths, names, request.root)
    jobs = select_shard(plan.jobs, request.shard) if request.shard else plan.jobs
    _check_references(request.references, len(jobs))
    protected = _get_protected_files(separator, request, plan.jobs)
    if request.is_single_file and Path(request.output) in protected:
        raise UsageError(f"-o {request.output}: expected a new file or an earlier output, got an input")
    config = OutputConfig(
        paths=paths,
        encoding=encoding,
        write_rttm=request.write_rttm,
        write_plot=request.write_plot,
        write_videos=request.write_videos,
        overwrite=request.overwrite,
        protected=protected,
    )
    _run_jobs(Worker(separator, config), jobs, plan.ignored_files, request)


def _read_file_list(name: str | None) -> list[str]:
    if name is None:
        return []
    with prefix_errors(name):
        return parse_file_list(sys.stdin.buffer.read() if name == STDIN else Path(name).read_bytes())


def _check_single_input(request: BatchRequest, inputs: Sequence[str]) -> None:
    if len(inputs) != 1 or os.path.isdir(inputs[0]):
        actual = f"the directory {inputs[0]}" if len(inputs) == 1 else f"{len(inputs)} inputs"
        raise UsageError(
            f"-o {request.output} writes one file and needs one input file, got {actual}; "
            "a trailing / names a directory"
        )


def _check_references(references: Sequence[Path], job_count: int) -> None:
    if references and job_count != 1:
        raise UsageError(f"--ref needs exactly one input, got {job_count}")
    for path in references:
        with prefix_errors(path):
            path.stat()


def _get_protected_files(separator: Separator, request: BatchRequest, jobs: Sequence[Job]) -> ProtectedFiles:
    names = [job.input for job in jobs] + ([request.file_list] if request.file_list else [])
    files: list[str | Path | int] = [*names, *request.references, *separator.model_files]
    files += [path for _, path in separator.options.voices]
    if STDIN in names:
        with suppress(OSError):  # an in-memory stream has no descriptor
            files.append(sys.stdin.fileno())
    return ProtectedFiles(files)


def _run_jobs(worker: Worker, jobs: list[Job], ignored_files: Sequence[Path], request: BatchRequest) -> None:
    start_time, status_counts = time.monotonic(), Counter[str]()
    audio_seconds, completed_fraction = 0.0, 0.0
    with show_progress(request.quiet) as update_progress:

        def on_progress(seconds: float, fraction: float) -> None:
            nonlocal audio_seconds, completed_fraction
            audio_seconds += seconds
            completed_fraction += fraction
            file_counts = f"{status_counts.total()}/{format_count(len(jobs), 'file')}"
            update_progress(completed_fraction, f"{format_duration(audio_seconds)} of audio, {file_counts}")

        results = (
            run_on_cluster(request.cluster_address, worker, jobs, on_progress, print_stderr)
            if request.cluster_address
            else run_locally(worker, jobs, on_progress)
        )
        with closing(results):
            for result in results:
                _report_result(result, worker.separator, request)
                status_counts[result.status] += 1
    if not request.quiet and (len(jobs) != 1 or ignored_files or not status_counts["failed"]):
        print_stderr(
            _format_summary(status_counts, ignored_files, audio_seconds, time.monotonic() - start_time)
        )
    if status_counts["failed"]:
        raise typer.Exit(1)


def _format_summary(
    status_counts: Counter[str], ignored_files: Sequence[Path], audio_seconds: float, elapsed_seconds: float
) -> str:
    summary = (
        f"{status_counts['ok']} done, {status_counts['skipped']} up to date, "
        f"{status_counts['failed']} failed: "
        f"{format_duration(audio_seconds)} of audio in {elapsed_seconds:.1f} s"
    )
    if ignored_files:
        summary += (
            f"; ignored {format_count(len(ignored_files), 'file')} not recognised as audio or video, "
            f"such as {ignored_files[0]}"
        )
    return summary


def _report_result(result: JobResult, separator: Separator, request: BatchRequest) -> None:
    scores = None
    if request.references and not result.error:
        try:
            scores = score_tracks(result, separator, request.references, request.is_single_file)
        except SepcliError as error:
            result.status, result.error = "failed", f"the tracks were written but cannot be scored: {error}"
    if result.error:
        print_stderr(f"sepcli: {result.error}")
    if result.status == "ok" and not request.quiet:
        for warning in result.warnings:
            print_stderr(f"warning: {result.input}: {warning}")
    if request.print_json:
        print_json(asdict(result) | (asdict(scores) if scores else {}))
    elif scores:
        _print_scores(scores)
    elif not request.quiet:
        for path in result.list_paths():
            print(escape_unprintable(path), flush=True)


def _print_scores(scores: ReferenceScores) -> None:
    rows = [
        (
            speaker.reference,
            speaker.output or "-",
            format_number(speaker.si_snr),
            format_number(speaker.si_snri),
        )
        for speaker in scores.speakers
    ]
    rows.append(("mean", "", format_number(scores.si_snr), format_number(scores.si_snri)))
    print_table(("Reference", "Track", "SI-SNR (dB)", "SI-SNRi (dB)"), rows, text_column_count=2)


def _write_to_stdout(separator: Separator, request: BatchRequest) -> None:
    conflicts: dict[str, object] = {
        "--json": request.print_json,
        "--ref": request.references,
        "--rttm": request.write_rttm,
        "--plot": request.write_plot,
        "--mux": request.write_videos,
        "--shard": request.shard,
        "--cluster": request.cluster_address,
        "--files-from": request.file_list,
        f"--format {request.format}": (request.format or "wav").lower() != "wav",
        f"--subtype {request.subtype}": (request.subtype or "FLOAT").upper() != "FLOAT",
        "several inputs": len(request.inputs) > 1,
        "a directory as input": any(map(os.path.isdir, request.inputs)),
        "a terminal as standard output; redirect or pipe it": sys.stdout.isatty(),
    }
    reject_conflicts("-o - writes one float WAV and", conflicts)

    def print_warning(warning: str) -> None:
        if not request.quiet:
            print_stderr(f"warning: {warning}")

    for data in separate_to_wav_stream(separator, request.inputs[0], print_warning):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
