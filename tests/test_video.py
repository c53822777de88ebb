"""`--model av`: one speech track per face."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sepcli import Separator, UsageError
from sepcli.audio.read import load_audio
from sepcli.checkpoints.format import Model
from sepcli.checkpoints.registry import load_model
from sepcli.metrics.si_snr import compute_si_snr, score_estimates
from sepcli.models.audio_visual import AudioVisual
from sepcli.tables import read_table
from sepcli.video.faces import make_invisible_features
from sepcli.video.frames import read_frames
from tests.support import (
    EXAMPLE,
    RATE,
    compute_energy_ratio_db,
    compute_snr_db,
    imports_torch,
    list_files,
    load_test_speech,
    read_audio,
    run_cli,
    run_cli_json,
    run_ffmpeg,
    write_audio,
)
from tests.synthetic_video import SAMPLES_PER_FRAME, identify_face, render_talking_face, write_test_video

AV = ("--model", "av")
LENGTH = 100 * SAMPLES_PER_FRAME


@pytest.fixture(scope="module")
def sources():
    return load_test_speech("reader", "caller", samples=LENGTH)


@pytest.fixture(scope="module")
def panels(sources):
    return [render_talking_face("hopper", sources[0]), render_talking_face("collins", sources[1])]


@pytest.fixture(scope="module")
def shared_video(tmp_path_factory, sources, panels):
    return write_test_video(tmp_path_factory.mktemp("video") / "talk.mp4", panels, sources.sum(0))


@pytest.fixture
def video_path(shared_video):
    return shutil.copy(shared_video, "talk.mp4")


@pytest.fixture(scope="module")
def separator():
    return Separator("av")


def compute_si_snri(tracks, references):
    return score_estimates(np.asarray(tracks), references, references.sum(0), ordered=True).si_snri


def test_each_face_gets_its_speech_and_a_thumbnail(video_path, sources):
    (record,) = run_cli_json("separate", video_path, *AV, "--rttm")
    assert record["outputs"] == ["separated/talk_face1.wav", "separated/talk_face2.wav"]
    assert [identify_face(Image.open(path)) for path in record["thumbnails"]] == ["hopper", "collins"]
    assert compute_si_snri([read_audio(path)[:LENGTH] for path in record["outputs"]], sources).min() > 4
    assert {line.split()[7] for line in Path(record["rttm"]).read_text().splitlines()} == {"face1", "face2"}


def test_assignment_depends_on_lip_motion_not_identity_or_position(separator, sources, panels):
    swapped = separator(write_test_video("swapped.mkv", panels[::-1], sources.sum(0)))
    assert compute_si_snri(swapped, sources[::-1]).min() > 4 and list(map(identify_face, swapped.faces)) == [
        "collins",
        "hopper",
    ]
    crossed_panels = [render_talking_face("hopper", sources[1]), render_talking_face("collins", sources[0])]
    assert (
        compute_si_snri(
            separator(write_test_video("crossed.mkv", crossed_panels, sources.sum(0))), sources[::-1]
        ).min()
        > 4
    )
    frozen = [panel[:1].repeat(len(panel), 0) for panel in panels]
    assert (
        compute_si_snri(separator(write_test_video("frozen.mkv", frozen, sources.sum(0))), sources).mean() < 2
    )


@pytest.mark.parametrize(("names", "min_si_snri"), [(("cards", "reader"), 2), (("cards", "caller"), 0)])
def test_difficult_speaker_pairs_are_assigned_to_their_faces(separator, names, min_si_snri):
    speech = load_test_speech(*names, samples=LENGTH)
    face_panels = [render_talking_face("hopper", speech[0]), render_talking_face("collins", speech[1])]
    tracks = separator(write_test_video("hard.mkv", face_panels, speech.sum(0)))
    matched, swapped = compute_si_snri(tracks, speech), compute_si_snri(tracks, speech[::-1])
    # The second pair's weaker track varies by 0.5 dB with the rounding of the video's colours.
    assert matched.min() > min_si_snri and matched.mean() > 1.5 and (matched - swapped).min() > 5


@pytest.mark.parametrize("visible_index", [0, 1])
def test_visible_speaker_is_separated_from_an_off_screen_speaker(sources, panels, visible_index):
    tracks = Separator("av", face=1, residual=True)(
        write_test_video("one.mkv", [panels[visible_index]], sources.sum(0))
    )
    assert tracks.names == ("face1", "face1-residual")
    assert compute_si_snri(tracks, sources[[visible_index, 1 - visible_index]]).min() > 3


def test_silent_face_gets_a_low_energy_track(separator, sources, panels):
    tracks = separator(
        write_test_video("one.mkv", [panels[0], render_talking_face("collins", 0 * sources[1])], sources[0])
    )
    assert compute_energy_ratio_db(tracks[1], tracks[0]) < -15 and compute_si_snr(tracks[0], sources[0]) > 15


def test_speakers_keep_their_tracks_while_no_face_is_visible(separator):
    sources = np.zeros((2, 300 * SAMPLES_PER_FRAME), np.float32)
    sources[:, :LENGTH] = load_test_speech("reader", "caller", samples=LENGTH)
    sources[1, 120 * SAMPLES_PER_FRAME : 170 * SAMPLES_PER_FRAME] = load_test_speech("caller")[
        -50 * SAMPLES_PER_FRAME :
    ]
    sources[0, 230 * SAMPLES_PER_FRAME :] = load_test_speech("reader")[-70 * SAMPLES_PER_FRAME :]
    face_panels = [
        render_talking_face(name, samples)
        for name, samples in zip(("hopper", "collins"), sources, strict=True)
    ]
    for panel in face_panels:
        panel[85:] = 0
    tracks = separator(write_test_video("slides.mkv", face_panels, sources.sum(0)))
    assert compute_snr_db(tracks[:, LENGTH:], sources[:, LENGTH:]) > 10


class GatingNetwork(AudioVisual):
    """Passes the mixture to a face in the frames where its first outline value is 1."""

    def __init__(self):
        self.__dict__.update(load_model("av").network.__dict__)

    def forward(self, mixture, mouths, outlines, visibility_mask, portraits):
        gates = (outlines[..., 0] * visibility_mask).repeat_interleave(SAMPLES_PER_FRAME, -1)
        return torch.nn.functional.pad(gates, (0, mixture.shape[1] - gates.shape[2])) * mixture[:, None]


class StubFaces:
    """Faces of which one is active in each frame. Each silent face is always or never visible."""

    def __init__(self, face_count, frame_count, rng):
        self.activity_mask = rng.integers(face_count, size=frame_count) == np.arange(face_count)[:, None]
        if face_count > 3:
            self.activity_mask = self.activity_mask[:, np.arange(frame_count) // 20]
        self.visibility_mask = self.activity_mask | (rng.random((face_count, 1)) < 0.5)

    def __len__(self):
        return len(self.visibility_mask)

    def read_features(self, index, start, frame_count):
        features, span = make_invisible_features(frame_count), slice(start, start + frame_count)
        features.outlines[:, 0], features.visibility_mask[:] = (
            self.activity_mask[index, span],
            self.visibility_mask[index, span],
        )
        return features


@given(st.integers(2, 5), st.integers(1, 60000), st.floats(0.5, 1.5), st.integers(0, 99))
def test_frames_are_aligned_with_samples_across_chunks(face_count, length, chunk, seed):
    rng = np.random.default_rng(seed)
    faces, samples = (
        StubFaces(face_count, -(-length // SAMPLES_PER_FRAME), rng),
        rng.normal(0, 0.1, length).astype(np.float32),
    )
    backend = Separator(Model(GatingNetwork(), RATE), chunk=chunk, raw=True, precision="plain").load().backend
    selected_indices = [int(face) for face in rng.permutation(face_count)[: rng.integers(1, face_count + 1)]]
    tracks = np.hstack(list(backend.separate_faces(np.array_split(samples, 3), faces, selected_indices)))
    assert np.allclose(
        tracks,
        samples * faces.activity_mask[selected_indices].repeat(SAMPLES_PER_FRAME, 1)[:, :length],
        atol=1e-3,
    )


def test_rerun_skips_current_tracks_with_and_without_face_option(video_path):
    (single_record,) = run_cli_json("separate", video_path, *AV, "--face", 2)
    assert list_files() == ["talk_face2.jpg", "talk_face2.wav"] and single_record["active"] == [True]
    single_track = read_audio(single_record["outputs"][0])
    (full_record,) = run_cli_json("separate", video_path, *AV)
    assert full_record["status"] == "ok" and np.array_equal(
        read_audio(full_record["outputs"][1]), single_track
    )
    assert run_cli_json("separate", video_path, *AV) == [full_record | {"status": "skipped"}]
    assert run_cli_json("separate", video_path, *AV, "--face", 2) == [single_record | {"status": "skipped"}]
    assert not imports_torch("separate", video_path, *AV)
    Path(full_record["outputs"][1]).unlink()
    assert run_cli_json("separate", video_path, *AV) == [full_record]
    assert "face count, 2, got 3" in run_cli("separate", video_path, *AV, "--face", 3, status=1).stderr
    assert len(list_files()) == 4


@pytest.mark.parametrize("name", ["talk_face2.wav", "talk_face1.jpg"])
def test_other_files_are_not_replaced(video_path, name):
    Path("separated").mkdir()
    Path("separated", name).write_text("user data")
    assert "--overwrite" in run_cli("separate", video_path, *AV, status=1).stderr
    assert list_files() == [name] and Path("separated", name).read_text() == "user data"


@pytest.mark.parametrize(("name", "suffix"), [("x.m4v", ".mp4"), ("x.ts", ".mkv")])
def test_mux_copies_the_video_stream_and_replaces_the_audio(shared_video, name, suffix):
    Path("in").mkdir()
    run_ffmpeg("-i", shared_video, "-c", "copy", path := f"in/{name}")
    (record,) = run_cli_json("separate", path, *AV, "--mux", "-o", "in/out")
    assert record["videos"] == [f"in/out/x_face{n}{suffix}" for n in (1, 2)]
    md5_options = ("-an", "-fps_mode", "passthrough", "-f", "md5", "-")
    for video, track in zip(record["videos"], record["outputs"], strict=True):
        assert run_ffmpeg("-i", video, *md5_options) == run_ffmpeg("-i", path, *md5_options)
        assert compute_si_snr(load_audio(Path(video))[0][:LENGTH], read_audio(track)[:LENGTH]) > 12
    rerun_records = run_cli_json("separate", "in", path, *AV, "--mux", "-o", "in/out")
    assert [(line["input"], line["status"]) for line in rerun_records] == [(path, "skipped")]
    assert len(run_cli_json("separate", "in", path, *AV, "--mux", "-o", "in/out", "--format", "flac")) == 1


def test_mux_preserves_the_video_offset_and_does_not_clip(sources, panels):
    write_test_video("loud.mkv", panels, 3 * sources.sum(0) / np.abs(sources).max())
    (record,) = run_cli_json("separate", "loud.mkv", *AV, "--mux", "--face", 1, "--subtype", "PCM_16")
    assert record["gain_db"] < -3
    assert compute_snr_db(load_audio(Path(record["videos"][0]))[0], read_audio(record["outputs"][0])) > 50
    run_ffmpeg("-i", "loud.mkv", "-vf", "trim=start=0.8", "-fps_mode", "passthrough", "late.ts")
    (record,) = run_cli_json("separate", "late.ts", *AV, "--mux", "--face", 1)
    assert len(list(read_frames(Path(record["videos"][0]), []))) == pytest.approx(100, abs=1)


def test_mux_never_replaces_an_input(video_path):
    other = Path(shutil.copy(video_path, "talk_face2.mp4"))
    record = run_cli_json(
        "separate", video_path, other, *AV, "--mux", "--face", 2, "-o", ".", "--overwrite", status=1
    )[0]
    assert (
        "would replace the input" in record["error"] and other.read_bytes() == Path(video_path).read_bytes()
    )


def test_run_keeps_outputs_of_other_faces_and_models(video_path):
    for flags in ([], [*AV, "--mux"]):
        run_cli("separate", video_path, "--residual", "--rttm", *flags)
    before = set(list_files())
    run_cli("separate", video_path, *AV, "--face", 2, "--chunk", 3, "--rttm")
    assert set(list_files()) == before - {"talk_face2.mp4"} | {"talk_face2.rttm"}
    run_cli("separate", video_path, *AV, "--chunk", 2)
    faces = {f"talk_face{n}.{suffix}" for n in (1, 2) for suffix in ("wav", "jpg")}
    assert set(list_files()) == faces | {"talk_s1.wav", "talk_s2.wav", "talk_residual.wav", "talk.rttm"}


def test_piped_output_has_one_channel_per_face(video_path, sources):
    samples = soundfile.read(io.BytesIO(run_cli("separate", video_path, *AV, "-o", "-").stdout_bytes))[0]
    assert compute_si_snri(samples.T[:, :LENGTH], sources).min() > 4


def test_unsupported_inputs_and_options_are_rejected(video_path, separator):
    assert "no video stream" in run_cli("separate", EXAMPLE / "mix.wav", *AV, status=1).stderr
    assert "not a pipe" in run_cli("separate", "-", *AV, stdin=Path(video_path).read_bytes(), status=1).stderr
    for flags in (
        ["--face", 1],
        ["--mux"],
        [*AV, "--face", 0],
        [*AV, "--speakers", 2, "--raw"],
        [*AV, "--max-speakers", 2, "--raw"],
        [*AV, "--voice", video_path],
    ):
        run_cli("separate", video_path, *flags, status=2)
    with pytest.raises(UsageError, match="needs a video file"):
        separator(np.zeros(RATE), RATE)
    assert not list_files()


def test_scores_are_in_face_order(sources, panels):
    for directory in ("right", "wrong"):
        for index, reference in enumerate(sources if directory == "right" else sources[::-1], 1):
            write_audio(f"{directory}/s{index}/x.wav", reference)
        Path(directory, "mix").mkdir()
        write_test_video(f"{directory}/mix/x.mkv", panels, sources.sum(0))
    run_cli("separate", "right/mix", *AV, "--mux")
    right, wrong = (
        json.loads(run_cli("evaluate", directory, *AV, "--estimates", "separated", "--json").stdout)[
            "systems"
        ]
        for directory in ("right", "wrong")
    )
    assert all(system["si_snri"] > 4 and system["right_face"] == 100 for system in right)
    assert all(system["si_snri"] < 0 and system["right_face"] == 0 for system in wrong)
    table = run_cli("evaluate", "right", *AV, "--oracle", "irm", "--csv", "r.csv", "--html", "r.html").stdout
    assert "Right face" in table and "Right face" in Path("r.html").read_text()
    model_row = next(iter(read_table(Path("r.csv"), "right_face").values()))
    assert float(model_row["right_face"]) == 100
    assert float(model_row["si_snri"]) == pytest.approx(right[0]["si_snri"], abs=0.05)
    references = ("--ref", "wrong/s1/x.wav", "--ref", "wrong/s2/x.wav")
    assert run_cli_json("separate", "right/mix", *AV, *references)[0]["si_snri"] < 0
