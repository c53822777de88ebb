"""Synthetic videos of photographs whose jaws are warped in sync with a speech signal."""

import subprocess
from functools import cache
from pathlib import Path

import numpy as np
from imageio_ffmpeg import get_ffmpeg_exe
from PIL import Image
from scipy.ndimage import map_coordinates
from scipy.signal import butter, sosfiltfilt

from tests.support import DATA, RATE, write_audio

PANEL_SIZE, SAMPLES_PER_FRAME = 288, 640
MOUTH_GEOMETRY = {"collins": (142, 170, 30), "hopper": (148, 175, 25)}
"""The x and y of the centre of the lips, and their half width, in pixels."""
MAX_OPENING_PIXELS = 10


@cache
def render_face(name, opening=0):
    photo = np.asarray(Image.open(DATA / f"faces/{name}.jpg"), float)
    x, y, half_width = MOUTH_GEOMETRY[name]
    rows, columns = np.mgrid[:PANEL_SIZE, :PANEL_SIZE].astype(float)
    dy, dx = rows - y, abs(columns - x) / half_width
    lip_gap = opening * np.sqrt((1 - dx**2).clip(0))
    jaw_shift = opening * np.cos(np.pi / 2 * (dx / 2.2).clip(max=1)) ** 2
    shift = (lip_gap + (jaw_shift - lip_gap) * (dy / 25).clip(0, 1)) * ((80 - dy) / 30).clip(0, 1) * (dy > 0)
    warped = np.dstack([map_coordinates(photo[..., c], [rows - shift, columns], order=1) for c in range(3)])
    mouth_mask = ((lip_gap - dy).clip(0, 1) * (dy > 0))[..., None]
    return (warped + mouth_mask * ([45, 15, 20] - warped)).astype(np.uint8)


def render_talking_face(name, speech):
    """Return one frame per 40 ms. The mouth opening follows the level around the first formant."""
    formant_band = sosfiltfilt(butter(2, [500, 2000], "band", fs=RATE, output="sos"), speech)
    frames = np.pad(formant_band, (0, -len(speech) % SAMPLES_PER_FRAME)).reshape(-1, SAMPLES_PER_FRAME)
    levels = np.sqrt(np.square(frames).mean(1))
    levels = np.convolve(np.sqrt(levels / (levels.max() + 1e-9)), [0.1, 0.35, 0.35, 0.2], "full")[2:-1]
    return np.stack([render_face(name, round(MAX_OPENING_PIXELS * max(1.2 * x - 0.2, 0))) for x in levels])


def write_test_video(path, panels, samples, *options):
    """Write `panels`, each (frames, height, width, 3), left to right."""
    frames, path = np.concatenate(panels, axis=2), Path(path)
    audio_path = write_audio(path.with_name(".audio.wav"), samples, subtype="FLOAT")
    command = [get_ffmpeg_exe(), "-v", "error", "-y", "-f", "rawvideo", "-pix_fmt", "rgb24", "-r", "25"]
    command += ["-s", f"{frames.shape[2]}x{frames.shape[1]}", "-i", "-", "-i", audio_path.absolute()]
    command += ["-pix_fmt", "yuv420p", "-preset", "ultrafast", "-crf", "18"]
    command += ["-c:a", "pcm_f32le"] if path.suffix == ".mkv" else []
    subprocess.run([*command, *options, path.absolute()], input=frames.tobytes(), check=True)
    audio_path.unlink()
    return path


def identify_face(thumbnail):
    """Return the name of the photograph in `thumbnail`. Only one has a dark cap."""
    pixels = np.asarray(thumbnail)
    return "hopper" if pixels[:20, 80:140].mean() < 0.61 * pixels[100:140, 80:140].mean() else "collins"
