"""Signal processing between a dry source and its recording. Training and `sepcli mix` share it.

Every function takes tensors whose last axis is time, on any device.
"""

from functools import cache

import torch
from torch import Tensor

EARLY_SECONDS = 0.05
"""The part of a room impulse response (RIR) that a dereverberated target keeps."""
EQ_KNOT_COUNT = 12
OVERSAMPLING = 4
EDGE_SAMPLES = 64
"""`apply_speed_and_eq` skips this many output samples, which hold the FFT's wrap-around."""


def compute_rms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True) / x.shape[-1] ** 0.5


def round_up_fft_size(length: float) -> int:
    """The smallest size of at least `length` that is a power of two times a 7-smooth number up to 64."""
    unit = 2 ** max(int(length).bit_length() - 6, 0)
    return min(n * unit for n in (32, 35, 36, 40, 42, 45, 48, 50, 54, 56, 60, 64) if n * unit >= length)


def convolve_with_rirs(sources: Tensor, rirs: Tensor, sample_rate: int) -> tuple[Tensor, Tensor]:
    """Convolve each source with its whole RIR, and with the RIR's first `EARLY_SECONDS`."""
    length = sources.shape[-1]
    fft_size = round_up_fft_size(length + rirs.shape[-1])
    spectra = torch.fft.rfft(sources, fft_size)
    reverberant, early = (
        torch.fft.irfft(spectra * torch.fft.rfft(part, fft_size), fft_size)[..., :length]
        for part in (rirs, rirs[..., : round(EARLY_SECONDS * sample_rate)])
    )
    return reverberant, early


def scale_to_snr(noise: Tensor, speech: Tensor, snr_db: Tensor | float) -> Tensor:
    """`noise`, scaled so that its RMS is `snr_db` below that of `speech`."""
    return noise * (compute_rms(speech) / compute_rms(noise).clamp(min=1e-6) * 10 ** (-snr_db / 20))


def apply_band_pass(x: Tensor, low_hz: Tensor, high_hz: Tensor, edge_hz: Tensor, sample_rate: int) -> Tensor:
    """A zero-phase band-pass whose gain falls to 0 within `edge_hz` outside the passband."""
    fft_size = round_up_fft_size(x.shape[-1])
    frequencies = torch.fft.rfftfreq(fft_size, 1 / sample_rate, device=x.device)
    rising = ((frequencies - low_hz) / edge_hz.clamp(max=250) + 1).clamp(0, 1)
    falling = ((high_hz - frequencies) / edge_hz + 1).clamp(0, 1)
    spectra = torch.fft.rfft(x, fft_size) * (rising * falling).square()
    return torch.fft.irfft(spectra, fft_size)[..., : x.shape[-1]]


def apply_speed_and_eq(x: Tensor, length: int, speeds: Tensor, gains_db: Tensor) -> Tensor:
    """`length` samples of `x` played at (..., 1) `speeds`, through equalizers with (..., knots) `gains_db`.

    The signal is low-passed against aliasing, oversampled by an FFT and interpolated linearly, so no shape
    depends on `speeds`. `x` must have at least `(length + EDGE_SAMPLES) * speeds` samples.
    """
    spectra = torch.fft.rfft(x)
    frequencies = torch.linspace(0, 1, spectra.shape[-1], device=x.device)
    gains = 10 ** (gains_db / 20) @ _get_eq_basis(spectra.shape[-1], x.device)
    gains = OVERSAMPLING * gains * ((1 - frequencies * speeds) * 50).clamp(0, 1)
    oversampled = torch.fft.irfft(spectra * gains, OVERSAMPLING * x.shape[-1])
    # float32 has too few digits for a position, so its integer part is split off in fixed point.
    steps = (speeds * (OVERSAMPLING << 16)).long()
    positions = torch.arange(EDGE_SAMPLES, EDGE_SAMPLES + length, device=x.device) * steps
    indices, fractions = positions >> 16, (positions & 0xFFFF) / (1 << 16)
    return torch.lerp(oversampled.gather(-1, indices), oversampled.gather(-1, indices + 1), fractions)


@cache
def _get_eq_basis(bin_count: int, device: torch.device) -> Tensor:
    """(knots, bins) triangles, evenly spaced on a mel-like scale."""
    mel = torch.log1p(torch.linspace(0, 20, bin_count))
    distances = mel / mel[-1] * (EQ_KNOT_COUNT - 1) - torch.arange(EQ_KNOT_COUNT)[:, None]
    return (1 - distances.abs()).clamp(min=0).to(device)
