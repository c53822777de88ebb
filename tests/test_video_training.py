"""The audio-visual network, and `mix` and `train` on videos."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sepcli import Separator
from sepcli.audio.read import load_audio
from sepcli.checkpoints import format as weights
from sepcli.checkpoints.registry import WEIGHTS_DIRECTORY, load_model
from sepcli.data import video_clips
from sepcli.data.audio_visual_mixer import AudioVisualMixer
from sepcli.data.batch import BatchSpec
from sepcli.data.config import AugmentationConfig, DataConfig
from sepcli.models import build_network
from sepcli.training import audio_visual_tasks
from sepcli.training.losses import compute_mask_loss, compute_separation_loss
from sepcli.video.features import OUTLINE_SIZE, RIGHT_LANDMARKS
from tests.support import (
    CHECKPOINTS,
    RATE,
    compute_snr_db,
    load_test_speech,
    read_audio,
    run_cli,
    run_cli_json,
    write_corpus,
)
from tests.synthetic_video import SAMPLES_PER_FRAME, identify_face, render_talking_face, write_test_video

TINY_RECIPE = """[model]
architecture = "av"
first = {architecture = "sandglasset", filters = 32, width = 16, hidden = 8, segment = 16, factors = [2]}
resnet_width = 2
resnet_stride = 8
identity = 4
mouth_pooling = 4
shuffle_widths = [4, 8, 8]
shuffle_repeats = [2]
lips = 16
matcher = 16
unet_widths = [4, 4, 4, 4, 4, 4, 4, 4]
[data]
videos = ["faces"]
speech = ["speech"]
cache = "{cache}"
[conditions]
plain_steps = 0
[train]
batch = 2
seconds = 0.8
warmup_steps = 2
learning_rate = 0.01
"""


@pytest.fixture(scope="module")
def video_corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    for name, speaker in (("hopper", "reader"), ("collins", "cards")):
        (directory / "faces" / name).mkdir(parents=True)
        for index, samples in enumerate(load_test_speech(speaker)[: 100 * SAMPLES_PER_FRAME].reshape(2, -1)):
            write_test_video(
                directory / f"faces/{name}/{index}.mkv", [render_talking_face(name, samples)], samples
            )
    return directory


@pytest.fixture
def recipe_path(video_corpus):
    write_corpus()
    Path("faces").symlink_to(video_corpus / "faces")
    Path("r.toml").write_text(TINY_RECIPE.replace("{cache}", str(video_corpus / "cache")))
    return "r.toml"


def run_training(recipe_path, *settings, steps, directory="run", arguments=(), status=0):
    flags = [part for setting in (f"train.steps={steps}", *settings) for part in ("--set", setting)]
    return run_cli_json("train", recipe_path, "-o", directory, *flags, *arguments, status=status)


def generate_visual_features(frame_count):
    mouths, portraits = torch.rand(1, 2, frame_count, 88, 88), torch.rand(1, 2, 224, 224, 3)
    return (
        255 * mouths,
        torch.randn(1, 2, frame_count, 48) / 50,
        torch.ones(1, 2, frame_count, dtype=bool),
        255 * portraits,
    )


def test_full_size_network_runs_a_training_step(voices):
    torch.manual_seed(0)
    network, shapes = build_network("av", {}), {}
    network.unet.register_forward_pre_hook(lambda _, inputs: shapes.update(conditioning=inputs[1].shape))
    network.unet.downs[-1].register_forward_hook(
        lambda *hook_arguments: shapes.update(mixture=hook_arguments[2].shape)
    )
    with torch.no_grad():
        network.unet.ups[0].weight.normal_(0, 0.01)  # its initial zeros block all other gradients
    targets = torch.from_numpy(voices[None, :, :40800])
    stages = network.run_stages(targets.sum(1), *generate_visual_features(64))
    assert stages.masks.shape == (1, 2, 256, 257) and stages.lips.shape == (1, 2, 64, 512)
    assert shapes == {"mixture": (1, 512, 64, 1), "conditioning": (1, 2048 - 512, 64, 1)}
    assert (
        sum(p.numel() for encoder in (network.voice, network.face) for p in encoder.parameters()) // 10**6
        == 22
    )
    loss = compute_separation_loss(stages.first_estimates, targets, targets.sum(1))
    (
        loss
        + compute_mask_loss(
            stages.masks, stages.spectra, network.compute_stft(targets), torch.tensor([False])
        )
    ).backward()
    for part in (network.first, network.voice, network.face, network.lips, network.unet):
        weight = next(p for p in part.parameters() if p.ndim > 1)
        before = weight.detach().clone()
        torch.optim.Adam([weight]).step()
        assert weight.isfinite().all() and not torch.equal(weight, before)


def test_output_is_invariant_to_the_first_stage_permutation(mixture):
    network, inputs = (
        load_model("av").network,
        (torch.from_numpy(mixture[None, :16000]), *generate_visual_features(25)),
    )
    expected = network(*inputs)
    network.first.register_forward_hook(lambda *hook_arguments: hook_arguments[2].flip(1))
    assert compute_snr_db(network(*inputs).numpy(), expected.numpy()) > 60


@given(st.integers(0, 99), st.booleans())
def test_ideal_mask_minimizes_the_mask_loss(seed, is_unordered):
    targets = torch.randn(1, 2, 5, 9, dtype=torch.cfloat, generator=torch.Generator().manual_seed(seed))
    mixture = targets.sum(1, keepdim=True)
    ideal_loss, swapped_loss, constant_loss = (
        float(compute_mask_loss(masks, mixture, targets, torch.tensor([is_unordered])))
        for masks in (targets / mixture, targets.flip(1) / mixture, torch.full_like(targets, 0.5))
    )
    assert ideal_loss < constant_loss - 3 and (
        swapped_loss == pytest.approx(ideal_loss) if is_unordered else swapped_loss > constant_loss
    )


def test_examples_have_synchronised_lips_and_speech(recipe_path, video_corpus, monkeypatch):
    monkeypatch.setattr("sepcli.data.audio_visual_mixer.augment_video", lambda features, rng: features)
    conditions = AugmentationConfig(speed=0.25, hidden=0, lost=0, equaliser_db=0)
    spec = BatchSpec(12, 2, 35 * SAMPLES_PER_FRAME - 160, conditions)
    torch.manual_seed(0)
    mixer = AudioVisualMixer(
        DataConfig(videos=("faces",), cache=str(video_corpus / "cache")), [spec], torch.device("cpu")
    )
    batch = mixer.draw_batch(spec, 0.0, np.random.default_rng(0))
    levels = (
        batch.targets[..., : 34 * SAMPLES_PER_FRAME]
        .reshape(24, 34, SAMPLES_PER_FRAME)
        .norm(dim=-1)
        .sqrt()
        .numpy()
    )
    lips = (
        batch.visual_features.outlines[..., :34, OUTLINE_SIZE // 2 + RIGHT_LANDMARKS.index(17)]
        .flatten(0, 1)
        .numpy()
    )

    def compute_correlation(shift):
        return np.mean([np.corrcoef(a, np.roll(b, shift))[0, 1] for a, b in zip(levels, lips, strict=True)])

    assert (
        compute_correlation(0) > 0.4
        and compute_correlation(0) > max(compute_correlation(-3), compute_correlation(3)) + 0.15
    )
    assert torch.allclose(batch.mixture, batch.targets.sum(1))


def test_video_mixtures_serve_as_a_dev_set(recipe_path, monkeypatch):
    run_cli("mix", "faces", "--video", "--count", 2, "-o", "pairs")
    for name in ("00001", "00002"):
        references = np.stack([read_audio(f"pairs/s{n}/{name}.wav") for n in (1, 2)])
        video = Path(f"pairs/mix/{name}.mkv")
        assert np.allclose(load_audio(video)[0], references.sum(0), atol=1e-6)
        for face, reference in zip(Separator("av")(video).faces, references, strict=True):
            speaker_clips = [load_audio(path)[0] for path in Path("faces", identify_face(face)).iterdir()]
            assert max(np.corrcoef(clip, reference)[0, 1] for clip in speaker_clips) > 0.99
    (lips_row,) = run_training(
        recipe_path, 'data.dev=["pairs"]', 'train.target="lips"', "train.batch=6", steps=60, directory="lips"
    )
    assert lips_row["dev_right_face_percent"] == 100
    monkeypatch.setattr(video_clips, "Faces", None)  # from here on, crops come from the cache
    (before,), (after,) = (
        run_training(
            recipe_path,
            'data.dev=["pairs"]',
            steps=steps,
            directory=steps,
            arguments=["--start-from", "lips"],
        )
        for steps in (2, 40)
    )
    assert after["dev_si_snri"] > before["dev_si_snri"] + 5 and after["skipped_steps"] == 0
    assert Separator("40")("pairs/mix/00001.mkv").names == ("face1", "face2")


def test_second_stage_weight_doubles_when_the_loss_is_below_the_baseline(recipe_path, monkeypatch):
    monkeypatch.setattr(audio_visual_tasks, "COMPARISON_INTERVAL_STEPS", 1)
    monkeypatch.setattr(audio_visual_tasks, "COMPARISON_COUNT", 3)
    weights.save_weights(weights.Model(build_network("sandglasset", {}), RATE), Path("untrained.safetensors"))
    assert run_training(recipe_path, steps=4, directory="above_baseline")[-1]["second_weight"] == 1
    bundled_recipe = WEIGHTS_DIRECTORY / "av.toml"
    settings = (
        'data={videos=["faces"], speech=[], noise=[], rooms=[], dev=[]}',
        "train={batch=2, seconds=0.8}",
    )
    assert (
        run_training(bundled_recipe, *settings, 'train.baseline="untrained.safetensors"', steps=2)[-1][
            "second_weight"
        ]
        == 1
    )
    assert (
        run_training(bundled_recipe, *settings, 'train.baseline="untrained.safetensors"', steps=6)[-1][
            "second_weight"
        ]
        == 2
    )
    assert run_training(bundled_recipe, *settings, steps=7)[-1]["second_weight"] == 2
    assert (
        run_training(WEIGHTS_DIRECTORY / "gpu/av.toml", *settings, steps=1, directory="gpu")[0][
            "skipped_steps"
        ]
        == 0
    )
    # An audio-only start_from initializes the first stage.
    actual, expected = load_model("run").network.first, load_model("sandglasset").network
    assert compute_snr_db(actual.head.weight.numpy(), expected.head.weight.numpy()) > 20


def test_refiner_from_initializes_the_first_stage(recipe_path):
    source = build_network("sandglasset", {"refiner": 8})
    weights.save_weights(weights.Model(source, RATE), Path("source.safetensors"))
    run_training(recipe_path, 'refiner_from="source.safetensors"', 'train.target="lips"', steps=1)
    loaded = load_model("run").network.first.refiner.entry.weight
    assert torch.allclose(loaded, source.refiner.entry.weight, atol=1e-3)


def test_invalid_recipes_and_videos_report_the_cause(recipe_path, caplog):
    def get_error_message(*settings):
        return run_cli(
            "train", recipe_path, *(part for s in settings for part in ("--set", s)), status=1
        ).stderr

    assert "data.videos" in get_error_message("data.videos=[]")
    assert "separator of 2 speakers" in get_error_message("model.first.speakers=3")
    assert "train.baseline" in get_error_message(f'train.baseline="{CHECKPOINTS / "sepformer"}"')
    assert "<speaker>/**/<video>" in get_error_message('data.videos=["speech"]')
    Path("audio_only/one").mkdir(parents=True)
    shutil.copy("speech/cards/chapter/0.flac", "audio_only/one/0.mkv")
    assert "0.mkv: no video stream" in get_error_message('data.videos=["audio_only"]')
    assert (
        "0.mkv: no video stream"
        in run_cli("mix", "audio_only", "--video", "--count", 1, "--speakers", 1, status=1).stderr
    )
    run_training(recipe_path, 'data.videos=["audio_only", "faces", "speech"]', steps=1)
    assert "1 of 5 videos were skipped" in caplog.text
    run_cli("mix", "faces", "--video", "--conversation", 9, status=2)
