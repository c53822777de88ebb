"""`sepcli evaluate`."""

import os
from collections.abc import Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from sepcli.cli import flags
from sepcli.cli.speaker_count import parse_speaker_count
from sepcli.cli.terminal import format_number, print_json, print_stderr, print_table, show_progress
from sepcli.errors import SepcliError, UsageError
from sepcli.inference.options import CHUNK_SECONDS
from sepcli.plural import format_count

if TYPE_CHECKING:
    from sepcli.evaluation.evaluate import SystemScores

CSV_SIGNATURE = b"system,file,status,"
HTML_SIGNATURE = b'<!doctype html>\n<html lang="en" data-sepcli>'


def evaluate_dataset(
    dataset: Annotated[Path, Argument(metavar="DATASET", help="A data set's directory, or a LibriMix CSV.")],
    model: Annotated[
        list[str] | None, Option("--model", metavar="MODEL", help="A model to run. Repeatable.")
    ] = None,
    estimates: Annotated[
        list[Path] | None, Option(metavar="DIR", help="Score the files that any tool wrote here. Repeatable.")
    ] = None,
    oracle: Annotated[
        list[str] | None, Option(metavar="ibm|irm|wfm", help="Score an ideal mask. Repeatable.")
    ] = None,
    metrics: Annotated[
        list[str] | None, Option(metavar="LIST", help="Add any of sdr,sir,sar,stoi,pesq,der, or all.")
    ] = None,
    mix: Annotated[
        str | None, Option(metavar="NAME", help="The directory of mixtures, where there are several.")
    ] = None,
    references: Annotated[
        str | None,
        Option(metavar="NAME", help="The references, where there are several: anechoic or reverb."),
    ] = None,
    min_si_snri: Annotated[
        float | None, Option(metavar="DB", help="Exit with 1 if a mean SI-SNRi is lower.")
    ] = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write one row per file.")] = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write a report with spectrograms and audio.")
    ] = None,
    speakers: flags.Speakers = None,
    min_speakers: flags.MinSpeakers = None,
    max_speakers: flags.MaxSpeakers = None,
    second_pass: flags.SecondPass = None,
    raw: flags.Raw = False,
    chunk: flags.Chunk = CHUNK_SECONDS,
    overlap: flags.Overlap = None,
    model_rate: flags.ModelRate = None,
    precision: flags.Precision = "auto",
    device: flags.Device = "auto",
    threads: flags.Threads = None,
    json: flags.Json = False,
    overwrite: flags.Overwrite = False,
    quiet: flags.Quiet = False,
) -> None:
    """Score models or estimates against references or RTTM.

    \b
    Examples:
      sepcli evaluate Libri2Mix/wav16k/min/test --mix mix_clean
      sepcli evaluate test/ --estimates other-tool/ --oracle irm --metrics sdr,stoi --html report.html
      sepcli evaluate meetings/ --speakers auto --metrics der
    """
    from sepcli.data.layouts import find_items
    from sepcli.evaluation import systems
    from sepcli.evaluation.evaluate import CONVENTION, evaluate_systems
    from sepcli.evaluation.separators import create_separators
    from sepcli.inference.separator import Separator
    from sepcli.metrics.optional import load_metrics
    from sepcli.tables import write_table

    if csv and html and os.path.realpath(csv) == os.path.realpath(html):
        raise UsageError(f"--csv and --html must name different files, got {csv} for both")
    speaker_count = parse_speaker_count(speakers, min_speakers, max_speakers)
    is_auto = speaker_count.is_specified and speaker_count.exact is None
    items = find_items(dataset, mix, references)
    reference_counts = {len(item.references) for item in items}
    optional_metrics = load_metrics(metrics or (), any(reference_counts), any(item.rttm for item in items))
    if (oracle or min_si_snri is not None) and not any(reference_counts):
        raise UsageError(f"--oracle and --min-si-snri need references, found only RTTM in {dataset}")
    oracles = [systems.make_oracle_system(kind.lower()) for text in oracle or () for kind in text.split(",")]
    candidates = [
        systems.make_directory_system(directory, is_auto, "der" in optional_metrics)
        for directory in estimates or ()
    ]
    model_names: list[str | None] = list(model or ())
    if not model_names and (second_pass or not (candidates or oracles)):
        model_names = [None]
    create_separator = partial(
        Separator,
        speakers=speaker_count.exact,
        min_speakers=speaker_count.minimum,
        max_speakers=speaker_count.maximum,
        second_pass=second_pass,
        raw=raw,
        chunk=chunk,
        overlap=overlap,
        model_rate=model_rate,
        precision=precision,
        device=device,
        threads=threads,
    )
    models = [
        create_separators(partial(create_separator, name), reference_counts, speaker_count.is_specified)
        for name in model_names
    ]
    inputs = [dataset, *(path for item in items for path in (*item.paths, item.rttm) if path)]
    inputs += [path for system in candidates for path in system.files]
    inputs += [
        path for by_count in models for separator in by_count.values() for path in separator.model_files
    ]
    _check_report_path(csv, CSV_SIGNATURE, inputs, overwrite)
    _check_report_path(html, HTML_SIGNATURE, inputs, overwrite)
    candidates += map(systems.make_count_dependent_system, models)
    with show_progress(quiet) as update_progress:
        completed_counts, label = count(1), format_count(len(items), "file")
        results = evaluate_systems(
            items,
            candidates + oracles,
            optional_metrics,
            lambda: update_progress(next(completed_counts) / len(items), label),
        )
    summaries = [result.summarize() for result in results]
    if json:
        print_json(summaries[0] | {"convention": CONVENTION, "systems": summaries})
    else:
        _print_summaries(summaries)
    if csv:
        write_table(csv, [row for result in results for row in result.to_table(len(results) > 1)])
    if html:
        from sepcli.evaluation.report import write_report

        write_report(html, dataset.resolve().name, items, results)
    if not quiet and not json:
        print_stderr(CONVENTION)
    has_file_problems = _print_problems(results)
    _check_scores(results[: len(candidates)] or results, min_si_snri)
    if has_file_problems:
        raise Exit(1)


