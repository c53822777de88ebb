"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Inputs = Annotated[
    list[str] | None,
    Argument(metavar="INPUT", help="Files, directories, or - for standard input.", show_default=False),
]
Output = Annotated[
    str,
    Option(
        "--output",
        "-o",
        metavar="PATH",
        help="The output directory; a .wav or .flac file with one channel per track; "
        "or - for such a WAV on standard output.",
    ),
]
Model = Annotated[
    str | None,
    Option(
        "--model", metavar="MODEL", help="A bundled name, a file, a directory, or hf:OWNER/REPO[@REVISION]."
    ),
]
SecondPass = Annotated[
    str | None,
    Option(metavar="MODEL", help="Separate overlapping speech again with this model, such as tiger."),
]
ModelRate = Annotated[
    int | None,
    Option(metavar="HZ", min=1, help="The model's sample rate, if its file stores none or a wrong one."),
]
Speakers = Annotated[
    str | None,
    Option(
        metavar="auto|N",
        help="The number of speakers. By default, the number of references if there are any, or else auto.",
    ),
]
MinSpeakers = Annotated[int | None, Option(metavar="N", help="A lower bound for --speakers auto.")]
MaxSpeakers = Annotated[int | None, Option(metavar="N", help="An upper bound for --speakers auto.")]
References = Annotated[
    list[Path] | None,
    Option("--ref", metavar="FILE", help="A speaker's clean recording, to score against. Repeatable."),
]
FilesFrom = Annotated[
    str | None,
    Option(metavar="LIST", help="Read input paths, one per line or NUL-separated; - for standard input."),
]
Root = Annotated[
    Path | None, Option(metavar="DIR", help="Mirror each input's path relative to this directory.")
]
NameTemplate = Annotated[
    str, Option("--name", metavar="TEMPLATE", help="A track's file name, from {stem} and {track}.")
]
Format = Annotated[
    str | None, Option("--format", metavar="wav|flac", help="The tracks' file format. By default, wav.")
]
Subtype = Annotated[
    str | None,
    Option(metavar="TYPE", help="PCM_16, PCM_24, PCM_32, FLOAT or DOUBLE. By default, the input's."),
]
Channel = Annotated[int | None, Option(metavar="N", help="Use only this channel, counted from 1.")]
Raw = Annotated[
    bool,
    Option(
        "--raw",
        help="The model's output, scaled to the input: no speaker assignment, gating or bandwidth extension.",
    ),
]
Residual = Annotated[
    bool, Option("--residual", help="Also write the residual, so that the tracks sum to the input.")
]
Plot = Annotated[bool, Option("--plot", help="Also plot the mixture and the tracks as a PNG.")]
MaxAttenuation = Annotated[float | None, Option(metavar="DB", help="The maximum noise attenuation.")]
Chunk = Annotated[float, Option(metavar="SECONDS", help="The duration of each model input.")]
Overlap = Annotated[
    float | None, Option(metavar="SECONDS", help="The overlap between chunks. By default, 1/8 of --chunk.")
]
Precision = Annotated[
    str,
    Option(
        metavar="auto|float32|plain",
        help="auto uses bfloat16 or int8 where the hardware supports it; plain disables all optimizations.",
    ),
]
Device = Annotated[str, Option(metavar="auto|cpu|cuda|mps", help="The device that runs the model.")]
Threads = Annotated[
    int | None, Option(metavar="N", help="The number of threads. By default, one per available core.")
]
Shard = Annotated[str | None, Option(metavar="I/N", help="Process only shard I of N, counted from 1.")]
Cluster = Annotated[str | None, Option(metavar="ADDRESS", help="Run on this dask scheduler's workers.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace existing files, even edited ones, but never an input.")
]
Quiet = Annotated[bool, Option("--quiet", "-q", help="No progress, summary or warnings.")]

DEFAULT_NAME_TEMPLATE = "{stem}_{track}"
