"""Noise that needs no recording: coloured noise, mains hum and telephone tones."""

import numpy as np

CALL_PROGRESS_HZ = ((440, 480), (400, 450), (425,), (350, 440), (480, 620), (400,), (1000,), (1400,))
DTMF_ROW_HZ, DTMF_COLUMN_HZ = (697, 770, 852, 941), (1209, 1336, 1477)
HUM_HARMONIC_COUNT = 20


def synthesize_coloured_noise(length: int, sample_rate: int, rng: np.random.Generator) -> np.ndarray:
    """Gaussian noise whose spectrum slopes by -7 to +1 dB per octave."""
    slope = (np.fft.rfftfreq(length, 1 / sample_rate) + 40) ** rng.uniform(-1.2, 0.15)
    return np.fft.irfft(np.fft.rfft(rng.standard_normal(length)) * slope, length)


def synthesize_hum(length: int, sample_rate: int, rng: np.random.Generator) -> np.ndarray:
    """Harmonics of 50 or 60 Hz."""
    harmonics = np.arange(1, HUM_HARMONIC_COUNT + 1)
    bins = np.rint(harmonics * rng.choice([50, 60]) * length / sample_rate).astype(int)
    spectrum = np.zeros(length // 2 + 1, complex)
    phases = np.exp(2j * np.pi * rng.random(len(bins)))
    spectrum[bins] = phases * rng.random(len(bins)) ** 2 / harmonics ** rng.uniform(0.5, 2)
    return np.fft.irfft(spectrum, length)


def synthesize_tones(length: int, sample_rate: int, rng: np.random.Generator) -> np.ndarray:
    """Bursts of call-progress tones, DTMF digits or beeps, separated by pauses."""
    tones, start, kind = np.zeros(length), 0, rng.integers(3)
    while start < length:
        if kind == 0:
            frequencies, seconds = np.array(CALL_PROGRESS_HZ[rng.integers(len(CALL_PROGRESS_HZ))]), 3.0
        elif kind == 1:
            frequencies, seconds = np.array([rng.choice(DTMF_ROW_HZ), rng.choice(DTMF_COLUMN_HZ)]), 0.4
        else:
            frequencies, seconds = 100 * 15 ** rng.random() * np.arange(1, rng.integers(2, 5)), 2.0
        burst = tones[start : start + round(rng.uniform(0.15, 1) * seconds * sample_rate)]
        burst += np.sin(2 * np.pi / sample_rate * np.outer(frequencies, np.arange(len(burst)))).sum(0)
        start += len(burst) + round(rng.uniform(0.05, 0.6) * seconds * sample_rate)
    return tones
