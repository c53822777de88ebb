"""`sepcli evaluate`: layouts, problems and reports."""

import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sepcli.metrics.si_snr import score_estimates
from sepcli.tables import write_table
from tests.support import imports_torch, run_cli, run_cli_json, write_audio

NAMES = ("a_1.7_b_-1.7", "a_1.7_b_-1.8", "=1+1 <img src=x onerror=alert(1)>")


@pytest.fixture
def write_dataset(voices):
    """Return a function that writes a data set and estimates, and returns their mean SI-SNRi."""

    def write_files(mixtures=("mix",), sources=("s1", "s2"), estimate="{name}_est{n}.wav"):
        scores = []
        for index, name in enumerate(NAMES):
            references = voices[:, 20000 * index :][:, :30000]
            estimates = references + (0.3 / (index + 1)) * references[::-1]
            for directory in mixtures:
                write_audio(f"set/{directory}/{name}.wav", references.sum(0), subtype="FLOAT")
            for directory, signal in zip(sources, references, strict=False):
                write_audio(f"set/{directory}/{name}.flac", signal)
            for n, signal in enumerate(estimates[: len(sources)][::-1], 1):
                write_audio("other/" + estimate.format(name=name, n=n), signal, subtype="FLOAT")
            scores.append(
                score_estimates(estimates, references[: len(sources)], references.sum(0)).si_snri.mean()
            )
        return pytest.approx(np.mean(scores), abs=1e-4)

    return write_files


def run_evaluate(*flags, dataset="set", status=0):
    return run_cli_json("evaluate", dataset, "--estimates", "other", *flags, status=status)[0]


@pytest.mark.parametrize(
    ("mixtures", "sources", "estimate"),
    [
        ("mix", ("s1", "s2"), "{name}_est{n}.wav"),
        ("mix_clean", ("s1", "s2"), "{name}_s{n}.wav"),
        ("mixture", ("source1", "source2"), "s{n}/{name}.wav"),
        ("mix_both_reverb", ("s1_anechoic", "s2_anechoic"), "s{n}/{name}.wav"),
        ("noisy_testset_wav", ("clean_testset_wav",), "{name}.wav"),
        ("noisy", ("clean",), "{name}_speech.wav"),
    ],
)
def test_each_layout_gives_the_expected_score(write_dataset, mixtures, sources, estimate):
    expected = write_dataset([mixtures], sources, estimate)
    Path("set/noise").mkdir()
    report = run_evaluate()
    assert (report["si_snri"], report["files"], report["failed"]) == (expected, 3, 0)
    low, high = report["statistics"]["si_snri"]["interval"]
    assert low < report["si_snri"] < high and "zero-mean" in report["convention"]


def test_several_mixtures_or_references_need_a_flag(write_dataset):
    expected = write_dataset(["mix_both_reverb", "mix_single_reverb"], ("s1_reverb", "s2_reverb"))
    for name in ("s1", "s2"):
        shutil.copytree(f"set/{name}_reverb", f"set/{name}_anechoic")
    assert "--mix: mix_both_reverb, mix_single_reverb" in run_cli("evaluate", "set", status=2).stderr
    assert "--references: anechoic, reverb" in run_cli("evaluate", "set/mix_both_reverb", status=2).stderr
    assert run_evaluate("--mix", "mix_both_reverb", "--references", "reverb")["si_snri"] == expected
    shutil.rmtree("set/s2_reverb"), Path("set/s2_reverb").mkdir()
    assert run_evaluate("--mix", "mix_single_reverb", "--references", "reverb")["failed"] == 0


def test_librimix_csv_with_stale_paths_is_resolved(write_dataset):
    expected = write_dataset()
    rows = [
        {"mixture_ID": "x", "mixture_path": f"/old/min/set/mix/{name}.wav"}
        | {f"source_{n}_path": f"/old/min/set/s{n}/{name}.flac" for n in (1, 2)}
        for name in NAMES
    ]
    write_table(Path("metadata/mixture_test.csv"), rows)
    assert run_evaluate(dataset="metadata/mixture_test.csv")["si_snri"] == expected


