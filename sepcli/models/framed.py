"""Separators that split the input into frames, process the frames and overlap-add the results.

Tensors are channels-last, so a 1x1 convolution is a `Linear`.
Shapes: B batch, S speakers, T samples, F frames, N encoder filters.
"""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from sepcli.models.base import SeparatorNetwork
from sepcli.models.configs import Activation, FramedConfig, MaskingConfig
from sepcli.models.refiner import Refiner, RefinerBase
from sepcli.models.spectra import overlap_add
from sepcli.models.streaming_state import NoState, StreamingState

ACTIVATIONS: dict[Activation, Callable[[], nn.Module]] = {
    "linear": nn.Identity,
    "relu": nn.ReLU,
    "sigmoid": nn.Sigmoid,
    "softmax": lambda: nn.Softmax(dim=2),  # over the speakers of (B, F, S, N), or the filters of (B, F, N)
    "tanh": nn.Tanh,
    "gelu": nn.GELU,
    "swish": nn.SiLU,
    "leaky_relu": nn.LeakyReLU,
    "prelu": nn.PReLU,
}


class FramedSeparator(SeparatorNetwork):
    """If `capabilities.is_causal`, `process_block` may be called on consecutive blocks of a stream."""

    config: FramedConfig

    @property
    def hop(self) -> int:
        return self.config.hop

    def process_frames(self, samples: Tensor, state: StreamingState) -> Tensor:
        """(B, T) to (B, hops, S, span), for every complete span."""
        raise NotImplementedError

    def split_frames(self, samples: Tensor) -> Tensor:
        return samples.unfold(-1, self.config.window, self.config.stride)

    def get_end_padding(self, sample_count: int) -> int:
        """Return the number of zeros to append to an input of `sample_count` samples."""
        config = self.config
        excess = sample_count + 2 * config.padding - config.span
        if excess < 0:
            return config.padding - excess
        return config.padding + (-excess % config.hop if config.partial_frame else 0)

    def process_block(self, samples: Tensor, state: StreamingState) -> Tensor:
        """(B, T) to (B, S, T). The last `window - stride` samples lack the overlap of later frames."""
        frames = self.process_frames(samples, state).float()
        return overlap_add(frames.transpose(2, 3), self.config.hop).transpose(1, 2)

    def forward(self, mixture: Tensor) -> Tensor:
        """(B, T) to (B, S, T)."""
        length, padding = mixture.shape[-1], self.config.padding
        estimates = self.process_block(F.pad(mixture, (padding, self.get_end_padding(length))), NoState())
        return F.pad(estimates, (-padding, length + padding - estimates.shape[-1]))


class MaskingSeparator(FramedSeparator):
    """Encodes the mixture with learned filters, applies one mask per speaker, and decodes each result."""

    config: MaskingConfig
    refiner: RefinerBase | None

    def __init__(self, config: MaskingConfig) -> None:
        super().__init__(config)
        self.encoder = nn.Linear(config.window, config.filters, bias=False)
        self.encoder_activation = ACTIVATIONS[config.encoder_activation]()
        self.mask_activation = ACTIVATIONS[config.mask_activation]()
        self.decoder = nn.Linear(config.filters, config.window, bias=False)

    def add_refiner(self, config: MaskingConfig) -> None:
        """Call this last in a constructor: a checkpoint stores optimizer state in parameter order."""
        self.refiner = Refiner(config.refiner, config.refiner_low_layers) if config.refiner else None

    def separate_unrefined(self, mixture: Tensor) -> Tensor:
        """`forward` without the offline refiner. A causal refiner is part of `process_frames` and runs."""
        return super().forward(mixture)

    def forward(self, mixture: Tensor) -> Tensor:
        estimates = self.separate_unrefined(mixture)
        return estimates if self.refiner is None else self.refiner.refine_clip(estimates, mixture)

    def compute_mask_logits(self, encoded: Tensor, samples: Tensor, state: StreamingState) -> Tensor:
        """Map `encoded` (B, F, N), the encoding of `samples` (B, T), to (B, F, S * N)."""
        raise NotImplementedError

    def process_frames(self, samples: Tensor, state: StreamingState) -> Tensor:
        encoded = self.encoder_activation(self.encoder(self.split_frames(samples).contiguous()))
        logits = self.compute_mask_logits(encoded, samples, state).unflatten(-1, (self.config.speakers, -1))
        return self.decoder(self.mask_activation(logits) * encoded.unsqueeze(2))
