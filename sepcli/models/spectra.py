"""Spectral features and overlap-add, shared by several networks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sepcli.models.streaming_state import StreamingState


def compute_power(spectra: Tensor) -> Tensor:
    return spectra.real.square() + spectra.imag.square()


def overlap_add(frames: Tensor, stride: int) -> Tensor:
    """(B, count, size, ...) to (B, (count - 1) * stride + size, ...)."""
    size, trailing_padding = frames.shape[2], (0, 0) * (frames.ndim - 3)
    parts = F.pad(frames, (*trailing_padding, 0, -size % stride)).split(stride, dim=2)
    shifted = [
        F.pad(part.flatten(1, 2), (*trailing_padding, shift * stride, size - (shift + 1) * stride))
        for shift, part in enumerate(parts)
    ]
    return sum(shifted[1:], shifted[0])


def create_mel_filterbank(band_count: int, bin_count: int, nyquist_hz: float = 8000.0) -> Tensor:
    """Return (bins, bands) triangular filters, evenly spaced on the mel scale from 50 Hz."""
    mel = torch.log1p(torch.linspace(0, nyquist_hz, bin_count) / 700)
    edges = torch.linspace(torch.log1p(torch.tensor(50 / 700)), mel[-1], band_count + 2)
    return (1 - (mel.unsqueeze(1) - edges[1:-1]).abs() / (edges[1] - edges[0])).clamp(min=0)


def compute_recent_level(powers: Tensor, frame_count: int, state: StreamingState) -> Tensor:
    """(B, F, bins) to (B, F, 1): the mean over the last `frame_count` frames, or fewer at the start."""
    mean = powers.mean(-1)
    history = state.prepend_context(torch.stack([mean, torch.ones_like(mean)], dim=-1), frame_count - 1)
    total, count = F.avg_pool1d(history.transpose(1, 2), frame_count, stride=1).unbind(1)
    return (total / count + 1e-20).unsqueeze(-1)


class LogSpectrum(nn.Module):
    """Features of a log spectrum, whose window is long enough to resolve pitch harmonics."""

    window: Tensor

    def __init__(self, window: Tensor, hidden: int, width: int) -> None:
        super().__init__()
        self.register_buffer("window", window, persistent=False)
        self.layers = nn.Sequential(nn.Linear(len(window) // 2, hidden), nn.ReLU(), nn.Linear(hidden, width))

    def compute_powers(self, samples: Tensor, hop: int) -> Tensor:
        """(B, T) to (B, frames, bins), without the Nyquist bin."""
        frames = samples.unfold(-1, len(self.window), hop) * self.window
        return compute_power(torch.fft.rfft(frames))[..., :-1]

    def forward(self, relative_powers: Tensor) -> Tensor:
        return self.layers((relative_powers + 1e-3).log() / 3 + 1.3)
