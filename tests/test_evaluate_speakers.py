"""`sepcli evaluate` on conversations: any speaker count, DER, overlaps and paired differences."""

import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sepcli import Separator
from sepcli.data.rttm import format_rttm
from sepcli.metrics.der import compute_diarization_errors
from sepcli.metrics.si_snr import compute_si_snr
from tests.support import RATE, generate_noise, imports_torch, run_cli, run_cli_json, write_audio


def write_rttm(path, turns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(format_rttm(Path(path).stem, turns))


def write_item(name, references, mixture=None):
    """Each speaker's turn is the second that has their index."""
    write_audio(f"set/mix/{name}.wav", references.sum(0) if mixture is None else mixture, subtype="FLOAT")
    for index, reference in enumerate(references, 1):
        write_audio(f"set/s{index}/{name}.wav", reference, subtype="FLOAT")
    write_rttm(f"set/rttm/{name}.rttm", {f"s{row}": [(row, row + 1)] for row in range(len(references))})


def write_estimates(name, tracks, directory="other"):
    for index, track in enumerate(tracks, 1):
        write_audio(f"{directory}/{name}_s{index}.wav", track, subtype="FLOAT")


def write_meetings(*speaker_counts):
    """Write estimates that improve by 20 dB, in reverse order, and return the references."""
    items = {f"m{count}": generate_noise((count, RATE // 2), count) for count in speaker_counts}
    for name, references in items.items():
        write_item(name, references)
        write_estimates(name, (0.9 * references + 0.1 * references.sum(0))[::-1])
    return items


def run_evaluate(*flags, status=0):
    return run_cli_json("evaluate", "set", "--estimates", "other", *flags, status=status)[0]


def read_csv(path="x.csv"):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_counts_may_differ_between_files_and_an_unmixed_one_is_excluded():
    write_meetings(1, 2, 12)
    report = run_evaluate("--csv", "x.csv", "--html", "x.html")
    assert report["si_snri"] == pytest.approx(20, abs=0.3) and report["statistics"]["si_snri"]["files"] == 2
    assert [report[key] for key in ("failed", "unscored", "unmixed", "count_accuracy")] == [0, 0, 1, 100]
    assert [(row["expected_speaker_count"], bool(row["si_snri"])) for row in read_csv()] == [
        ("1", False),
        ("12", True),
        ("2", True),
    ]


@pytest.mark.parametrize("path", ["s3/m3.wav", "s2/m3.wav", "rttm/m3.rttm"])
def test_reference_is_missing_unless_the_rttm_accounts_for_it(path):
    write_meetings(3, 4)
    os.remove(f"set/{path}")
    report = run_evaluate(status=1)
    assert report["unscored"] == 1 and {problem["kind"] for problem in report["problems"]} == {"missing"}


@pytest.mark.parametrize("is_file_removed", [False, True])
def test_speaker_with_no_track_has_zero_si_snri_under_auto_and_fails_otherwise(is_file_removed):
    write_meetings(2, 4)
    os.remove("other/m4_s4.wav") if is_file_removed else write_audio("other/m4_s4.wav", np.zeros(RATE // 2))
    report = run_evaluate("--speakers", "auto", "--html", "x.html")
    assert report["si_snri"] == pytest.approx((20 + 15) / 2, abs=0.3)
    assert (report["failed"], report["count_accuracy"]) == (0, 50)
    report = run_evaluate(status=int(is_file_removed))
    assert report["failed"] == 1 and report["si_snri"] < 14


def test_file_with_no_estimate_fails_under_auto():
    write_meetings(2, 3)
    os.remove("other/m2_s1.wav"), os.remove("other/m2_s2.wav")
    report = run_evaluate("--speakers", "auto", "--csv", "x.csv", status=1)
    assert report["failed"] == 1 and float(read_csv()[0]["si_snr"]) == -40


@pytest.mark.parametrize(
    ("counts", "flags", "expected"),
    [
        ((1, 2, 4), [], {"m1": (1, False), "m2": (2, False), "m4": (4, False)}),
        ((2, 4), ["--speakers", "auto"], {"m2": (None, False), "m4": (None, False)}),
        ((2, 4), ["--speakers", 3], {"m2": (3, False), "m4": (3, False)}),
        ((1,), [], {"m1": (None, True)}),
        ((1,), ["--model", "wiener"], {"m1": (None, True)}),
        ((1,), ["--model", "conv-tasnet"], {"m1": (1, False)}),
    ],
    ids=str,
)
def test_model_is_given_each_files_count(monkeypatch, counts, flags, expected):
    calls, separate = {}, Separator.__call__

    def record_call(separator, path):
        calls[path.stem] = (separator.options.speakers, separator.options.denoise)
        return separate(separator, path)

    monkeypatch.setattr(Separator, "__call__", record_call)
    write_meetings(*counts)
    run_cli("evaluate", "set", *flags, status=int(flags == ["--speakers", 3]))
    assert calls == expected


def test_overlap_score_ignores_the_time_in_which_one_speaker_talks():
    references = generate_noise((2, 9 * RATE))
    references[0, 5 * RATE :] = references[1, : 4 * RATE] = 0
    estimates, overlap = references.copy(), slice(4 * RATE, 5 * RATE)
    estimates[:, overlap] += 0.5 * references[::-1, overlap]
    write_item("x", references), write_estimates("x", estimates)
    report = run_evaluate()
    whole = compute_si_snr(estimates, references) - compute_si_snr(references.sum(0), references)
    assert report["si_snri"] == pytest.approx(whole.mean(), abs=0.01) and report["si_snri"] > 12
    assert report["overlap_si_snri"] == pytest.approx(6.02, abs=0.6)
    references[0, 3 * RATE :] = 0
    write_item("x", references)
    assert run_evaluate()["overlap_si_snri"] is None


def test_paired_difference_is_in_every_report():
    for index, leak in enumerate((0.3, 0.1, 0.01)):
        write_item(str(index), references := generate_noise((2, RATE), index))
        write_estimates(str(index), references + leak * references[::-1])
        write_estimates(str(index), references + leak / 2 * references[::-1], "better")
    first, second = run_evaluate("--estimates", "better", "--csv", "x.csv", "--html", "x.html")["systems"]
    assert (first["baseline"], first["differences"], second["baseline"]) == (None, {}, "other")
    difference = second["differences"]["si_snri"]
    assert difference["interval"] == pytest.approx([6.02, 6.02], abs=0.05)
    assert np.ptp(second["statistics"]["si_snri"]["interval"]) > 20
    cells = [row["si_snri_difference"] for row in read_csv()]
    assert cells[:3] == [""] * 3 and np.mean(np.float64(cells[3:])) == pytest.approx(
        difference["mean"], abs=1e-3
    )
    table = run_cli("evaluate", "set", "--estimates", "other", "--estimates", "better").stdout
    interval = "{:.2f} to {:.2f}".format(*difference["interval"])
    assert interval in table and interval in Path("x.html").read_text()


@pytest.fixture
def annotated_recordings():
    """10 s of errors in 25 s of speech: 3 s missed, 5 s of false alarms and 2 s confused."""
    turns = {
        "long": ({"a": [(0, 10)], "b": [(7, 17)]}, {"y": [(0, 10), (15, 17)], "x": [(10, 15)]}),
        "short": ({"a": [(0, 5)]}, {"z": [(0, 6)]}),
        "silent": ({}, {"z": [(1, 5)]}),
    }
    for name, (reference, hypothesis) in turns.items():
        write_audio(f"set/{name}.flac", generate_noise(RATE // 2))
        write_rttm(f"set/{name}.rttm", reference), write_rttm(f"other/{name}.rttm", hypothesis)


@pytest.mark.parametrize("layout", ["beside", "rttm/", "mix/ and rttm/"])
def test_der_is_pooled_over_files(annotated_recordings, layout):
    for directory, pattern in {"rttm": "*.rttm", "mix": "*.flac"}.items():
        if f"{directory}/" in layout:
            Path("set", directory).mkdir()
            for path in list(Path("set").glob(pattern)):
                shutil.move(path, f"set/{directory}")
    report = run_evaluate("--csv", "x.csv", "--html", "x.html")
    keys = ("der", "der_missed", "der_false_alarm", "der_confusion", "count_accuracy")
    assert [report[key] for key in keys] == pytest.approx([40, 12, 20, 8, 200 / 3])
    assert [row["der"] for row in read_csv()] == ["25.0", "20.0", ""] and "si_snri" not in report
    assert "<b>40.00</b>" in Path("x.html").read_text() and report["failed"] == 0


def test_der_of_files_does_not_import_torch(annotated_recordings):
    assert not imports_torch("evaluate", "set", "--estimates", "other", "--metrics", "der")


def test_missing_hypothesis_misses_all_speech_and_a_malformed_reference_is_unscored(annotated_recordings):
    os.remove("other/short.rttm"), Path("set/long.rttm").write_text("SPEAKER long 1 x\n")
    report = run_evaluate(status=1)
    assert report["problem_counts"] == {"missing": 1, "unreadable": 1} and report["unscored"] == 1
    assert (report["der_missed"], report["der_false_alarm"]) == (100, 80)


def test_der_of_a_model_scores_its_own_turns(voices):
    write_audio("set/x.wav", voices)
    run_cli("separate", "set/x.wav", "--rttm", "-o", "other")
    write_rttm("set/x.rttm", {"a": [(0, 5.25)], "b": [(0, 5.25)]})
    files, model = run_evaluate("--model", "conv-tasnet")["systems"]
    assert 0 < model["der"] == pytest.approx(files["der"]) and model["der"] < 30
    assert model["count_accuracy"] == 100


def test_der_is_added_to_the_scores_of_the_tracks():
    write_meetings(2)
    assert run_evaluate("--metrics", "der")["problem_counts"] == {"no metric": 1}
    write_rttm("other/m2.rttm", {"x": [(0, 2)]})
    report = run_evaluate("--metrics", "der")
    assert report["der"] == 50 and report["si_snri"] == pytest.approx(20, abs=0.3)
    assert (
        "would replace the input"
        in run_cli(
            "evaluate", "set", "--oracle", "irm", "--csv", "set/rttm/m2.rttm", "--overwrite", status=1
        ).stderr
    )
    shutil.rmtree("set/rttm")
    assert "der needs rttm/<name>.rttm" in run_cli("evaluate", "set", "--metrics", "der", status=2).stderr


TURNS = st.dictionaries(
    st.sampled_from("abc"),
    st.lists(
        st.tuples(st.integers(0, 20), st.integers(1, 5)).map(lambda x: (x[0], sum(x))), min_size=1, max_size=4
    ),
)


@given(TURNS, TURNS)
def test_missed_speech_and_false_alarms_equal_a_count_by_second(hypothesis, reference):
    actual, expected = (
        np.array([sum(any(a <= t < b for a, b in x) for x in turns.values()) for t in range(25)])
        for turns in (hypothesis, reference)
    )
    errors = compute_diarization_errors(hypothesis, reference)
    assert (errors.missed, errors.false_alarm, errors.reference) == (
        (expected - actual).clip(0).sum(),
        (actual - expected).clip(0).sum(),
        expected.sum(),
    )
    assert compute_diarization_errors({key * 2: x for key, x in reference.items()}, reference).confusion == 0
