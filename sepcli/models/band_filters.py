"""From an STFT to band tokens, and from band tokens to a multi-tap complex filter per bin.

N sequences, L samples, T frames, F bins, K bands, D band channels. A spectrum is (..., T, 2, F): its real and
imaginary parts are separate planes, so that element-wise operations are contiguous along F.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sepcli.models.band_layers import apply_rms_norm

POWER_FLOOR = 1e-5
TAP_COUNT = 6
"""The bin, its two neighbours in time, its two neighbours in frequency, and the bin of the residual."""
FEATURE_COUNT = 2 * TAP_COUNT + 2
FILTER_SCALE = 0.1

type Zones = Sequence[tuple[int, int]]
"""(band count, bins per band) from low to high frequency."""


class Stft(nn.Module):
    """Hann analysis and synthesis without the Nyquist bin. Unit RMS gives a mean bin power of 1."""

    window: Tensor

    def __init__(self, window: int, hop: int) -> None:
        super().__init__()
        self.hop, self.padding = hop, window - hop
        hann = torch.hann_window(window)
        self.register_buffer("window", hann / hann.norm(), persistent=False)

    def forward(self, waveform: Tensor) -> Tensor:
        """(..., L) to (..., T, 2, F)."""
        padded = F.pad(waveform, (self.padding, self.padding + -waveform.shape[-1] % self.hop))
        frames = padded.unfold(-1, len(self.window), self.hop) * self.window
        return torch.view_as_real(torch.fft.rfft(frames))[..., :-1, :].mT.contiguous()

    def invert(self, spectrum: Tensor, length: int) -> Tensor:
        """(..., T, 2, F) to (..., `length`)."""
        frames = torch.fft.irfft(torch.view_as_complex(torch.stack(F.pad(spectrum, (0, 1)).unbind(-2), -1)))
        parts = (frames * (self.window * self.hop)).split(self.hop, -1)
        count = frames.shape[-2] - len(parts) + 1
        first, *rest = (part.narrow(-2, len(parts) - 1 - index, count) for index, part in enumerate(parts))
        return sum(rest, first).flatten(-2)[..., :length]


class TapStack(nn.Module):
    """Gathers each bin's filter inputs. Neighbours in time are rotated by the bin's phase advance per hop."""

    cos: Tensor
    sin: Tensor

    def __init__(self, window: int, hop: int) -> None:
        super().__init__()
        phase_advance = torch.arange(window // 2) * hop % window * (2 * math.pi / window)
        self.register_buffer("cos", phase_advance.cos(), persistent=False)
        self.register_buffer("sin", phase_advance.sin(), persistent=False)

    def forward(self, spectrum: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Two (N, T, 2, F) to the real and the imaginary (N, T, TAP_COUNT, F)."""
        real, imag = F.pad(spectrum, (1, 1, 0, 0, 1, 1)).unbind(2)

        def stack_taps(part: Tensor, quadrature: Tensor, sin: Tensor, residual_part: Tensor) -> Tensor:
            before = part[:, :-2, 1:-1] * self.cos - quadrature[:, :-2, 1:-1] * sin
            after = part[:, 2:, 1:-1] * self.cos + quadrature[:, 2:, 1:-1] * sin
            frame = part[:, 1:-1]
            taps = [frame[..., 1:-1], before, after, frame[..., :-2], frame[..., 2:], residual_part]
            return torch.stack(taps, 2)

        return (
            stack_taps(real, imag, self.sin, residual[:, :, 0]),
            stack_taps(imag, real, -self.sin, residual[:, :, 1]),
        )


def compute_bin_features(real: Tensor, imag: Tensor) -> Tensor:
    """Taps x to (N, T, FEATURE_COUNT, F): two log powers, the compressed bin x0 / |x0|^0.7, and its
    normalized correlation with each other tap, 2 x0 conj(xi) / (|x0|^2 + |xi|^2)."""
    power = torch.addcmul(real.square(), imag, imag) + POWER_FLOOR
    log_power = power[:, :, :: TAP_COUNT - 1].log()
    compression, scale = (-0.35 * log_power[:, :, :1]).exp(), 2 / (power[:, :, :1] + power[:, :, 1:])
    (bin_real, tap_real), (bin_imag, tap_imag) = (part.split([1, TAP_COUNT - 1], 2) for part in (real, imag))
    features = [
        log_power / 2.5 + 2,
        bin_real * compression,
        bin_imag * compression,
        torch.addcmul(bin_real * tap_real, bin_imag, tap_imag) * scale,
        torch.addcmul(bin_imag * tap_real, bin_real, tap_imag, value=-1) * scale,
    ]
    return torch.cat(features, 2)


class BandEmbedding(nn.Module):
    def __init__(self, zones: Zones, width: int) -> None:
        super().__init__()
        self.zones = zones
        self.projections = nn.ModuleList(
            nn.Linear(bins * FEATURE_COUNT, width, bias=False) for _, bins in zones
        )
        self.position = nn.Parameter(0.2 * torch.randn(sum(count for count, _ in zones), width))

    def forward(self, real: Tensor, imag: Tensor) -> Tensor:
        """Two (N, T, TAP_COUNT, F) to (N, T, K, D)."""
        zone_features = compute_bin_features(real, imag).split(
            [count * bins for count, bins in self.zones], 3
        )
        tokens = [
            projection(features.unflatten(3, zone).transpose(2, 3).flatten(3))
            for projection, features, zone in zip(self.projections, zone_features, self.zones, strict=True)
        ]
        return torch.cat(tokens, 2) + self.position.to(tokens[0].dtype)


class FilterHead(nn.Module):
    def __init__(self, zones: Zones, width: int) -> None:
        super().__init__()
        self.zones = zones
        self.projections = nn.ModuleList(
            nn.Linear(width, 2 * TAP_COUNT * bins, bias=False) for _, bins in zones
        )

    def forward(self, bands: Tensor, real: Tensor, imag: Tensor) -> Tensor:
        """(N, T, K, D) to the filtered (N, T, 2, F). Consecutive sequences may share one row of the taps."""
        zone_tokens = apply_rms_norm(bands).split([count for count, _ in self.zones], 2)
        zone_filters = [
            projection(tokens).unflatten(3, (2 * TAP_COUNT, -1)).transpose(2, 3).flatten(3)
            for projection, tokens in zip(self.projections, zone_tokens, strict=True)
        ]
        filters = torch.cat(zone_filters, 3).float().unflatten(0, (len(real), -1))
        (filter_real, filter_imag), real, imag = filters.chunk(2, 3), real.unsqueeze(1), imag.unsqueeze(1)
        parts = [
            torch.addcmul(filter_real * real, filter_imag, imag, value=-1).sum(3),
            torch.addcmul(filter_real * imag, filter_imag, real).sum(3),
        ]
        return FILTER_SCALE * torch.stack(parts, 3).flatten(0, 1)
