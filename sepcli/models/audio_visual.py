"""The two-stage audio-visual separator: audio-only estimates, then a complex mask for each of two faces.

With the mixture's STFT X, the first stage's estimates Y_s and the lip matcher's assignment w (see `lips.py`),
face f starts from the mask G_f = sum_s w_fs Y_s / X. A U-Net predicts the complex terms g_f and o_f of the
final mask, M_f = G_f (1 + g_f) + o_f.

Shapes: B batch, T samples, V video frames, F = 4 V STFT frames, K bins.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sepcli.models import build_network
from sepcli.models.base import Network
from sepcli.models.configs import AudioVisualConfig
from sepcli.models.images import ResNet18, UNet
from sepcli.models.lips import SPECTRA_PER_FRAME, LipEncoder, LipMatcher
from sepcli.models.spectra import compute_power

WINDOW, HOP, FFT_SIZE = 400, 160, 512
SAMPLES_PER_VIDEO_FRAME = SPECTRA_PER_FRAME * HOP


class StageOutputs(NamedTuple):
    first_estimates: Tensor
    """(B, 2, T): the first stage's output, in arbitrary order."""
    spectra: Tensor
    """(B, 1, F, K): the mixture's STFT."""
    masks: Tensor
    """Complex (B, 2, F, K), one per face."""
    lips: Tensor
    """(B, 2, V, channels)"""


