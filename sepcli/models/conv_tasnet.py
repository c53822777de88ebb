"""Conv-TasNet (Luo and Mesgarani, 2019), offline and causal.

Shapes: B batch, F frames, N filters, C bottleneck channels, H hidden channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sepcli.models.causal_refiner import CausalRefiner
from sepcli.models.configs import ConvTasNetConfig
from sepcli.models.framed import MaskingSeparator
from sepcli.models.norms import Norm
from sepcli.models.spectra import LogSpectrum, compute_recent_level, overlap_add
from sepcli.models.streaming_state import StreamingState

LEVEL_FRAMES = 256


class PReLU(nn.PReLU):
    """Equivalent to `nn.PReLU`, whose CPU backward pass is not vectorized."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu and input.requires_grad:
            positive = input.relu()
            return torch.addcmul(positive, input - positive, self.weight.to(input.dtype))
        return super().forward(input)


class DepthwiseConv(nn.Module):
    """A dilated depthwise convolution over (B, F, H), as a sum of shifted copies."""

    def __init__(self, channels: int, kernel: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.weight = nn.Parameter(torch.empty(kernel, channels).uniform_(-1, 1) / kernel**0.5)
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, padded: Tensor) -> Tensor:
        frame_count = padded.shape[1] - (len(self.weight) - 1) * self.dilation
        output = self.bias.to(padded.dtype)
        for tap, weight in enumerate(self.weight.to(padded.dtype)):
            output = torch.addcmul(output, padded.narrow(1, tap * self.dilation, frame_count), weight)
        return output


class ConvBlock(nn.Module):
    def __init__(self, config: ConvTasNetConfig, dilation: int) -> None:
        super().__init__()
        hidden = config.hidden
        self.is_causal = config.causal
        self.context_frames = (config.kernel - 1) * dilation
        self.expand = nn.Linear(config.bottleneck, hidden)
        self.prelu1 = PReLU()
        self.norm1 = Norm(hidden, config.norm)
        self.depthwise = DepthwiseConv(hidden, config.kernel, dilation)
        self.prelu2 = PReLU()
        self.norm2 = Norm(hidden, config.norm)
        self.project = nn.Linear(hidden, config.bottleneck + config.skip)

    def forward(self, x: Tensor, state: StreamingState) -> Tensor:
        """(B, F, C) to (B, F, C + skip): the residual and skip outputs, concatenated."""
        x = self.norm1(self.prelu1(self.expand(x)), state)
        if self.is_causal:
            x = state.prepend_context(x, self.context_frames)
        else:
            x = F.pad(x, (0, 0, self.context_frames // 2, self.context_frames - self.context_frames // 2))
        return self.project(self.norm2(self.prelu2(self.depthwise(x)), state))


class ConvTasNet(MaskingSeparator):
    config: ConvTasNetConfig

    def __init__(self, config: ConvTasNetConfig) -> None:
        super().__init__(config)
        self.encoder_norm = Norm(config.filters, config.norm)
        self.bottleneck = nn.Linear(config.filters, config.bottleneck)
        if size := config.spectrum:  # an asymmetric window that peaks near the newest sample
            rise, fall = torch.hann_window(2 * size - size // 4), torch.hann_window(size // 4)
            window = torch.cat([rise[: size - size // 8], fall[size // 8 :]])
            self.spectrum = LogSpectrum(window, config.bottleneck, config.bottleneck)
        self.blocks = nn.ModuleList(
            ConvBlock(config, 2**level) for _ in range(config.repeats) for level in range(config.blocks)
        )
        self.head_input = PReLU()
        self.head = nn.Linear(config.skip or config.bottleneck, config.speakers * config.filters)
        if config.has_causal_refiner:
            self.refiner = CausalRefiner(
                config.refiner, config.refiner_low_layers, config.window - config.stride
            )
        else:
            self.add_refiner(config)

    def copy_for_inference(self, device: torch.device, dtype: torch.dtype) -> "ConvTasNet":
        from sepcli.models.folded_conv_tasnet import FoldedConvTasNet  # subclasses of this class
        from sepcli.models.streaming_conv_tasnet import StreamingConvTasNet

        config = self.config
        is_foldable = config.norm == "global" and config.kernel == 3 and not config.causal
        if is_foldable and device.type == "cpu" and torch.backends.mkldnn.is_available():
            # Only the refiner is quantized: 24 blocks in int8 agree with float32 to just 27 dB.
            if dtype == torch.int8:
                return FoldedConvTasNet(super().copy_for_inference(device, dtype), torch.float32)
            return FoldedConvTasNet(self, dtype)
        network = super().copy_for_inference(device, dtype)
        is_streamable = config.causal and config.norm == "cumulative" and dtype == torch.float32
        return StreamingConvTasNet(network) if is_streamable and device.type == "cpu" else network

    def project_input(self, encoded: Tensor, samples: Tensor, state: StreamingState) -> Tensor:
        """Return (B, F, C + skip): the residual path, concatenated with a zero skip path."""
        config = self.config
        x = self.bottleneck(self.encoder_norm(encoded, state))
        if config.spectrum:
            context = state.read_state(samples, samples.shape[0], config.spectrum - config.window)
            samples = torch.cat([context, samples], dim=1)
            state.write_state(samples[:, x.shape[1] * config.stride :][:, : context.shape[1]])
            powers = self.spectrum.compute_powers(samples, config.stride)
            x = x + self.spectrum(powers / compute_recent_level(powers, LEVEL_FRAMES, state))
        return F.pad(x, (0, config.skip))

    def project_output(self, paths: Tensor) -> Tensor:
        return self.head(self.head_input(paths[..., -self.head.in_features :]))

    def compute_mask_logits(self, encoded: Tensor, samples: Tensor, state: StreamingState) -> Tensor:
        return self.project_output(self.run_blocks(self.project_input(encoded, samples, state), state))

    def run_blocks(self, paths: Tensor, state: StreamingState) -> Tensor:
        for block in self.blocks:
            paths = paths + block(paths[..., : self.config.bottleneck], state)
        return paths

    def process_frames(self, samples: Tensor, state: StreamingState) -> Tensor:
        config = self.config
        if self.refiner is None or not config.has_causal_refiner:
            return super().process_frames(samples, state)
        mixture = samples.unfold(-1, config.span, config.hop)
        frames = (
            super()
            .process_frames(samples[:, : (mixture.shape[1] - 1) * config.hop + config.span], state)
            .float()
        )
        groups = frames.unflatten(1, (-1, config.hop // config.stride)).transpose(2, 3)
        estimates = overlap_add(groups.flatten(0, 2), config.stride).unflatten(0, groups.shape[:3])
        return self.refiner(estimates, mixture, state)
