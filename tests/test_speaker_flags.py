"""The speaker count's flags, and what `--json` reports about the speakers."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile

from sepcli import Separator
from sepcli.batch.metadata import merge_metadata, read_metadata
from sepcli.batch.writers.plot import get_track_color
from sepcli.diarization.config import MAX_SPEAKERS
from tests.support import DATA, RATE, load_test_speech, run_cli, run_cli_json, write_audio

OLD_TRACK = DATA / "formats/tracks-0.6.1/wav/call_s1.wav"


@pytest.fixture
def multitrack():
    """Write x.wav, with three speakers on a channel each, who start 2 s apart and talk for 3 s."""
    clips = load_test_speech("cards", "caller", "reader", samples=3 * RATE)
    channels = np.array([np.pad(x, (2 * RATE * row, 2 * RATE * (2 - row))) for row, x in enumerate(clips)])
    write_audio("x.wav", channels, subtype="FLOAT")
    write_audio("reader.wav", load_test_speech("reader")[3 * RATE :])
    return channels


def run_to_stdout(*arguments, **keywords):
    result = run_cli("separate", *arguments, "-o", "-", **keywords)
    return soundfile.read(io.BytesIO(result.stdout_bytes), always_2d=True)[0].T, result.stderr


@pytest.mark.parametrize(
    ("flags", "track_count"),
    [
        ([], 2),
        (["--speakers", "auto"], 2),
        (["--speakers", 1], 1),
        (["--speakers", 5], 5),
        (["--min-speakers", 4], 4),
        (["--max-speakers", 6], 2),
        (["--ref", "x.wav"] * 4, 4),
        (["--ref", "x.wav"] * 2 + ["--speakers", 3], 3),
        (["--ref", "x.wav"], 2),
    ],
    ids=str,
)
def test_flags_set_the_track_count(voices, flags, track_count):
    (result,) = run_cli_json("separate", write_audio("x.wav", voices[0, : 2 * RATE]), *flags)
    assert len(result["outputs"]) == len(result["speech_seconds"]) == track_count
    assert result["speaker_count"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--speakers", "two"], "must be auto or an integer, got 'two'"),
        (["--speakers", 0], "between 1 and 32, got 0"),
        (["--speakers", 2, "--max-speakers", 3], "cannot be combined"),
        (["--min-speakers", 4, "--max-speakers", 3], "at most max_speakers (3), got 4"),
    ],
    ids=str,
)
def test_invalid_count_is_a_usage_error(write_clip, flags, message):
    assert message in run_cli("separate", write_clip("x.wav"), *flags, status=2).stderr


def test_reference_with_no_track_has_zero_si_snri_under_auto(multitrack):
    write_audio("two.wav", multitrack[:2], subtype="FLOAT")
    flags = [x for row in range(3) for x in ("--ref", write_audio(f"{row}.wav", multitrack[row]))]
    (result,) = run_cli_json("separate", "two.wav", "--speakers", "auto", *flags)
    outputs = [speaker["output"] for speaker in result["speakers"]]
    assert outputs == [*result["outputs"], None] and result["speakers"][2]["si_snri"] == 0


@pytest.mark.parametrize("output", ["separated", "all.wav"])
def test_record_describes_the_speakers_and_is_the_same_when_cached(multitrack, output):
    voices = {"reader": "reader.wav", "june": DATA / "speech/june.flac"}
    arguments = [
        "x.wav",
        "-o",
        output,
        "--residual",
        *(f"--voice={name}={path}" for name, path in voices.items()),
    ]
    (result,), tracks = run_cli_json("separate", *arguments), Separator(voices=voices)("x.wav")
    assert result["speaker_count"] == 3 and result["speech_seconds"] == tracks.speech_seconds
    assert result["speech_seconds"] == pytest.approx([2.6, 0, 2.6, 2.6], abs=0.6)
    assert 0.8 < result["overlap_seconds"] == tracks.overlap_seconds < 2.3
    assert result["voices"] == {
        name: {"found": name == "reader", "similarity": round(match.similarity, 3)}
        for name, match in tracks.voices.items()
    }
    assert run_cli_json("separate", *arguments) == [result | {"status": "skipped"}]


def test_tag_without_the_speaker_fields_is_read():
    metadata = read_metadata(OLD_TRACK)
    assert (metadata.sepcli, metadata.tracks) == ("0.6.1", ["s1", "s2"])
    assert (metadata.speech_seconds, metadata.overlap_seconds, metadata.voices) == ([], None, {})


def test_cached_record_describes_only_the_selected_faces():
    names, template = ["face1", "face2"], read_metadata(OLD_TRACK)
    both = replace(template, tracks=names, active=[True, True], speech_seconds=[1, 2], overlap_seconds=0.5)
    singles = [
        replace(template, tracks=[name], active=[True], speech_seconds=[seconds], overlap_seconds=0)
        for seconds, name in enumerate(names, 1)
    ]
    records = (
        merge_metadata([both], names[1:]),
        merge_metadata([singles[0], both], names),
        merge_metadata(singles, names),
    )
    assert [(record.speech_seconds, record.overlap_seconds) for record in records] == [
        ([2], 0),
        ([1, 2], 0.5),
        ([1, 2], None),
    ]


@pytest.mark.parametrize(
    ("flags", "channel_count"),
    [
        ([], 2),
        (["--speakers", 4], 4),
        (["--min-speakers", 3], 3),
        (["--max-speakers", 5], 5),
        (["--residual"], 3),
    ],
    ids=str,
)
def test_stdout_has_the_same_channel_count_for_a_file_and_a_pipe(multitrack, flags, channel_count):
    path = write_audio("mono.wav", multitrack.sum(0)[RATE : 5 * RATE])
    for name in (path, "-"):
        assert run_to_stdout(name, *flags, stdin=path.read_bytes())[0].shape == (channel_count, 4 * RATE)


def test_stdout_isolates_an_enrolled_speaker_and_sums_the_others(multitrack):
    channels, warnings = run_to_stdout("x.wav", "--voice", "reader.wav")
    assert np.allclose(channels, [multitrack[2], multitrack[:2].sum(0)], atol=1e-6)
    assert "channel 2 also holds s3" in warnings


def test_stdout_puts_other_speakers_in_the_residual_if_every_channel_is_enrolled(multitrack):
    flags = ("--voice", "reader.wav", "--voice", write_audio("cards.wav", load_test_speech("cards")))
    channels, warnings = run_to_stdout("x.wav", *flags, "--residual")
    assert np.allclose(channels, multitrack[[2, 0, 1]], atol=1e-6)
    assert "no speaker's channel holds s3" in warnings and not Path("separated").exists()


def test_every_track_has_its_own_plot_color():
    assert len(set(map(get_track_color, range(MAX_SPEAKERS)))) == MAX_SPEAKERS
