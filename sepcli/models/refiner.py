"""Corrects a separator's estimates on a long STFT, which resolves harmonics that short windows cannot.

In each bin below 3 kHz, let X be the mixture, Y_s the estimate of speaker s, and V = sum_s Y_s. With the
floored power p(Z) = |Z|^2 + POWER_FLOOR * mean(x^2) and the ratio mask r_s = p(Y_s) / sum_k p(Y_k):

    Y_s' = Y_s + (r_s V - Y_s) / 2 + conj(a_s) Y_s + conj(b_s) (X - Y_s)

The complex gains a_s and b_s start at zero. One network, shared by all speakers, predicts them from eight
real features per bin, where O_s = V - Y_s:

    log p(X), log p(Y_s) and log p(O_s), each relative to the floor;  2 r_s - 1;
    2 Y_s conj(O_s) / (p(Y_s) + p(O_s));  2 Y_s conj(X) / (p(Y_s) + p(X))

No feature depends on the input's level or on the order of the speakers.

Shapes: B batch, S speakers, T samples, F frames, K bands, C channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sepcli.models.int8 import Int8ReluConv2d, QuantizableModule
from sepcli.models.spectra import overlap_add
from sepcli.models.streaming_state import NoState, StreamingState, is_short_block

WINDOW, HOP = 1024, 256
BAND_COUNT, BINS_PER_BAND = 48, 4
"""The bands span 3 kHz at 16 kHz, which contains nearly all of the power of speech."""
LOW_BAND_COUNT = 24
"""These bands contain about four fifths of the remaining error, so extra layers process only them."""
FEATURE_COUNT, GAIN_COUNT, LAYER_COUNT = 8, 4, 6
POWER_FLOOR = 3e-4 * WINDOW
"""Multiplied by the mixture's power and added to each bin's: about 30 dB below the mean bin."""


class RefinerLayer(QuantizableModule):
    """A convolution over adjacent bands and frames (`nearby`), then a linear map over bands (`along`)."""

    def __init__(self, width: int, band_count: int, is_causal: bool) -> None:
        super().__init__()
        self.is_causal = is_causal
        kernel_frames, padding_frames = (2, 0) if is_causal else (3, 1)
        self.nearby = nn.Conv2d(width, width, (3, kernel_frames), padding=(1, padding_frames))
        self.along = nn.Parameter(torch.eye(band_count))
        self.int8_convolution: Int8ReluConv2d | None = None

    def quantize_weights(self) -> None:
        if not self.is_causal:  # a range per call would depend on later frames
            self.int8_convolution = Int8ReluConv2d(self.nearby)

    def forward(self, x: Tensor, state: StreamingState) -> Tensor:
        """(B, K, F, C) to the same shape."""
        if self.int8_convolution:
            convolved = self.int8_convolution(x)
        else:
            activated = state.prepend_context(x.relu(), 1, axis=2) if self.is_causal else x.relu()
            convolved = self._convolve(activated)
        return x + torch.bmm(self.along.expand(len(x), -1, -1), convolved.flatten(2)).view_as(x)

    def _convolve(self, x: Tensor) -> Tensor:
        if self.is_causal and is_short_block(x):  # oneDNN would repack the weights for each block
            patches = F.pad(x, (0, 0, 0, 0, 1, 1)).unfold(1, 3, 1).unfold(2, 2, 1).flatten(3)
            return F.linear(patches, self.nearby.weight.flatten(1), self.nearby.bias)
        return self.nearby(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class RefinerBase(nn.Module):
    """The network that the offline and causal refiners share. `places` is its band embedding."""

    def __init__(self, width: int, low_layer_count: int, is_causal: bool) -> None:
        super().__init__()
        self.entry = nn.Linear(FEATURE_COUNT * BINS_PER_BAND, width, bias=False)
        self.places = nn.Parameter(torch.zeros(BAND_COUNT, 1, width))
        self.layers = nn.ModuleList(RefinerLayer(width, BAND_COUNT, is_causal) for _ in range(LAYER_COUNT))
        self.low_layers = nn.ModuleList(
            RefinerLayer(width, LOW_BAND_COUNT, is_causal) for _ in range(low_layer_count)
        )
        self.exit = nn.Linear(width, GAIN_COUNT * BINS_PER_BAND, bias=False)
        nn.init.zeros_(self.exit.weight)

    def load_refiner_weights(self, source_refiner: "Refiner") -> None:
        self.load_state_dict(source_refiner.state_dict())

    def refine_clip(self, estimates: Tensor, mixture: Tensor) -> Tensor:
        """The step after overlap-add: `estimates` (B, S, T) and `mixture` (B, T) to (B, S, T)."""
        raise NotImplementedError

    def compute_corrections(self, frames: Tensor, mixture_power: Tensor, state: StreamingState) -> Tensor:
        """Map windowed frames of the mixture and the estimates, (B, 1 + S, F, WINDOW), to Y' - Y.

        `mixture_power` is (B, 1) or (B, F). The result is (B, S, F, WINDOW), in the time domain.
        """
        bin_count = BAND_COUNT * BINS_PER_BAND
        spectra = torch.view_as_real(torch.fft.rfft(frames))[..., :bin_count, :]
        # (real and imaginary, B, 1 + S, BINS_PER_BAND, K, F)
        spectra = spectra.unflatten(3, (-1, BINS_PER_BAND)).permute(5, 0, 1, 4, 3, 2).contiguous()
        mixture, estimates = spectra[:, :, :1], spectra[:, :, 1:]
        total = estimates.sum(2, keepdim=True)
        floor = mixture_power[:, None, None, None] * POWER_FLOOR + 1e-20
        interference = total - estimates
        powers = [x[0].square() + x[1].square() + floor for x in (mixture, estimates, interference)]
        bin_power, estimate_power, interference_power = powers
        ratio_mask = estimate_power / estimate_power.sum(1, keepdim=True)
        features = [
            *(((power / floor).log() / 4 - 1).expand_as(ratio_mask) for power in powers),
            2 * ratio_mask - 1,
            *(_multiply_conjugate(estimates, interference) * (2 / (estimate_power + interference_power))),
            *(_multiply_conjugate(estimates, mixture) * (2 / (estimate_power + bin_power))),
        ]
        estimate_gain, residual_gain = self._predict_gains(torch.stack(features, 2), state)
        correction = (
            (ratio_mask * total - estimates) / 2
            + _multiply_conjugate(estimates, estimate_gain)
            + _multiply_conjugate(mixture - estimates, residual_gain)
        )
        correction = correction.permute(1, 2, 5, 4, 3, 0).flatten(3, 4)
        correction = F.pad(correction, (0, 0, 0, WINDOW // 2 + 1 - bin_count))
        return torch.fft.irfft(torch.view_as_complex(correction.contiguous()))

    def run_layers(self, x: Tensor, state: StreamingState) -> Tensor:
        """(B * S, K, F, C) to the same shape."""
        for layer in self.layers:
            x = layer(x, state)
        return x

    def _predict_gains(self, features: Tensor, state: StreamingState) -> Tensor:
        """(B, S, FEATURE_COUNT, BINS_PER_BAND, K, F) to (a and b, 2, B, S, BINS_PER_BAND, K, F)."""
        rows = features.flatten(0, 1).flatten(1, 2).flatten(2).mT
        x = torch.bmm(rows, self.entry.weight.T.expand(len(rows), -1, -1)).unflatten(1, (BAND_COUNT, -1))
        x = self.run_layers(x + self.places.to(x.dtype), state)
        if self.low_layers:
            low_bands, high_bands = x.split([LOW_BAND_COUNT, BAND_COUNT - LOW_BAND_COUNT], 1)
            low_bands = low_bands.contiguous()
            for layer in self.low_layers:
                low_bands = layer(low_bands, state)
            x = torch.cat([low_bands, high_bands], 1)
        gains = self.exit(x.flatten(1, 2)).mT.contiguous().float()
        return gains.view(*features.shape[:2], 2, 2, *features.shape[3:]).permute(2, 3, 0, 1, 4, 5, 6)


class Refiner(RefinerBase):
    """The offline refiner, for whole clips."""

    window: Tensor

    def __init__(self, width: int, low_layer_count: int) -> None:
        super().__init__(width, low_layer_count, is_causal=False)
        self.register_buffer("window", torch.hann_window(WINDOW), persistent=False)

    def refine_clip(self, estimates: Tensor, mixture: Tensor) -> Tensor:
        return self(estimates, mixture)

    def forward(self, estimates: Tensor, mixture: Tensor) -> Tensor:
        length, padding = mixture.shape[-1], WINDOW - HOP
        signals = F.pad(torch.cat([mixture.unsqueeze(1), estimates], 1), (padding, padding + -length % HOP))
        power = mixture.square().mean(-1, keepdim=True)
        frames = self.compute_corrections(signals.unfold(-1, WINDOW, HOP) * self.window, power, NoState())
        frames = frames * (self.window * (HOP / self.window.square().sum()))
        corrections = overlap_add(frames.flatten(0, 1), HOP)[:, padding : padding + length]
        return estimates + corrections.view_as(estimates)


def _multiply_conjugate(a: Tensor, b: Tensor) -> Tensor:
    """Return a * conj(b), with the real and imaginary parts on the first axis."""
    return torch.stack([a[0] * b[0] + a[1] * b[1], a[1] * b[0] - a[0] * b[1]])
