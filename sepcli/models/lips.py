"""Encode lip movement, and assign two separated streams to two faces.

In video frame t, the log odds that face f produces sound c is a bilinear score of their encodings:

    e_fc(t) = <W_v lips_f(t), W_a audio_c(t)> / 4

The candidates c are stream 1, stream 2, their sum and silence. Each hypothesis h gives one candidate to
face 1 and its complement h' to face 2. The first stage may swap its streams at any time, so a network
predicts a swap hazard d(t) >= 0 from the audio. With D = cumsum(d), evidence from frame u decays as

    z_h(t) = a * sum_u exp(-|D(t) - D(u)|) (e_1h(u) + e_2h'(u)) + b_h

where the scale a, and the bias b_h of the sum and of silence, are learned. With P = softmax_h(z), face 1
receives the fraction w_1s = P_s + P_sum of stream s, and face 2 receives w_2s = 1 - w_1s.

Shapes: N faces or streams, B batch, V video frames, C channels.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sepcli.models.images import ShuffleNet, to_channels_last
from sepcli.models.spectra import compute_power, create_mel_filterbank

STEM_KERNEL_FRAMES = 5
MOVING_AVERAGE_FRAMES = 15
"""Subtracting this moving average removes a face's appearance and leaves its movement."""
OUTLINE_SCALE = 0.01
"""The typical movement of a lip contour feature, in eye distances."""
MEL_BAND_COUNT, SPECTRA_PER_FRAME = 24, 4


class TemporalNetwork(nn.Module):
    """A TCN over (N, V, C): dilated three-tap convolutions with residual connections."""

    def __init__(self, in_channels: int, width: int, dilations: Sequence[int]) -> None:
        super().__init__()
        self.dilations = dilations
        self.entry = nn.Linear(in_channels, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in dilations)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(3 * width, width), nn.GELU(), nn.Linear(width, width)) for _ in dilations
        )
        self.exit = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.entry(x)
        for dilation, norm, layer in zip(self.dilations, self.norms, self.layers, strict=True):
            padded = F.pad(norm(x), (0, 0, dilation, dilation))
            x = x + layer(
                torch.cat([padded.narrow(1, tap * dilation, x.shape[1]) for tap in range(3)], dim=-1)
            )
        return self.exit(x)


