"""`sepcli mix`."""

from pathlib import Path

import numpy as np
import pytest

from tests.support import RATE, compute_snr_db, list_files, read_audio, run_cli, run_cli_json, write_corpus

FIRST_PATH, SECOND_PATH = "speech/reader/chapter/0.flac", "speech/caller/chapter/0.flac"
TABLE = "mixture_ID,source_1_path,source_1_gain,source_2_path,source_2_gain,noise_path,noise_gain\n"
TABLE += f"m.1,{FIRST_PATH},0.5,{SECOND_PATH},2,hiss.wav,0.1\n"


@pytest.fixture(autouse=True)
def write_inputs():
    write_corpus()
    Path("t.csv").write_text(TABLE)


def read_signals(name, directory="mixtures", parts=("mix", "s1", "s2")):
    return np.stack([read_audio(f"{directory}/{part}/{name}.wav") for part in parts])


@pytest.mark.parametrize(
    "export_csv",
    [
        str,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "sep=;\n" + text.replace(",", ";") + ";;;;;;\n",
        lambda text: "My mixtures\n\n" + text.replace(",", "\t").replace("mixture_ID", " MIXTURE_id "),
    ],
)
def test_librimix_row_is_scaled_trimmed_and_summed(export_csv):
    Path("t.csv").write_bytes(export_csv(TABLE).encode())
    run_cli("mix", "t.csv")
    a, b = 0.5 * read_audio(FIRST_PATH)[: len(read_audio(SECOND_PATH))], 2 * read_audio(SECOND_PATH)
    assert np.array_equal(read_signals("m.1"), [a + b, a, b])
    assert "--overwrite" in run_cli("mix", "t.csv", status=1).stderr


def test_max_mode_pads_sources_and_noise_root_adds_the_noise_column():
    run_cli("mix", "t.csv", "--mode", "max", "--noise-root", "noise")
    mixture, a, b = read_signals("m.1")
    assert (
        len(a) == len(read_audio(FIRST_PATH))
        and compute_snr_db((mixture - a - b)[:9000], 0.1 * read_audio("noise/hiss.wav")) > 80
    )


def test_conversation_utterances_begin_at_their_start_times():
    Path("t.csv").write_text(
        f"mixture_ID,source,path,gain,start\nc,1,{SECOND_PATH},1,0\nc,2,{SECOND_PATH},0.5,1.5\nc,1,{SECOND_PATH},1,10\n"
    )
    run_cli("mix", "t.csv")
    mixture, first, second = read_signals("c")
    assert np.array_equal(first[10 * RATE :], read_audio(SECOND_PATH)) and np.array_equal(
        second[24000:][: len(read_audio(SECOND_PATH))], read_audio(SECOND_PATH) / 2
    )
    assert np.array_equal(mixture, first + second)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("m.1", "../m", "must be a valid file name"),
        ("0.5", '"0,5"', "line 2: source_1_gain is '0,5'"),
        ("0.5", "0,5", "line 2 has more cells"),
        ("0.5", "nan", "expected a number"),
        ("reader", "absent", "is missing; --root"),
        (FIRST_PATH, "", "line 2: source_1_path is empty"),
        (SECOND_PATH, "speech", "line 2: source_2_path is the directory speech"),
        ("source_2_gain", "x", "no column source_2_gain"),
        ("0.1\n", "0.1\n" + TABLE.splitlines()[1], "twice"),
    ],
)
def test_invalid_table_reports_the_cause_and_writes_nothing(old, new, cause):
    Path("t.csv").write_text(TABLE.replace(old, new))
    assert cause in run_cli("mix", "t.csv", status=1).stderr and not list_files("mixtures")


def test_seed_determines_noise_and_reverberation():
    for directory, seed in (("a", 1), ("b", 1), ("c", 2)):
        options = ("--count", 3, "--seed", seed, "--noise", "noise", "--rooms", "rooms/*.wav")
        run_cli("mix", "speech", "-o", directory, *options)
    assert np.array_equal(read_signals("00003", "a"), read_signals("00003", "b"))
    assert not np.array_equal(read_signals("00003", "a"), read_signals("00003", "c"))
    assert run_cli_json("evaluate", "a", "--oracle", "irm")[0]["si_snri"] > 6


def test_output_directory_of_another_dataset_is_rejected():
    run_cli("mix", "speech", "--count", 2, "--speakers", 3)
    assert "another dataset" in run_cli("mix", "speech", "--count", 2, "--overwrite", status=1).stderr


def test_noise_has_the_requested_snr():
    run_cli("mix", "speech", "--count", 1, "--speakers", 1, "--noise", "noise", "--snr", 3, 3)
    assert compute_snr_db(*read_signals("00001", parts=("mix", "s1"))) == pytest.approx(3, abs=0.01)


def test_generated_conversation_has_little_overlap():
    run_cli("mix", "speech", "--count", 1, "--speakers", 3, "--conversation", 90)
    is_active = read_signals("00001", parts=("s1", "s2", "s3")) != 0
    assert (
        is_active.shape[1] >= 90 * RATE
        and is_active.any(1).all()
        and 0 < (is_active.sum(0) > 1).mean() < 0.25
    )
