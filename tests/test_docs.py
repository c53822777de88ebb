"""The docs' examples run, and the wheel works outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from sepcli import Separator
from sepcli.data.rttm import format_rttm
from sepcli.metrics.si_snr import compute_si_snr
from tests import score_tables
from tests.support import EXAMPLE, ROOT, list_files, read_audio, run_cli, run_ffmpeg, write_corpus
from tests.synthetic_video import render_talking_face, write_test_video

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_examples(language):
    pages = [page for page in PAGES if page.name != "recipes.md"]  # tests/test_recipes.py runs that page
    blocks = {
        page.name: re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL) for page in pages
    }
    return {name: "\n".join(matches) for name, matches in blocks.items() if matches}


@pytest.fixture
def example_files(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    shutil.copytree(EXAMPLE, "docs/example")
    write_corpus()
    copies = {
        "mix": [
            "mix.wav",
            "test/mix/x.wav",
            "other-tool/x_est1.wav",
            "other-tool/x_est2.wav",
            "calls/b c.wav",
        ],
        "cards": ["a.wav", "alice.wav", "test/s1/x.wav"],
        "caller": ["b.wav", "test/s2/x.wav"],
    }
    for name, paths in copies.items():
        for path in map(Path, paths):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(EXAMPLE / f"{name}.wav", path)
    Path("calls/a").mkdir(), Path("test/rttm").mkdir()
    Path("test/rttm/x.rttm").write_text(format_rttm("x", {"cards": [(0, 5.25)], "caller": [(0, 5.25)]}))
    run_ffmpeg("-i", "mix.wav", "calls/a/x.m4a")
    run_ffmpeg("-i", "mix.wav", "-c:a", "flac", "talk.mkv")
    voices = [read_audio(f"{name}.wav") for name in "ab"]
    write_test_video("talk.mp4", list(map(render_talking_face, ("hopper", "collins"), voices)), sum(voices))


@pytest.mark.skipif(not all(map(shutil.which, ("ffmpeg", "sox", "jq"))), reason="needs ffmpeg, sox and jq")
@pytest.mark.parametrize("page", read_examples("sh"))
def test_shell_examples_run(example_files, page):
    initial_files = list_files(".")
    subprocess.run(
        ["bash", "-euo", "pipefail", "-c", read_examples("sh")[page]], check=True, stdin=subprocess.DEVNULL
    )
    assert len(list_files(".")) > len(initial_files)
    if page == "usage.md":
        assert read_audio("tracks.flac").shape == (84000, 2) and read_audio("second.wav").shape == (64000,)
        assert list_files("found") == ["a/x_s1.wav", "a/x_s2.wav"]
        assert list_files("parallel") == list_files("sharded") == list_files("out")
        assert sorted(Path("spoken.txt").read_text().splitlines()) == [
            f"out/{name}" for name in list_files("out")
        ]


def test_python_examples_run(example_files):
    exec("\n".join(read_examples("python").values()), {})
    assert len(read_audio("first.wav")) == 84000


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", *sorted((ROOT / "weights").glob("*.md"))],
    ids=lambda page: page.name,
)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists()
        assert not anchor or re.search(rf"(?im)^#+ {anchor.replace('-', '[ -]')}$", path.read_text())


@pytest.mark.parametrize("page", score_tables.PAGES, ids=lambda page: page.name)
def test_quoted_scores_match_their_sources(page):
    text, scores = page.read_text(), score_tables.read_scores()
    assert text == score_tables.render_page(text, scores), "run: python -m tests.score_tables"
    scores["sandglasset"]["dev-2mix"] = scores["av"]["dev-faces-new"] = 99.9
    assert score_tables.render_page(text, scores).count("99.9") == 1


def test_wheel_separates_outside_the_checkout_without_ffmpeg():
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True
    )
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        wheel.extractall("site")
    environment = {"PYTHONPATH": "site", "PATH": ""}

    def run_installed(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "sepcli", *arguments], env=environment, check=True, capture_output=True
        ).stdout

    assert b"site/sepcli/weights/sandglasset.safetensors" in run_installed("models", "pull", "sandglasset")
    run_installed("separate", EXAMPLE / "mix.wav")
    assert (
        compute_si_snr(
            sum(read_audio(f"separated/mix_s{number}.wav") for number in (1, 2)),
            read_audio(EXAMPLE / "mix.wav"),
        )
        > 10
    )
    assert Path("site/sepcli/evaluation/page.html").exists()


def test_training_example_in_the_help_runs():
    write_corpus()
    Path("speech").rename("my-speech")
    example = re.search(r"sepcli (train sandglasset.*?}')", run_cli("train", "--help").stdout, re.DOTALL)[1]
    run_cli(*shlex.split(example.replace("\\", "")), "--set", "train.steps=1")
    assert Separator("runs/sandglasset")(EXAMPLE / "mix.wav").shape == (2, 84000)
    assert re.search("bundled ones are .*sandglasset", run_cli("train", "sandglaset", status=1).stderr, re.S)
