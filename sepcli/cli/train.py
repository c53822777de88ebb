"""`sepcli train`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sepcli.cli import flags
from sepcli.cli.terminal import escape_unprintable, print_json, print_stderr, show_progress


def train_model(
    recipe: Annotated[Path, Argument(metavar="RECIPE", help="A TOML file, or a bundled recipe's name.")],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="DIR",
            help="The run directory; an existing run resumes. By default, runs/<recipe>.",
        ),
    ] = None,
    minutes: Annotated[float | None, Option(metavar="N", help="The whole run's wall-clock budget.")] = None,
    start_from: Annotated[str | None, Option(metavar="MODEL", help="Fine-tune these weights.")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a recipe key. Repeatable.")
    ] = None,
    device: flags.Device = "auto",
    threads: flags.Threads = None,
    json: flags.Json = False,
    quiet: flags.Quiet = False,
) -> None:
    """Train or fine-tune a model on your own recordings.

    \b
    Examples:
      sepcli train sandglasset --start-from sandglasset --minutes 60 \\
          --set 'data={speech=["my-speech"], noise=[], rooms=[], dev=[]}'
      torchrun --nproc-per-node 4 -m sepcli train my-recipe.toml
    """
    from sepcli.checkpoints.registry import locate_recipe
    from sepcli.training.recipe import read_recipe

    parsed_recipe = read_recipe(locate_recipe(recipe), settings or (), start_from, minutes)

    import torch

    from sepcli.machine import get_cpu_count
    from sepcli.training import loop

    torch.set_num_threads(max(threads or get_cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1))
    run_directory = output or Path("runs", recipe.stem)
    is_first_rank = os.environ.get("RANK", "0") == "0"

    def print_row(row: loop.CurveRow) -> None:
        if json:
            print_json(row)
        elif not quiet:
            print_stderr("  ".join(f"{key} {value}" for key, value in row.items() if value is not None))

    with show_progress(quiet or not is_first_rank) as update_progress:
        loop.train_recipe(
            parsed_recipe,
            run_directory,
            device,
            lambda fraction: update_progress(fraction, "training"),
            print_row,
        )
    if is_first_rank and not json:
        print(escape_unprintable(run_directory / "weights.safetensors"))
