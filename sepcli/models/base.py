"""The interfaces through which the rest of the program uses a network.

Shapes: B batch, S streams, T samples, N clips, E embedding dimensions.
"""

import copy
from collections.abc import Sequence
from typing import Self, cast

import torch
from torch import Tensor, nn

from sepcli.models.capabilities import Capabilities
from sepcli.models.configs import NetworkConfig
from sepcli.models.int8 import QuantizableModule


class Network(nn.Module):
    """The base class of every architecture."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config

    @property
    def capabilities(self) -> Capabilities:
        return self.config.capabilities

    def require_interface[N: Network](self, interface: type[N]) -> N:
        """Narrow this network's static type to an interface that its capabilities imply."""
        if not isinstance(self, interface):
            raise TypeError(f"expected a {interface.__name__}, got a {type(self).__name__}")
        return cast(N, self)

    def copy_for_inference(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Return an equivalent network on `device`, to be run under autocast to a floating-point `dtype`.

        With `torch.int8`, the layers that support it are quantized, and the others stay in float32.
        """
        network = copy.deepcopy(self).to(device)
        for layer in network.modules():
            if dtype == torch.int8:
                if isinstance(layer, QuantizableModule):
                    layer.quantize_weights()
            elif isinstance(layer, nn.Linear):
                layer.to(dtype)  # autocast would repeat this conversion for every chunk
        return network


class SeparatorNetwork(Network):
    """Separates or denoises audio. `forward` maps a (B, T) mixture of any length to (B, S, T)."""

    @property
    def hop(self) -> int:
        """The number of samples per frame step. An exported graph takes a multiple of it."""
        return 1

    def separate(self, mixture: Tensor, stream_count: int) -> Tensor:
        """(B, T) to (B, `stream_count`, T), where `stream_count` is in `capabilities.stream_counts`.

        A network that supports several counts overrides this. It may decode fewer streams for an example
        that has fewer speakers, and then fills the remaining streams with zeros.
        """
        return self(mixture)


class EmbeddingNetwork(Network):
    """A speaker encoder."""

    def embed_batch(self, waveforms: Tensor) -> Tensor:
        """(B, T) to (B, E) unit vectors."""
        return self(waveforms)

    def embed_clips(self, clips: Sequence[Tensor]) -> Tensor:
        """Embed N clips of any lengths, each (T,) and on the CPU, as (N, E) unit vectors.

        This implementation calls `embed_batch` once per clip.
        """
        device = next(self.parameters()).device
        return torch.cat([self.embed_batch(clip[None].to(device)) for clip in clips])
