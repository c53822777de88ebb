"""The `sepcli` command. Command modules import the library only when they run."""

import atexit
import functools
import gc
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from sepcli import __version__
from sepcli.cli import denoise, evaluate, mix, models, separate, stream, train
from sepcli.cli.help import Command
from sepcli.cli.terminal import print_stderr
from sepcli.errors import SepcliError, UsageError

SIGPIPE = 13


def wrap_with_exit_status(command: Callable[..., None]) -> Callable[..., None]:
    """Turn each expected exception into one line on standard error and an exit status."""

    @functools.wraps(command)
    def run_command(*args: Any, **kwargs: Any) -> None:
        try:
            try:
                command(*args, **kwargs)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            _discard_stdout()
            raise typer.Exit(128 + SIGPIPE) from None
        except KeyboardInterrupt:
            raise typer.Exit(128 + signal.SIGINT) from None
        except SepcliError as error:
            print_stderr(f"sepcli: {error}")
            raise typer.Exit(2 if isinstance(error, UsageError) else 1) from None
        except OSError as error:
            print_stderr(f"sepcli: {error.filename or 'cannot write'}: {error.strerror or error}")
            if error.filename is None:
                _discard_stdout()
            raise typer.Exit(1) from None

    return run_command


def _discard_stdout() -> None:
    """Python would retry the failed write at exit, and print the error."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _create_typer() -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"sepcli {__version__}")
        raise typer.Exit


app, models_app = _create_typer(), _create_typer()


@app.callback(no_args_is_help=True)
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Separate a recording of overlapping speech into one WAV per speaker.

    Example: sepcli separate mix.wav
    """


COMMANDS: dict[str, Callable[..., None]] = {
    "separate": separate.separate_recordings,
    "denoise": denoise.denoise_recordings,
    "stream": stream.process_stream,
    "evaluate": evaluate.evaluate_dataset,
    "mix": mix.generate_mixtures,
    "train": train.train_model,
}
MODEL_COMMANDS: dict[str, Callable[..., None]] = {
    "list": models.list_models,
    "show": models.show_model,
    "pull": models.pull_model,
    "convert": models.convert_model,
    "export": models.export_model,
}
for group, commands in ((app, COMMANDS), (models_app, MODEL_COMMANDS)):
    for name, function in commands.items():
        group.command(name, cls=Command)(wrap_with_exit_status(function))
models_app.callback(invoke_without_command=True)(wrap_with_exit_status(models.list_models_by_default))
app.add_typer(models_app, name="models")


def main() -> None:
    # Chunks are processed in parallel, so BLAS threads would only oversubscribe the cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Importing torch creates about a million long-lived objects, so run the garbage collector rarely.
    gc.set_threshold(200_000)
    signal.signal(signal.SIGTERM, lambda signal_number, frame: sys.exit(128 + signal_number))
    exit_statuses: list[object] = []
    atexit.register(_skip_teardown, exit_statuses)  # registered first, so it runs last
    try:
        app(prog_name="sepcli")
    except SystemExit as exit_request:
        exit_statuses.append(exit_request.code)
        raise


def _skip_teardown(exit_statuses: list[object]) -> None:
    """After a success, exit without destroying torch's objects, which takes longer than a short clip."""
    if exit_statuses in ([0], [None]):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)
