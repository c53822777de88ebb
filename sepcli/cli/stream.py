"""`sepcli stream`."""

import sys
from typing import Annotated

from typer import Option

from sepcli.cli import flags
from sepcli.cli.terminal import print_stderr
from sepcli.errors import SepcliError, UsageError, prefix_errors

ENCODINGS = {"s16le": "<i2", "s32le": "<i4", "f32le": "<f4"}


def process_stream(
    rate: Annotated[
        int,
        Option(metavar="HZ", min=4000, max=768_000, help="The input's sample rate, which the output keeps."),
    ],
    model: flags.Model = "conv-tasnet-causal",
    block_ms: Annotated[
        float, Option(metavar="MS", min=1, max=10_000, help="The duration of each block that is read.")
    ] = 20,
    encoding: Annotated[
        str, Option(metavar="|".join(ENCODINGS), help="The sample format of the input and the output.")
    ] = "s16le",
    max_attenuation: flags.MaxAttenuation = None,
    raw: Annotated[
        bool, Option("--raw", help="The model's own output: no bandwidth extension or DC removal.")
    ] = False,
    model_rate: flags.ModelRate = None,
    quiet: flags.Quiet = False,
) -> None:
    """Separate or denoise a mono PCM stream.

    Reads standard input, and writes one channel per speaker to standard output.

    \b
    Examples:
      arecord -t raw -f S16_LE -r 16000 | sepcli stream --rate 16000 | aplay -f S16_LE -r 16000 -c 2
      sepcli stream --rate 48000 --model denoiser < noisy.raw > speech.raw
    """
    import gc

    import numpy as np

    from sepcli.audio.probe import read_raw_blocks
    from sepcli.audio.write import encode_samples
    from sepcli.inference.streamer import Streamer
    from sepcli.inference.threads import use_single_thread

    if encoding not in ENCODINGS:
        raise UsageError(f"--encoding must be one of {', '.join(ENCODINGS)}, got {encoding!r}")
    if sys.stdout.isatty():
        raise UsageError(
            "stream writes raw PCM: expected a file or a pipe as standard output, got a terminal"
        )
    use_single_thread()
    streamer = Streamer(
        str(model), rate=rate, raw=raw, max_attenuation=max_attenuation, model_rate=model_rate
    )
    dtype, block_length = np.dtype(ENCODINGS[encoding]), round(block_ms * rate / 1000)
    if not quiet:
        print_stderr(
            f"{streamer.speakers} x {encoding} at {rate} Hz; "
            f"latency {1000 * streamer.delay(block_length):.1f} ms"
        )
    gc.freeze()  # a garbage collection over torch's objects would delay a block

    def write_block(tracks: np.ndarray) -> None:
        sys.stdout.buffer.write(encode_samples(tracks.T, dtype).tobytes())
        sys.stdout.buffer.flush()

    remainder = 0
    with prefix_errors("standard input"):
        for data in read_raw_blocks(sys.stdin.buffer, block_length * dtype.itemsize):
            sample_count, remainder = divmod(len(data), dtype.itemsize)
            write_block(streamer.push(np.frombuffer(data, dtype, sample_count)))
        write_block(streamer.flush())
        if remainder:
            raise SepcliError(
                f"the input ended in the middle of a sample: --encoding {encoding} has {dtype.itemsize} "
                f"bytes per sample, got {remainder}"
            )