class LipEncoder(nn.Module):
    """A 3-D convolution, ShuffleNet v2 on each frame, and a TCN that also takes the lip contour."""

    def __init__(
        self, pooling: int, widths: Sequence[int], repeats: Sequence[int], outline_size: int, output_size: int
    ) -> None:
        super().__init__()
        self.pooling, kernel = pooling, 7 if pooling == 1 else 5
        # With one input channel, a 3-D convolution is a 2-D one over neighbouring frames as channels.
        self.stem = nn.Sequential(
            nn.Conv2d(STEM_KERNEL_FRAMES, widths[0], kernel, 2, kernel // 2, bias=False),
            nn.MaxPool2d(2),
            nn.BatchNorm2d(widths[0]),
            nn.ReLU(),
        )
        self.frames = ShuffleNet(widths, repeats)
        self.temporal = TemporalNetwork(widths[-1] + outline_size, output_size, (1, 1, 2))

    def forward(self, mouths: Tensor, outlines: Tensor, visibility_mask: Tensor) -> Tensor:
        """(N, V, 88, 88), (N, V, outline_size) and (N, V) to (N, V, output_size), zero where not visible."""
        image_size, frame_count, device = mouths.shape[-1] // self.pooling, mouths.shape[1], mouths.device
        with torch.autocast(device.type, enabled=False):
            pooling = torch.eye(image_size, device=device).repeat_interleave(self.pooling, 0) / self.pooling
            pixels = ((mouths.float() @ pooling).mT @ pooling).flatten(2)
            pixels = pixels - pixels.mean(-1, keepdim=True)
            pixels = pixels / (pixels.norm(dim=-1, keepdim=True) / pixels.shape[-1] ** 0.5 + 2)
            indices = torch.arange(frame_count, device=device)
            is_adjacent = (indices - indices[:, None]).abs() <= MOVING_AVERAGE_FRAMES // 2
            moving_average = F.normalize(is_adjacent * visibility_mask[:, None].float(), 1, -1)
            high_pass = (torch.eye(frame_count, device=device) - moving_average) * visibility_mask[..., None]
            outlines = high_pass @ outlines.float() / OUTLINE_SCALE
        padding = STEM_KERNEL_FRAMES // 2
        windows = F.pad(3 * high_pass @ pixels, (0, 0, padding, padding)).unfold(1, STEM_KERNEL_FRAMES, 1)
        windows = windows.reshape(-1, image_size, image_size, STEM_KERNEL_FRAMES)
        images = to_channels_last(windows.permute(0, 3, 1, 2))
        frames = self.frames(self.stem(images)).unflatten(0, visibility_mask.shape)
        return (
            self.temporal(torch.cat([frames, outlines.to(frames.dtype)], dim=-1)) * visibility_mask[..., None]
        )


class LipMatcher(nn.Module):
    """In the module's formulas, `ear` encodes audio, `heard` is W_a, `seen` is W_v, `change` predicts d,
    `weight` parameterizes a, and `both_to_one` parameterizes b."""

    mel_filterbank: Tensor

    def __init__(self, bin_count: int, lip_channels: int, width: int) -> None:
        super().__init__()
        self.register_buffer(
            "mel_filterbank", create_mel_filterbank(MEL_BAND_COUNT, bin_count), persistent=False
        )
        self.ear = TemporalNetwork(MEL_BAND_COUNT * SPECTRA_PER_FRAME, width, (1, 1, 2))
        self.heard, self.seen = nn.Linear(width, width // 2), nn.Linear(lip_channels, width // 2, bias=False)
        self.change = nn.Sequential(nn.Linear(2 * width, width // 2), nn.GELU(), nn.Linear(width // 2, 1))
        self.weight = nn.Parameter(torch.tensor(0.0))
        self.both_to_one = nn.Parameter(torch.tensor(-0.2))

    def encode_audio(self, powers: Tensor) -> Tensor:
        """Map (..., 4 * V, bins), relative to the mixture's mean power, to (..., V, C)."""
        with torch.autocast(powers.device.type, enabled=False):
            log_mel = (powers @ self.mel_filterbank + 3e-2).log() / 2.5 + 0.5
        frames = log_mel.reshape(
            -1, log_mel.shape[-2] // SPECTRA_PER_FRAME, MEL_BAND_COUNT * SPECTRA_PER_FRAME
        )
        return self.ear(frames).unflatten(0, powers.shape[:-2])

    def project_lips(self, lips: Tensor) -> Tensor:
        """The dot product of this and `project_audio` is e."""
        return self.seen(lips).float() / 4

    def project_audio(self, audio: Tensor) -> Tensor:
        return self.heard(audio).float()

    def compute_match_logits(self, lips: Tensor, audio: Tensor) -> Tensor:
        """Return e: (..., faces, candidates, V)."""
        return torch.einsum(
            "...fvc,...svc->...fsv", self.project_lips(lips), self.project_audio(audio)
        ).float()

    def forward(
        self, lips: Tensor, visibility_mask: Tensor, spectra: Tensor, evidence_scale: float = 1.0
    ) -> Tensor:
        """Return w, (B, faces, streams, V), for the streams' `spectra`, (B, 2, 4 * V, bins).

        `evidence_scale` multiplies a.
        """
        # Only the matching loss trains these layers: the separation loss would overfit them to speakers.
        with torch.no_grad():
            powers = torch.cat([compute_power(spectra), compute_power(spectra.sum(1, keepdim=True))], dim=1)
            audio = self.encode_audio(F.pad(powers, (0, 0, 0, 0, 0, 1)))  # the padding is silence
            match_logits = self.compute_match_logits(lips, audio)
        pair_features = torch.cat([audio[:, :2].mean(1), audio[:, 0] * audio[:, 1]], dim=-1)
        cumulative_hazard = F.softplus(self.change(pair_features).float() - 4).cumsum(1)
        with torch.autocast(lips.device.type, enabled=False):
            decay = (cumulative_hazard - cumulative_hazard.mT).abs().neg().exp()
            joint_logits = match_logits[:, 0] + match_logits[:, 1, [1, 0, 3, 2]]
            logits = joint_logits @ decay * ((3 * self.weight - 1.5).exp() * evidence_scale)
            logits[:, 2:] += 10 * self.both_to_one
            # With no visible face, the streams keep their order.
            logits[:, 0] += torch.where(visibility_mask.flatten(1).any(1, keepdim=True), 0, 20)
            probabilities = logits.softmax(1)
            first_face = probabilities[:, :2] + probabilities[:, 2:3]
            return torch.stack([first_face, 1 - first_face], dim=1)