FAULTS = {
    "missing estimate": (lambda: os.remove(f"other/{NAMES[0]}_est1.wav"), "missing", 1, 0),
    "silent estimate": (
        lambda: write_audio(f"other/{NAMES[0]}_est1.wav", np.zeros(30000)),
        "silent estimate",
        0,
        0,
    ),
    "short estimate": (
        lambda: write_audio(f"other/{NAMES[0]}_est1.wav", np.ones(9), 8000),
        "mismatched",
        1,
        0,
    ),
    "unreadable estimate": (lambda: Path(f"other/{NAMES[0]}_est1.wav").write_text(""), "unreadable", 1, 0),
    "missing reference": (lambda: os.remove(f"set/s2/{NAMES[0]}.flac"), "missing", 1, 1),
    "missing mixture": (lambda: os.remove(f"set/mix/{NAMES[0]}.wav"), "missing", 1, 1),
    "short reference": (lambda: write_audio(f"set/s2/{NAMES[0]}.flac", np.ones(9) / 2), "mismatched", 1, 1),
    "silent reference": (
        lambda: write_audio(f"set/s2/{NAMES[0]}.flac", np.zeros(30000)),
        "silent reference",
        0,
        0,
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_problems_are_named_and_counted(write_dataset, fault):
    inject_fault, kind, status, unscored_count = FAULTS[fault]
    write_dataset()
    clean = run_evaluate()["si_snr"]
    inject_fault()
    report = run_evaluate("--metrics", "all", status=status)
    assert (report["files"], report["unscored"], report["problem_counts"]) == (3, unscored_count, {kind: 1})
    assert report["failed"] == (kind != "silent reference") and report["problems"][0]["file"] == NAMES[0]
    assert ("estimate" in fault) == (report["si_snr"] < clean - 5)


def test_several_systems_are_scored_and_min_si_snri_is_enforced(write_dataset):
    write_dataset()
    report = run_evaluate("--model", "sandglasset", "--model", "conv-tasnet", "--oracle", "irm")
    assert [system["system"] for system in report["systems"]] == [
        "other",
        "sandglasset",
        "conv-tasnet",
        "oracle irm",
    ]
    assert run_cli_json("evaluate", "set")[0]["si_snri"] == report["systems"][1]["si_snri"] > 3
    assert f"{report['si_snri']:.2f}" in run_cli("evaluate", "set", "--estimates", "other").stdout
    run_evaluate("--min-si-snri", report["si_snri"] - 0.1)
    run_evaluate("--min-si-snri", report["si_snri"] + 0.1, status=1)


def test_scoring_files_does_not_import_torch(write_dataset):
    write_dataset()
    assert not imports_torch(
        "evaluate", "set", "--estimates", "other", "--metrics", "all", "--oracle", "irm", "--html", "x.html"
    )


def test_csv_has_one_row_per_file_and_replaces_only_reports(write_dataset):
    expected = write_dataset()
    run_evaluate("--csv", "scores.csv"), run_evaluate("--csv", "scores.csv")
    rows = list(csv.DictReader(Path("scores.csv").read_text().splitlines()))
    assert np.mean([float(row["si_snri"]) for row in rows]) == expected and rows[0]["file"] == f"'{NAMES[2]}"
    Path("notes.csv").write_text("mine")
    run_cli("evaluate", "set", "--estimates", "other", "--csv", "notes.csv", status=1)
    assert Path("notes.csv").read_text() == "mine"


@given(st.text('=+-@\t\r\n ,"a1', min_size=1, max_size=6))
def test_csv_cells_are_never_formulas(text):
    write_table(Path("x.csv"), [{"text": text, "number": -1.5}])
    with open("x.csv", newline="") as file:
        _, (cell, number) = csv.reader(file)
    assert cell in (text, f"'{text}") and not cell.lstrip().startswith(tuple("=+-@")) and number == "-1.5"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_html_report_renders_and_sorts_in_a_browser(write_dataset):
    from playwright.sync_api import sync_playwright

    write_dataset()
    report = run_evaluate("--html", "report.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        unexpected_events = []
        page.on("dialog", unexpected_events.append), page.on("pageerror", unexpected_events.append)
        page.on(
            "request",
            lambda request: request.url.startswith(("data:", "file:")) or unexpected_events.append(request),
        )
        page.goto(Path("report.html").absolute().as_uri())
        assert f"{report['si_snri']:.2f}" in page.inner_text("#summary")
        assert sum(float(bar.get_attribute("height")) > 0 for bar in page.locator("svg rect").all()) == 3
        page.wait_for_function("[...document.querySelectorAll('audio')].every(a => a.duration > 1.8)")
        assert (
            page.locator("audio").count()
            == page.evaluate("[...document.images].filter(i => i.naturalWidth).length")
            == 15
        )
        for descending in (False, True):
            page.click("#files th:has-text('SI-SNRi')")
            column = [float(text) for text in page.locator("#files td:nth-child(5)").all_inner_texts()]
            assert column == sorted(column, reverse=descending)
        assert NAMES[2] in page.inner_text("#files") and not unexpected_events


@pytest.mark.parametrize("html_path", ["report", "./set/../report"])
def test_csv_and_html_at_one_path_is_a_usage_error(write_dataset, html_path):
    write_dataset()
    error = run_cli("evaluate", "set", "--csv", "report", "--html", html_path, status=2).stderr
    assert "--csv and --html must name different files" in error and not Path("report").exists()


@pytest.mark.parametrize("path", [f"set/s1/{NAMES[0]}.flac", f"other/{NAMES[0]}_est1.wav"])
def test_report_never_replaces_an_input(write_dataset, path):
    write_dataset()
    expected = Path(path).read_bytes()
    error = run_cli("evaluate", "set", "--estimates", "other", "--csv", path, "--overwrite", status=1).stderr
    assert "would replace the input" in error and Path(path).read_bytes() == expected


def test_too_long_report_name_is_rejected_before_scoring(write_dataset):
    write_dataset()
    result = run_cli("evaluate", "set", "--estimates", "other", "--html", "n" * 256, status=1)
    assert "has 256 bytes" in result.stderr and not result.stdout


@pytest.mark.parametrize(("row", "column"), [(",a.wav", "mixture_path"), ("a.wav, ", "source_1_path")])
def test_empty_csv_path_names_the_line_and_the_column(row, column):
    Path("set.csv").write_text(f"mixture_path,source_1_path\na.wav,b.wav\n{row}\n")
    error = run_cli("evaluate", "set.csv", status=1).stderr
    assert error == f"sepcli: set.csv: line 3: expected a path in {column}, got an empty cell\n"


def test_best_estimates_are_found_among_any_number(write_dataset):
    expected = write_dataset()
    for name in NAMES:
        os.rename(f"other/{name}_est1.wav", f"other/{name}_est7.wav")
        for number in (1, 3, 4, 5, 6):
            write_audio(f"other/{name}_est{number}.wav", np.zeros(30000))
    assert run_evaluate()["si_snri"] == expected