def _check_report_path(path: Path | None, signature: bytes, inputs: Sequence[Path], overwrite: bool) -> None:
    """An earlier report, which starts with `signature`, may be replaced; another file needs `overwrite`."""
    from sepcli.batch.protection import ProtectedFiles, check_output_path

    if path is None:
        return
    if path.is_symlink() or (path.exists() and not path.is_file()):
        raise UsageError(
            f"{path}: a report needs a regular file, found a link, directory or device; "
            "--json prints to standard output"
        )
    check_output_path(path, ProtectedFiles(inputs))
    if path.exists() and not overwrite:
        with path.open("rb") as file:
            if file.read(len(signature)) not in (signature, b""):
                raise SepcliError(
                    f"{path} exists and is not a sepcli report; move it, or pass --overwrite to replace it"
                )


def _print_summaries(summaries: list[dict[str, Any]]) -> None:
    rows = [
        (*_format_statistics(summary, metric, statistics), summary["failed"])
        for summary in summaries
        for metric, statistics in summary["statistics"].items()
    ]
    header = ("System", "Metric", "Mean", "95% interval", "Median", "Scored", "Failed")
    print_table(header, rows, text_column_count=2)
    rows = [
        (summary["baseline"], *_format_statistics(summary, metric, statistics))
        for summary in summaries
        for metric, statistics in summary["differences"].items()
        if statistics["files"]
    ]
    if rows:
        print()
        header = ("Baseline", "System", "Metric", "Paired difference", "95% interval", "Median", "Scored")
        print_table(header, rows, text_column_count=3)


def _format_statistics(summary: dict[str, Any], metric: str, statistics: dict[str, Any]) -> tuple[str, ...]:
    from sepcli.metrics.optional import LABELS

    return (
        summary["system"],
        LABELS[metric],
        format_number(statistics["mean"]),
        " to ".join(map(format_number, statistics["interval"] or ())),
        format_number(statistics["median"]),
        f"{statistics['files']}/{summary['files']}",
    )


def _print_problems(results: "Sequence[SystemScores]") -> bool:
    """Return whether any problem concerns a file rather than a score."""
    from sepcli.evaluation.scoring import FILE_PROBLEM_KINDS

    problems = dict.fromkeys(
        problem for result in results for item in result.items for problem in item.problems
    )
    for problem in problems:
        print_stderr(f"{problem.kind}: {problem.text}")
    return any(problem.kind in FILE_PROBLEM_KINDS for problem in problems)


def _check_scores(results: "Sequence[SystemScores]", min_si_snri: float | None) -> None:
    for result in results:
        if not any(item.is_scored for item in result.items):
            raise SepcliError(f"{result.system.name}: no file could be scored")
        values = result.get_item_means("si_snri")
        if min_si_snri is not None and not (len(values) and values.mean() >= min_si_snri):
            actual = f"{values.mean():.2f} dB" if len(values) else "no file that has one"
            raise SepcliError(
                f"{result.system.name}: expected a mean SI-SNRi of at least {min_si_snri:g} dB "
                f"(--min-si-snri), got {actual}"
            )
