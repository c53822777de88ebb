"""`sepcli models`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from sepcli.cli import flags
from sepcli.cli.terminal import escape_unprintable, print_json, print_table
from sepcli.errors import SepcliError, UsageError

ModelName = Annotated[
    str, Argument(metavar="MODEL", help="A bundled name, a file, a directory, or hf:OWNER/REPO[@REVISION].")
]
OutputFile = Annotated[Path, Option("--output", "-o", metavar="FILE", help="The file to write.")]


def list_models_by_default(context: Context, json: flags.Json = False) -> None:
    """List, inspect, download, convert and export models.

    Example: sepcli models show sandglasset
    """
    if context.invoked_subcommand is None:
        list_models(json)


def list_models(json: flags.Json = False) -> None:
    """List the bundled and the well-known models.

    Example: sepcli models list --json
    """
    from sepcli.checkpoints.listing import list_entries

    if json:
        print_json([entry.to_json() for entry in list_entries()])
        return
    rows = [
        (
            entry.name,
            entry.licence,
            f"{entry.score:.1f} on {entry.test_set} ({entry.scored_by})" if entry.score is not None else "-",
            entry.sample_rate,
            entry.speaker_count,
            f"{entry.megabytes:.1f}",
        )
        for entry in list_entries()
    ]
    print_table(
        ("Model", "Licence", "SI-SNRi in dB (measured by)", "Hz", "Speakers", "MB"), rows, text_column_count=3
    )


def show_model(name: ModelName, model_rate: flags.ModelRate = None, json: flags.Json = False) -> None:
    """Show a model's config and, if bundled, its card.

    Example: sepcli models show conv-tasnet
    """
    from sepcli.checkpoints import registry
    from sepcli.models import get_architecture_name

    location = registry.locate_model(name)
    model = registry.load_model_files(location, model_rate)
    properties: dict[str, Any] = {
        "name": name,
        "files": [str(path) for path in location.files],
        "architecture": get_architecture_name(model.network),
        "rate": model.sample_rate,
        "causal": model.capabilities.is_causal,
        "parameters": sum(parameter.numel() for parameter in model.network.parameters()),
        "config": asdict(model.network.config),
    }
    if json:
        print_json(properties)
        return
    config = properties.pop("config")
    print_table(("Key", "Value"), (properties | config).items(), text_column_count=2)
    if name in (*registry.BUNDLED_MODELS, registry.SPEAKER_ENCODER):
        print(f"\n{(registry.WEIGHTS_DIRECTORY / f'{name}.md').read_text(encoding='utf-8')}")


def pull_model(name: ModelName, model_rate: flags.ModelRate = None) -> None:
    """Download a model for offline use.

    Checks that it loads, and prints the paths of its files.

    Example: sepcli models pull hf:speechbrain/sepformer-libri2mix
    """
    from sepcli.checkpoints import registry

    location = registry.locate_model(name)
    registry.load_model_files(location, model_rate)
    for path in location.files:
        print(escape_unprintable(path))


def convert_model(
    name: ModelName,
    output: OutputFile,
    float16: Annotated[
        bool, Option("--float16", help="Store the weights as float16, which halves the file.")
    ] = False,
    model_rate: flags.ModelRate = None,
    overwrite: flags.Overwrite = False,
) -> None:
    """Save any model as one sepcli weights file.

    Example: sepcli models convert best_model.pth -o mine.safetensors
    """
    import torch

    from sepcli.checkpoints import format as weights
    from sepcli.checkpoints import registry

    location = registry.locate_model(name)
    _check_output_file(output, location.files, overwrite)
    dtype = torch.float16 if float16 else torch.float32
    weights.save_weights(registry.load_model_files(location, model_rate), output, dtype)
    print(escape_unprintable(output))


def export_model(
    name: ModelName,
    output: OutputFile,
    format: Annotated[
        str,
        Option(
            "--format",
            metavar="onnx|int16|int8",
            help="An ONNX graph, or the denoiser's weights in fixed point.",
        ),
    ] = "onnx",
    seconds: Annotated[
        float | None,
        Option(
            metavar="S",
            min=0.001,
            max=120,
            help="The graph's input length: by default 0.02 for a causal model, else 4.",
        ),
    ] = None,
    measure: Annotated[
        Path | None,
        Option(metavar="DIR", help="Score the fixed-point weights and the float32 weights on this data set."),
    ] = None,
    model_rate: flags.ModelRate = None,
    overwrite: flags.Overwrite = False,
) -> None:
    """Write a model as ONNX, or the denoiser as fixed-point weights.

    \b
    Examples:
      sepcli models export conv-tasnet-causal -o stream.onnx
      sepcli models export denoiser --format int16 -o denoiser-int16.safetensors --measure dev-noisy
    """
    from sepcli.checkpoints import registry
    from sepcli.data.layouts import find_items

    if format not in ("onnx", "int16", "int8"):
        raise UsageError(f"--format must be onnx, int16 or int8, got {format!r}")
    if measure and format == "onnx":
        raise UsageError("--measure needs --format int16 or int8, got onnx")
    location = registry.locate_model(name)
    items = find_items(measure) if measure else []
    dataset_paths = [measure, *(path for item in items for path in item.paths)] if measure else []
    _check_output_file(output, [*location.files, *dataset_paths], overwrite)
    model = registry.load_model_files(location, model_rate)
    if format == "onnx":
        from sepcli.export.onnx import export_onnx

        snr_db = export_onnx(model, output, seconds)
        print(f"{escape_unprintable(output)}: ONNX Runtime agrees with torch to {snr_db:.0f} dB")
        return
    from sepcli.export import fixed_point

    fixed_point.export_fixed_point(model, int(format[3:]), output)
    print(escape_unprintable(output))
    if items:
        scores = fixed_point.measure_si_snri(model, output, items)
        print_table(
            ("Arithmetic", "SI-SNRi (dB)"),
            [(kind, f"{value:.3f}") for kind, value in zip(("float32", format), scores, strict=True)],
        )


def _check_output_file(path: Path, inputs: Sequence[Path], overwrite: bool) -> None:
    from sepcli.batch.protection import ProtectedFiles, check_output_path

    check_output_path(path, ProtectedFiles(inputs))
    if path.exists() and not overwrite:
        raise SepcliError(f"{path} exists; move it, or pass --overwrite to replace it")