class AudioVisual(Network):
    config: AudioVisualConfig
    window: Tensor

    def __init__(self, config: AudioVisualConfig) -> None:
        super().__init__(config)
        first_config = dict(config.first)
        first_architecture = first_config.pop("architecture", "")
        self.first = build_network(first_architecture, first_config)
        if self.first.capabilities.stream_counts != (2,) or self.first.capabilities.needs_video:
            raise ValueError(
                f"the first stage must be an audio-only separator of 2 speakers, got {first_architecture} "
                f"with {self.first.capabilities.max_stream_count} outputs"
            )
        self.register_buffer("window", torch.hann_window(WINDOW), persistent=False)
        self.voice = ResNet18(2, config.resnet_width, config.resnet_stride, config.identity)
        self.face = ResNet18(3, config.resnet_width, config.resnet_stride, config.identity)
        self.lips = LipEncoder(
            config.mouth_pooling, config.shuffle_widths, config.shuffle_repeats, config.outline, config.lips
        )
        self.matcher = LipMatcher(FFT_SIZE // 2 + 1, config.lips, config.matcher)
        self.unet = UNet(8, config.unet_widths, 2 * (config.lips + 2 * config.identity), 8)

    def compute_stft(self, samples: Tensor) -> Tensor:
        """(..., T) to (..., F, K)."""
        padded = F.pad(samples, (0, -(samples.shape[-1] + HOP) % SAMPLES_PER_VIDEO_FRAME)).flatten(0, -2)
        spectra = torch.stft(
            padded, FFT_SIZE, HOP, WINDOW, self.window, pad_mode="constant", return_complex=True
        )
        return spectra.mT.unflatten(0, samples.shape[:-1])

    def compute_relative_powers(self, streams: Tensor, mixture: Tensor) -> Tensor:
        """Map (B, S, T) to (B, S, F, K) powers, relative to the mean power of the (B, T) `mixture`."""
        mixture_power = compute_power(self.compute_stft(mixture[:, None])).mean((2, 3), keepdim=True) + 1e-20
        return compute_power(self.compute_stft(streams)) / mixture_power

    def encode_lips(self, mouths: Tensor, outlines: Tensor, visibility_mask: Tensor) -> Tensor:
        """Return (B, 2, V, channels). A face that is never visible is skipped, and gets zeros."""
        lips = torch.zeros(*visibility_mask.shape, self.config.lips, device=visibility_mask.device)
        visible = visibility_mask.any(-1)
        if visible.any():
            lips[visible] = self.lips(mouths[visible], outlines[visible], visibility_mask[visible]).float()
        return lips

    def run_stages(
        self, mixture: Tensor, mouths: Tensor, outlines: Tensor, visibility_mask: Tensor, portraits: Tensor
    ) -> StageOutputs:
        """`mixture` is (B, T). The others are the fields of `VisualFeatures`, with leading axes (B, 2)."""
        return self.run_second_stage(
            mixture, self.first(mixture), mouths, outlines, visibility_mask, portraits
        )

    def run_second_stage(
        self, mixture: Tensor, first_estimates: Tensor, *features: Tensor, evidence_scale: float = 1.0
    ) -> StageOutputs:
        """Refine any (B, 2, T) `first_estimates`. `evidence_scale` is that of `LipMatcher.forward`."""
        mouths, outlines, visibility_mask, portraits = features
        spectra = self.compute_stft(mixture[:, None])
        scale = (compute_power(spectra).mean((2, 3), keepdim=True) + 1e-24).rsqrt()
        normalized, estimate_spectra = spectra * scale, self.compute_stft(first_estimates * scale[..., 0])
        missing_frame_count = spectra.shape[2] // SPECTRA_PER_FRAME - visibility_mask.shape[2]
        lips = self.encode_lips(mouths, outlines, visibility_mask)
        padded_lips = F.pad(lips, (0, 0, 0, missing_frame_count))
        assignment = self.matcher(padded_lips, visibility_mask, estimate_spectra, evidence_scale)

        weights = assignment.repeat_interleave(SPECTRA_PER_FRAME, dim=-1)
        powers = compute_power(normalized) + 1e-6
        ratios = torch.view_as_real(estimate_spectra * (normalized.conj() * powers.reciprocal())).flatten(3)
        masks = torch.addcmul(
            weights[:, :, 0, :, None] * ratios[:, :1], weights[:, :, 1, :, None], ratios[:, 1:]
        )
        masks = torch.view_as_complex(masks.unflatten(3, (-1, 2)))

        compressed_estimates = _compress_magnitude(estimate_spectra.detach()).flatten(0, 1)
        voice_embeddings = self.voice(_stack_channels(compressed_estimates))
        voice_embeddings = assignment.detach().mT @ voice_embeddings.unflatten(0, (-1, 1, 2)).float()
        pixels = portraits.flatten(0, 1).permute(0, 3, 1, 2) / 64 - 2
        face_embeddings = self.face(pixels).unflatten(0, (-1, 2, 1))
        face_embeddings = (face_embeddings * visibility_mask.any(-1)[..., None, None]).expand_as(
            voice_embeddings
        )
        conditioning = torch.cat([padded_lips, voice_embeddings, face_embeddings], dim=-1).mT.flatten(1, 2)

        confidence = (2 * weights[:, :1].detach() - 1).square().mean(2)[..., None].expand_as(powers)
        context = torch.complex((powers + 1e-4).log() / 4 + 1, confidence)
        image = _stack_channels(
            _compress_magnitude(normalized[:, 0]), context[:, 0], *masks.detach().unbind(1)
        )
        corrections = self.unet(image[..., :-1].clamp(-4, 4), conditioning.unsqueeze(3)).permute(0, 2, 3, 1)
        corrections = torch.view_as_complex(F.pad(corrections, (0, 0, 0, 1)).float().unflatten(-1, (4, 2)))
        gains, offsets = corrections.permute(0, 3, 1, 2).contiguous().chunk(2, dim=1)
        return StageOutputs(first_estimates, spectra, masks + masks * gains + offsets, lips)

    def forward(self, mixture: Tensor, *visual_features: Tensor) -> Tensor:
        """Return (B, 2, T): each face's speech. A face that is never visible gets the remaining speech."""
        return self.synthesize_waveforms(self.run_stages(mixture, *visual_features))

    def synthesize_waveforms(self, outputs: StageOutputs) -> Tensor:
        masked, length = (outputs.masks * outputs.spectra).flatten(0, 1).mT, outputs.first_estimates.shape[-1]
        return torch.istft(masked, FFT_SIZE, HOP, WINDOW, self.window, length=length).unflatten(0, (-1, 2))


def _compress_magnitude(spectra: Tensor) -> Tensor:
    """Replace each magnitude by its square root, keeping the phase."""
    return spectra * (compute_power(spectra) + 1e-6).rsqrt().sqrt()


def _stack_channels(*planes: Tensor) -> Tensor:
    """Stack complex (B, F, K) planes as the real channels of (B, 2 * planes, F, K)."""
    return torch.view_as_real(torch.stack(planes, dim=-1)).flatten(3).permute(0, 3, 1, 2)
