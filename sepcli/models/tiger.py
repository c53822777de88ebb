"""TIGER (Xu, Li, Chen and Hu, 2025): a band-split separator that repeats one block with shared weights.

The block has a layer along frequency and a layer along time. The complex masks sum to 1, so the streams sum
to the mixture, noise included.

B batch, S speakers, T frames, K bands, W bins per band, C channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sepcli.models.base import SeparatorNetwork
from sepcli.models.configs import TigerConfig
from sepcli.models.tiger_layers import AxisLayer

BAND_NORM_EPS = torch.finfo(torch.float32).eps


def create_weight(*shape: int, fan_in: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5))


class ZoneEncoder(nn.Module):
    """A norm and a projection for each of K equally wide bands: complex (B, K * W, T) to (B, K, T, C)."""

    def __init__(self, band_count: int, bin_count: int, channels: int) -> None:
        super().__init__()
        self.norm_weight = nn.Parameter(torch.ones(band_count, 2 * bin_count))
        self.norm_bias = nn.Parameter(torch.zeros(band_count, 2 * bin_count))
        self.weight = create_weight(band_count, channels, 2 * bin_count, fan_in=2 * bin_count)
        self.bias = create_weight(band_count, channels, fan_in=2 * bin_count)

    def forward(self, spectrum: Tensor) -> Tensor:
        bands = spectrum.unflatten(1, (len(self.weight), -1))
        parts = torch.cat([bands.real, bands.imag], 2)
        parts = F.layer_norm(parts, parts.shape[2:], eps=BAND_NORM_EPS).mT
        parts = torch.addcmul(self.norm_bias[:, None], parts, self.norm_weight[:, None])
        return parts @ self.weight.mT + self.bias[:, None]


class ZoneMasker(nn.Module):
    """A PReLU and a gated projection in S groups for each band: (B, K, T, C) to complex (B, S, K * W, T)."""

    def __init__(self, band_count: int, bin_count: int, channels: int, speaker_count: int) -> None:
        super().__init__()
        group_channels = channels // speaker_count
        self.activation = nn.PReLU(band_count)
        self.weight = create_weight(
            band_count, speaker_count, 4 * bin_count, group_channels, fan_in=group_channels
        )
        self.bias = create_weight(band_count, speaker_count, 4 * bin_count, fan_in=group_channels)

    def forward(self, bands: Tensor) -> Tensor:
        speaker_count = self.weight.shape[1]
        groups = self.activation(bands).mT.unflatten(2, (speaker_count, -1))
        logits = (self.weight @ groups).float() + self.bias[..., None]
        parts = F.glu(logits.flatten(2, 3), 2).unflatten(2, (2, speaker_count, -1))  # (B, K, 2, S, W, T)
        return torch.complex(*parts.unbind(2)).transpose(1, 2).flatten(2, 3)


class Tiger(SeparatorNetwork):
    config: TigerConfig
    window: Tensor

    def __init__(self, config: TigerConfig) -> None:
        super().__init__(config)
        channels = config.channels
        self.register_buffer("window", torch.hann_window(config.window), persistent=False)
        self.encoders = nn.ModuleList(ZoneEncoder(*zone, channels) for zone in config.zones)
        self.frequency_layer, self.time_layer = AxisLayer(config), AxisLayer(config)
        self.feedback_weight = nn.Parameter(torch.ones(channels))
        self.feedback_bias = nn.Parameter(torch.zeros(channels))
        self.feedback_activation = nn.PReLU()
        self.maskers = nn.ModuleList(ZoneMasker(*zone, channels, config.speakers) for zone in config.zones)

    def forward(self, mixture: Tensor) -> Tensor:
        config, length = self.config, mixture.shape[1]
        padded = F.pad(mixture, (0, max(config.window // 2 + 1 - length, 0)))  # the STFT reflects this many
        spectrum = torch.stft(padded, config.window, config.hop, window=self.window, return_complex=True)
        masks = self.compute_masks(spectrum)
        masks = masks + (1 / config.speakers - masks.mean(1, keepdim=True))
        spectra = (masks * spectrum.unsqueeze(1)).flatten(0, 1)
        streams = torch.istft(spectra, config.window, config.hop, window=self.window, length=length)
        return streams.unflatten(0, (-1, config.speakers))

    def compute_masks(self, spectrum: Tensor) -> Tensor:
        """Complex (B, bins, T) to (B, S, bins, T), before they are made to sum to 1."""
        zones = self.config.zones
        spectra = spectrum.split([band_count * bin_count for band_count, bin_count in zones], 1)
        encoded = torch.cat(
            [encoder(part).transpose(1, 2) for encoder, part in zip(self.encoders, spectra, strict=True)], 2
        ).contiguous()
        feedback_bias = torch.addcmul(self.feedback_bias, encoded, self.feedback_weight)
        x = self.time_layer(self.frequency_layer(encoded))  # (B, T, K, C)
        for _ in range(self.config.repeats - 1):
            x = self.feedback_activation(torch.addcmul(feedback_bias, x, self.feedback_weight))
            x = self.time_layer(self.frequency_layer(x))
        bands = x.transpose(1, 2).split([band_count for band_count, _ in zones], 1)
        return torch.cat([masker(part) for masker, part in zip(self.maskers, bands, strict=True)], 2)
