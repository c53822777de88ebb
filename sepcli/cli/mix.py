"""`sepcli mix`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sepcli.cli import flags
from sepcli.cli.terminal import print_json, print_stderr, show_progress
from sepcli.errors import UsageError, prefix_errors
from sepcli.plural import format_count


def generate_mixtures(
    sources: Annotated[
        list[Path], Argument(metavar="SOURCE", help="A CSV, or directories of <speaker>/**/<audio>.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The output directory.")] = Path(
        "mixtures"
    ),
    speakers: Annotated[
        int | None,
        Option(metavar="N", min=1, max=32, help="Speakers in a mixture: by default 2, or all of a CSV's."),
    ] = None,
    count: Annotated[
        int, Option(metavar="N", min=1, help="The number of mixtures to draw from directories.")
    ] = 100,
    conversation: Annotated[
        float | None,
        Option(metavar="SECONDS", min=1, max=4 * 3600, help="Draw conversations of about this length."),
    ] = None,
    min_speakers: Annotated[
        int | None, Option(metavar="N", min=1, help="Give each conversation from N to --speakers speakers.")
    ] = None,
    min_conversation: Annotated[
        float | None, Option(metavar="SECONDS", min=1, help="Draw each length from this to --conversation.")
    ] = None,
    intro: Annotated[
        list[str] | None,
        Option(metavar="DIR", help="Start conversations with non-speech from this directory."),
    ] = None,
    intro_fraction: Annotated[
        float, Option(metavar="0..1", min=0, max=1, help="The fraction of conversations with an intro.")
    ] = 1.0,
    noise: Annotated[
        list[str] | None, Option(metavar="DIR", help="Add noise from this directory or glob pattern.")
    ] = None,
    snr: Annotated[
        tuple[float, float], Option(metavar="LOW HIGH", help="The range of the signal-to-noise ratio, in dB.")
    ] = (5, 25),
    rooms: Annotated[
        list[str] | None,
        Option(metavar="DIR", help="Use impulse responses from this directory or glob pattern."),
    ] = None,
    room_fraction: Annotated[
        float, Option(metavar="0..1", min=0, max=1, help="The fraction of mixtures with reverberation.")
    ] = 1.0,
    video: Annotated[
        bool, Option("--video", help="The sources are videos: stack them horizontally, source 1 on the left.")
    ] = False,
    mode: Annotated[
        str, Option(metavar="min|max", help="Trim to the shortest source, or pad to the longest.")
    ] = "min",
    rate: Annotated[int, Option(metavar="HZ", min=4000, max=192_000, help="The output sample rate.")] = 16000,
    seed: Annotated[int, Option(metavar="N", min=0, help="The same seed draws the same mixtures.")] = 0,
    root: Annotated[
        Path | None, Option(metavar="DIR", help="The base of a CSV's paths. By default, its directory.")
    ] = None,
    noise_root: Annotated[
        Path | None, Option(metavar="DIR", help="Add a CSV's noise_path column, relative to DIR.")
    ] = None,
    json: flags.Json = False,
    overwrite: flags.Overwrite = False,
    quiet: flags.Quiet = False,
) -> None:
    """Generate mixtures and their references, for scoring or training.

    \b
    Examples:
      sepcli mix libri2mix_test-clean.csv --root LibriSpeech -o test
      sepcli mix speech/ --count 500 --noise noise/ --snr 5 15 --rooms rooms/ -o noisy
      sepcli mix speech/ --count 6 --conversation 300 -o talks
      sepcli mix faces/ --video --count 50 -o pairs
    """
    import numpy as np

    from sepcli.data import corpus, mixture_specs, render

    if mode not in ("min", "max"):
        raise UsageError(f"--mode must be min or max, got {mode}")
    if not -100 <= snr[0] <= snr[1] <= 200:
        raise UsageError(
            f"--snr must be LOW HIGH, from -100 to 200 dB with the lower first, got {snr[0]:g} {snr[1]:g}"
        )
    if video and conversation:
        raise UsageError("--video cannot be combined with --conversation")
    if not conversation and (min_speakers or min_conversation or intro):
        raise UsageError("--min-speakers, --min-conversation and --intro need --conversation")
    if len(sources) == 1 and not sources[0].is_dir():
        if conversation:
            raise UsageError(f"--conversation needs directories of speech, got the file {sources[0]}")
        with prefix_errors(sources[0]):
            specs = mixture_specs.read_mixture_specs(sources[0], root or sources[0].parent, noise_root)
    else:
        max_count, speakers = speakers or 2, None
        for flag, low, high in (
            ("speakers", min_speakers, max_count),
            ("conversation", min_conversation, conversation),
        ):
            if low and high and low > high:
                raise UsageError(f"--min-{flag} must be at most --{flag} ({high:g}), got {low:g}")
        speaker_files = list(corpus.find_speakers([str(path) for path in sources], max_count, video).values())
        speaker_counts, intro_paths = (
            range(min_speakers or max_count, max_count + 1),
            corpus.find_files(intro or ()),
        )
        rng, specs = np.random.default_rng(seed), []
        (variation_rng,) = rng.spawn(1)
        for index in range(count):
            speaker_count = int(variation_rng.choice(speaker_counts))
            seconds = conversation and variation_rng.uniform(min_conversation or conversation, conversation)
            spec = mixture_specs.draw_mixture_spec(
                f"{index + 1:05}", speaker_files, speaker_count, seconds, rng
            )
            if intro_paths and variation_rng.random() < intro_fraction:
                spec = mixture_specs.prepend_intro(spec, intro_paths, variation_rng)
            specs.append(spec)
    config = render.MixingConfig(
        sample_rate=rate,
        pad_to_longest=mode == "max",
        max_speakers=speakers,
        noise=noise or (),
        snr_db=snr,
        rooms=rooms or (),
        room_probability=room_fraction,
        seed=seed,
        video=video,
    )
    label = format_count(len(specs), "mixture")
    with show_progress(quiet) as update_progress:
        for done_count, _ in enumerate(render.write_dataset(specs, config, output, overwrite), 1):
            update_progress(done_count / len(specs), label)
    if json:
        print_json({"output": str(output), "mixtures": len(specs)})
    elif not quiet:
        print_stderr(f"wrote {label} to {output}")
