"""Build the two audio-visual dev sets, or measure the figures of docs/video.md on them.

python tests/benchmarks/faces.py build data/faces/dev dev-sets
python tests/benchmarks/faces.py measure dev-sets [MODEL]
python tests/benchmarks/faces.py describe VIDEOS REFERENCES [MODEL]

REFERENCES holds `NAME-*`: a recording of one speaker of the video NAME, at any offset.
"""

import subprocess
import sys
import tempfile
from itertools import combinations
from pathlib import Path

import numpy as np
from imageio_ffmpeg import get_ffmpeg_exe
from scipy.signal import correlate

from sepcli import Separator
from sepcli.audio.read import load_audio
from sepcli.data.layouts import find_items
from sepcli.dsp.blocks import pad_or_trim
from sepcli.metrics.si_snr import compute_si_snr, score_estimates
from sepcli.tables import write_table

TRAINING_SPEAKER = "grid-s1"
SWAP_FILTER = "split[a][b];[a]crop=iw/2:ih:iw/2:0[r];[b]crop=iw/2:ih:0:0[l];[r][l]hstack"


def build_dev_sets(clips, directory):
    training_speaker_clips = sorted(Path(clips, TRAINING_SPEAKER).absolute().iterdir())
    other_clips = sorted(
        path for path in Path(clips).absolute().glob("*/*") if path not in training_speaker_clips
    )
    sets = {
        "same": list(zip(training_speaker_clips[:20], training_speaker_clips[20:], strict=True)),
        "new": [(a, b) for a, b in combinations(other_clips, 2) if a.parent != b.parent],
    }
    for name, pairs in sets.items():
        rows = [
            {"mixture_id": f"{a.parent.name}-{a.stem}_{b.parent.name}-{b.stem}"}
            | {"source_1_path": a, "source_1_gain": 1, "source_2_path": b, "source_2_gain": 1}
            for a, b in pairs
        ]
        write_table(table := Path(directory, f"dev-faces-{name}.csv"), rows)
        subprocess.run(
            [sys.executable, "-m", "sepcli", "mix", table, "--video", "-o", table.with_suffix("")], check=True
        )


def filter_video(video, video_filter, directory):
    path = Path(directory, "altered.mkv")
    codecs = ["-c:a", "copy", "-crf", "18", "-preset", "veryfast"]
    subprocess.run(
        [get_ffmpeg_exe(), "-v", "error", "-y", "-i", video, "-vf", video_filter, *codecs, path], check=True
    )
    return path


def measure_scores(directory, model="av"):
    separator, audio_only_separator = Separator(model), Separator()
    print("set   SI-SNRi  right face  audio only, best order  swapped  SI-SNR against unswapped")
    for name in ("same", "new"):
        rows = []
        for index, item in enumerate(find_items(Path(directory, f"dev-faces-{name}"))):
            mixture, references = (
                load_audio(item.mixture)[0],
                np.stack([load_audio(p)[0] for p in item.references]),
            )
            estimates = separator(item.mixture).audio[:2]
            scores = score_estimates(estimates, references, mixture, ordered=True)
            audio_only_scores = score_estimates(audio_only_separator(item.mixture).audio, references, mixture)
            rows.append(
                [
                    scores.si_snri.mean(),
                    100 * scores.is_best_permutation,
                    audio_only_scores.si_snri.mean(),
                    *[np.nan] * 2,
                ]
            )
            if name == "same":
                with tempfile.TemporaryDirectory() as temp_directory:
                    swapped = separator(filter_video(item.mixture, SWAP_FILTER, temp_directory)).audio[1::-1]
                rows[index][3:] = (
                    score_estimates(swapped, references, mixture, ordered=True).si_snri.mean(),
                    compute_si_snr(swapped.astype(float), estimates.astype(float)).mean(),
                )
        print(f"{name:5}", *(f"{value:10.2f}" for value in np.mean(rows, axis=0)))


def describe_videos(directory, reference_directory, model="av"):
    """Print each track's speech, and its SI-SNRi against each of the video's references."""
    separator = Separator(model)
    for path in sorted(Path(directory).iterdir()):
        tracks = separator(path)
        mixture = load_audio(path)[0].astype(float)
        references = [
            align_reference(load_audio(reference_path, tracks.rate)[0], mixture)
            for reference_path in sorted(Path(reference_directory).glob(f"{path.stem}-*"))
        ]
        print(path.name, *tracks.warnings)
        for name, seconds, track in zip(tracks.names, tracks.speech_seconds, tracks, strict=True):
            scores = [compute_si_snr(track.astype(float), x) - compute_si_snr(mixture, x) for x in references]
            print(f"  {name:12}{seconds:6.1f} s", *(f"{score:7.1f} dB" for score in scores), flush=True)


def align_reference(reference, mixture):
    reference = pad_or_trim(reference, len(mixture)).astype(float)
    return np.roll(reference, correlate(mixture, reference).argmax() + 1)


if __name__ == "__main__":
    {"build": build_dev_sets, "measure": measure_scores, "describe": describe_videos}[sys.argv[1]](
        *sys.argv[2:]
    )
