"""Downmixing to mono and channel selection."""

import numpy as np
import pytest

from sepcli.audio.channels import downmix_to_mono
from sepcli.audio.read import load_audio
from sepcli.audio.source import wrap_array
from tests.support import RATE, compute_snr_db, run_cli, write_audio

MIXING_MATRICES = {
    "identical channels": [[1, 1], [1, 1]],
    "right only": [[0, 0], [1, 1]],
    "opposite phase": [[1, 1], [-1, -1]],
    "one speaker per channel": [[1, 0], [0, 1]],
    "one speaker in opposite phase": [[1, 1], [1, -1]],
    "5.1 centre": [[0, 0], [0, 0], [1, 1], [0, 0], [0, 0], [0, 0]],
    "5.1 all": [[1, 1]] * 6,
}


@pytest.mark.parametrize("layout", MIXING_MATRICES)
@pytest.mark.parametrize("is_seekable", [True, False])
def test_downmix_equals_the_mono_mixture(voices, mixture, layout, is_seekable):
    source = wrap_array(np.float32(MIXING_MATRICES[layout]) @ voices, RATE)
    source.is_seekable = is_seekable
    downmix = np.concatenate(list(downmix_to_mono(source)))
    if layout == "one speaker in opposite phase" and not is_seekable:  # a pipe's weights converge over time
        downmix, mixture = downmix[-RATE:], mixture[-RATE:]
    assert compute_snr_db(downmix, mixture) > 28


def test_downmix_keeps_a_single_word_on_an_otherwise_silent_channel(voices):
    stereo = np.zeros((2, 600 * RATE), np.float32)
    stereo[0, RATE:], stereo[1, :8000] = np.resize(voices[0], 599 * RATE), voices[1, 8000:16000] / 5
    downmix = np.concatenate(list(downmix_to_mono(wrap_array(stereo, RATE))))
    assert compute_snr_db(downmix[:8000], stereo[1, :8000]) > 40


def test_channel_option_selects_one_channel(voices):
    path = write_audio("x.wav", voices, subtype="FLOAT")
    assert np.array_equal(load_audio(path, channel=2)[0], voices[1])
    message = "x.wav: --channel must be between 1 and the channel count (2), got 3"
    assert message in run_cli("separate", path, "--channel", 3, status=1).stderr
