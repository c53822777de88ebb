"""`sepcli separate`."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from sepcli.cli import flags
from sepcli.cli.speaker_count import parse_speaker_count
from sepcli.errors import UsageError
from sepcli.inference.options import CHUNK_SECONDS


def separate_recordings(
    inputs: flags.Inputs = None,
    output: flags.Output = "separated",
    speakers: flags.Speakers = None,
    min_speakers: flags.MinSpeakers = None,
    max_speakers: flags.MaxSpeakers = None,
    model: flags.Model = None,
    second_pass: flags.SecondPass = None,
    voice: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]FILE",
            help="Enroll the speaker in this sample, and give their track this name. Repeatable.",
        ),
    ] = None,
    face: Annotated[
        int | None,
        Option(metavar="N", help="With --model av: extract only this face's speaker, counted from the left."),
    ] = None,
    mux: Annotated[
        bool,
        Option("--mux", help="With --model av: also write a copy of the video with each track as its audio."),
    ] = False,
    references: flags.References = None,
    rttm: Annotated[bool, Option("--rttm", help="Also write the speaker turns as RTTM.")] = False,
    plot: flags.Plot = False,
    residual: flags.Residual = False,
    raw: flags.Raw = False,
    channel: flags.Channel = None,
    files_from: flags.FilesFrom = None,
    root: flags.Root = None,
    name_template: flags.NameTemplate = flags.DEFAULT_NAME_TEMPLATE,
    format: flags.Format = None,
    subtype: flags.Subtype = None,
    chunk: flags.Chunk = CHUNK_SECONDS,
    overlap: flags.Overlap = None,
    model_rate: flags.ModelRate = None,
    precision: flags.Precision = "auto",
    device: flags.Device = "auto",
    threads: flags.Threads = None,
    shard: flags.Shard = None,
    cluster: flags.Cluster = None,
    json: flags.Json = False,
    overwrite: flags.Overwrite = False,
    quiet: flags.Quiet = False,
) -> None:
    """Write one track per speaker.

    \b
    Examples:
      sepcli separate mix.wav
      sepcli separate meeting.m4a --speakers 5 --rttm
      sepcli separate calls/ -o out --json
      sepcli separate talk.mp4 --model av --mux
      ffmpeg -i talk.mkv -f wav - | sepcli separate - -o - > tracks.wav
    """
    from sepcli.cli.batch import run_batch
    from sepcli.cli.request import STDOUT, BatchRequest
    from sepcli.inference.separator import Separator

    request = BatchRequest(
        inputs=inputs or [],
        file_list=files_from,
        root=root,
        output=output,
        name_template=name_template,
        format=format,
        subtype=subtype,
        references=references or [],
        write_rttm=rttm,
        write_plot=plot,
        write_videos=mux,
        overwrite=overwrite,
        shard=shard,
        cluster_address=cluster,
        print_json=json,
        quiet=quiet,
    )
    count, voices = parse_speaker_count(speakers, min_speakers, max_speakers), _parse_voices(voice or [])
    create_separator = partial(
        Separator,
        model,
        speakers=count.exact,
        min_speakers=count.minimum,
        max_speakers=count.maximum,
        second_pass=second_pass,
        voices=voices,
        face=face,
        residual=residual,
        raw=raw,
        channel=channel,
        chunk=chunk,
        overlap=overlap,
        model_rate=model_rate,
        precision=precision,
        device=device,
        threads=threads,
    )
    separator = create_separator()
    with suppress(UsageError):  # these defaults do not apply to a model whose track count is fixed
        # One reference, or one per voice, scores target speakers and says nothing about the others.
        if not count.is_specified and len(request.references) > max(len(voices), 1):
            separator = create_separator(speakers=len(request.references))
        # With voices the clustering stays unbounded, or it would merge other speakers into their tracks.
        elif output == STDOUT and not (
            count.exact or count.maximum or voices or separator.capabilities.needs_video
        ):
            separator = create_separator(max_speakers=separator.layout.min_source_count)
    run_batch(separator, request)


def _parse_voices(values: list[str]) -> dict[str, str]:
    """Map each track name to its sample's path. A value that is an existing path is never split at `=`."""
    voices = {}
    for value in values:
        name, _, path = value.partition("=")
        if not path or os.path.exists(value):
            name, path = Path(value).stem, value
        if not path:
            raise UsageError("--voice must be [NAME=]FILE, got an empty string")
        if name in voices:
            raise UsageError(f"--voice names must be distinct, got {name!r} twice; write NAME=FILE")
        voices[name] = path
    return voices
