"""Disturbances of a synthetic interview. Each maps two (frames, side, side, 3) panels to video frames."""

import numpy as np
from PIL import Image, ImageDraw

from sepcli.video.frames import FPS
from tests.synthetic_video import PANEL_SIZE

SKIN_COLOUR, BACKGROUND_LEVEL = (205, 150, 125), 90


def transform_frame(frame, x_scale, y_scale):
    """Scale `frame` about its centre."""
    height, width = frame.shape[:2]
    matrix = (1 / x_scale, 0, width * (1 - 1 / x_scale) / 2, 0, 1 / y_scale, height * (1 - 1 / y_scale) / 2)
    image = Image.fromarray(frame).transform(
        (width, height),
        Image.Transform.AFFINE,
        matrix,
        Image.Resampling.BILINEAR,
        fillcolor=(BACKGROUND_LEVEL,) * 3,
    )
    return np.asarray(image)


def apply_colour_gains(frames, gains):
    return (frames * np.float32(gains)).clip(0, 255).astype(np.uint8)


def join_panels(left, right):
    return np.concatenate([left, right], axis=2)


def drop_detections(left, right):
    """Each face is unrecognisable for 0.3 s in every 1.2 s."""
    for panel, phase in ((left, 0), (right, 15)):
        panel[(np.arange(len(panel)) + phase) % 30 >= 22, 60:230, 70:220] = BACKGROUND_LEVEL
    return join_panels(left, right)


def rotate_heads(left, right):
    """Each photograph turns edge-on and back within 1.6 s."""
    for panel, start in ((left, FPS), (right, 3 * FPS), (left, 6 * FPS)):
        for index, angle in enumerate(np.linspace(0, np.pi, 40), start):
            panel[index] = transform_frame(panel[index], np.cos(1.45 * np.sin(angle)), 1)
    return join_panels(left, right)


def occlude_faces(left, right):
    """A skin-coloured ellipse rises over each face for 1.6 s."""
    for panel, start in ((left, FPS), (right, 7 * FPS)):
        for index, angle in enumerate(np.linspace(0, np.pi, 40), start):
            image, top = Image.fromarray(panel[index]), PANEL_SIZE - min(300 * np.sin(angle), 190)
            ImageDraw.Draw(image).ellipse((85, top, 205, top + 190), SKIN_COLOUR)
            panel[index] = image
    return join_panels(left, right)


def add_captions(left, right):
    """A banner covers both chins and torsos from the third second to the seventh."""
    frames = join_panels(left, right)
    banner = Image.new("RGB", (2 * PANEL_SIZE, 90), (170, 10, 20))
    ImageDraw.Draw(banner).text((20, 20), "LIVE: an interview in two panels", font_size=36)
    frames[3 * FPS : 7 * FPS, -90:] = banner
    return frames


def zoom_panels(left, right):
    """The left panel zooms in gradually, and the right one jumps between two focal lengths."""
    for index, scale in enumerate(np.linspace(0.7, 1.3, len(left))):
        left[index] = transform_frame(left[index], scale, scale)
        right[index] = transform_frame(right[index], *[(1.0, 0.6)[index // (2 * FPS) % 2]] * 2)
    return join_panels(left, right)


def change_illumination(left, right):
    frames = join_panels(left, right)
    frames[2 * FPS : 4 * FPS] = apply_colour_gains(frames[2 * FPS : 4 * FPS], (0.5, 0.45, 0.6))
    frames[6 * FPS :] = apply_colour_gains(frames[6 * FPS :], (1.3, 1.05, 0.75))
    return frames


def cut_between_cameras(left, right):
    """A wide shot, and then a close-up of each face in turn, mirrored and with another white balance."""
    frames = join_panels(left, right)
    for panel, start, end in ((right, 3.2, 5.2), (left, 5.2, 7.6), (right, 7.6, 10)):
        for index in range(round(start * FPS), round(end * FPS)):
            close_up = apply_colour_gains(
                transform_frame(panel[index, :, ::-1], 1.25, 1.25), (0.85, 0.9, 1.05)
            )
            frames[index] = np.pad(close_up, ((0, 0), (PANEL_SIZE // 2,) * 2, (0, 0)), "edge")
    return frames


DISTURBANCES = (
    join_panels,
    drop_detections,
    rotate_heads,
    occlude_faces,
    add_captions,
    zoom_panels,
    change_illumination,
    cut_between_cameras,
)
