"""The frozen config of each architecture. Field names are keys of weights files and recipes.

Importing this module does not import torch, so a model's capabilities can be read from its metadata alone.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from msgspec import Meta

from sepcli.models.capabilities import Capabilities

Size = Annotated[int, Meta(gt=0, le=1 << 14)]
SizeOrZero = Annotated[int, Meta(ge=0, le=1 << 14)]
Activation = Literal["linear", "relu", "sigmoid", "softmax", "tanh", "gelu", "swish", "leaky_relu", "prelu"]
NormKind = Literal["global", "cumulative", "frame", "channel", "fixed"]

CAUSAL_REFINER_HOP = 320
"""In samples: the default streaming block at 16 kHz, so the refiner adds no latency to it."""
AUDIO_VISUAL_SAMPLE_RATE = 16000
MEL_BAND_STRIDE = 8
"""The factor by which the speaker encoder's stem downsamples the mel axis."""
DEFAULT_FIRST_STAGE = {"architecture": "conv-tasnet", "window": 32, "stride": 16, "skip": 0}


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    @property
    def capabilities(self) -> Capabilities:
        raise NotImplementedError

    @property
    def can_grow(self) -> bool:
        """Whether a warm start can widen the layers and add blocks, which needs purely residual blocks."""
        return False


@dataclass(frozen=True, kw_only=True)
class FramedConfig(NetworkConfig):
    speakers: Size = 2
    window: Size
    stride: Size
    padding: SizeOrZero = 0
    """The number of zeros added before and after the input."""
    partial_frame: bool = True
    """Zero-pad the last frame. If false, the output for its samples is zero."""

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(stream_counts=(self.speakers,))

    @property
    def hop(self) -> int:
        """The number of samples consumed per step: a multiple of `stride`."""
        return self.stride

    @property
    def span(self) -> int:
        """The number of samples covered by the windows of one hop."""
        return self.window - self.stride + self.hop


@dataclass(frozen=True, kw_only=True)
class MaskingConfig(FramedConfig):
    filters: Size
    encoder_activation: Activation
    mask_activation: Activation = "sigmoid"
    refiner: SizeOrZero = 0
    """The channel count of the refiner, or 0 for none."""
    refiner_low_layers: Annotated[int, Meta(ge=0, le=64)] = 0
    """The number of extra refiner layers for the lower half of its bands."""

    @property
    def capabilities(self) -> Capabilities:
        return replace(super().capabilities, refiner_kind="offline" if self.refiner else None)


@dataclass(frozen=True, kw_only=True)
class ConvTasNetConfig(MaskingConfig):
    """The defaults are the paper's size, at 8 kHz."""

    filters: Size = 512
    window: Size = 16
    stride: Size = 8
    encoder_activation: Activation = "linear"
    bottleneck: Size = 128
    hidden: Size = 512
    skip: SizeOrZero = 128
    """The channel count of the skip path. With 0, the masks are computed from the residual path."""
    kernel: Size = 3
    blocks: Annotated[int, Meta(gt=0, le=16)] = 8
    repeats: Size = 3
    norm: NormKind = "global"
    causal: bool = False
    spectrum: SizeOrZero = 0
    """The window length of a log spectrum that ends with each frame and is added to the encoding, or 0."""

    def __post_init__(self) -> None:
        hop = CAUSAL_REFINER_HOP
        if self.has_causal_refiner and (hop % self.stride or not 0 < self.window - self.stride <= hop):
            raise ValueError(
                f"a causal model with a refiner needs a stride that divides {hop} and a window 1 to {hop} "
                f"samples longer, got stride {self.stride} and window {self.window}"
            )

    @property
    def capabilities(self) -> Capabilities:
        is_causal = self.causal and self.norm in ("cumulative", "frame", "fixed")
        capabilities = replace(super().capabilities, is_causal=is_causal)
        return replace(capabilities, refiner_kind="causal") if self.has_causal_refiner else capabilities

    @property
    def can_grow(self) -> bool:
        return not self.skip

    @property
    def has_causal_refiner(self) -> bool:
        return self.causal and self.refiner > 0

    @property
    def hop(self) -> int:
        return CAUSAL_REFINER_HOP if self.has_causal_refiner else self.stride


@dataclass(frozen=True, kw_only=True)
class SandglassetConfig(MaskingConfig):
    filters: Size = 256
    window: Size = 64
    stride: Size = 32
    encoder_activation: Activation = "relu"
    width: Size = 64
    segment: Size = 64
    factors: tuple[Size, ...] = (2, 8, 8, 2)
    """Per block, the factor by which a segment's frames are downsampled before attention."""
    hidden: Size = 64
    heads: Size = 4
    dropout: float = 0.0
    wiring: Literal["residual", "paper"] = "residual"
    segments: Literal["overlapped", "shifted"] = "overlapped"
    """`shifted` segments do not overlap, which halves the cost; odd blocks shift the boundaries by half."""
    spectrum: SizeOrZero = 0
    """The window length of a log spectrum that is added to the encoding, or 0."""

    def __post_init__(self) -> None:
        if any(self.segment % factor for factor in (2, *self.factors)):
            raise ValueError(
                f"segment must be a multiple of 2 and of every factor {self.factors}, got {self.segment}"
            )
        if self.width % self.heads:
            raise ValueError(f"width must be a multiple of heads ({self.heads}), got {self.width}")

    @property
    def can_grow(self) -> bool:
        return self.wiring == "residual"


@dataclass(frozen=True, kw_only=True)
class SepFormerConfig(MaskingConfig):
    filters: Size = 256
    window: Size = 16
    stride: Size = 8
    encoder_activation: Activation = "relu"
    mask_activation: Activation = "relu"
    width: Size = 256
    segment: Size = 250
    blocks: Size = 2
    along_layers: Size = 8
    """The layer count of each intra-chunk transformer."""
    across_layers: Size = 8
    """The layer count of each inter-chunk transformer."""
    heads: Size = 8
    feed_forward: Size = 1024


@dataclass(frozen=True, kw_only=True)
class StftConfig(FramedConfig):
    speakers: Literal[1] = 1
    window: Size = 480
    stride: Size = 160
    padding: Size = 320

    def __post_init__(self) -> None:
        if self.window % self.stride or self.padding != self.window - self.stride:
            raise ValueError(
                "window must be a multiple of stride, and padding must be window - stride, "
                f"got window {self.window}, stride {self.stride} and padding {self.padding}"
            )

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(stream_counts=(1,), is_causal=True)


@dataclass(frozen=True, kw_only=True)
class DenoiserConfig(StftConfig):
    bands: Size = 96
    hidden: Size = 96
    layers: Size = 2
    level_frames: Size = 150
    """The length of the moving average that normalizes the input level."""

    @property
    def capabilities(self) -> Capabilities:
        return replace(super().capabilities, has_learned_stft_mask=True)


@dataclass(frozen=True, kw_only=True)
class ClassicalConfig(StftConfig):
    rule: Literal["spectral-subtraction", "wiener"]


@dataclass(frozen=True, kw_only=True)
class AudioVisualConfig(NetworkConfig):
    """The defaults are the full size."""

    speakers: Literal[2] = 2
    first: dict[str, Any] = field(default_factory=DEFAULT_FIRST_STAGE.copy)
    """The first stage's `architecture` and config."""
    resnet_width: Size = 64
    resnet_stride: Size = 2
    identity: Size = 128
    """The dimension of the voice embedding and of the face embedding."""
    mouth_pooling: Literal[1, 2, 4] = 1
    shuffle_widths: tuple[Size, ...] = (24, 116, 232, 464, 1024)
    """The channel counts of ShuffleNet's stem, stages and output."""
    shuffle_repeats: tuple[Size, ...] = (4, 8, 4)
    outline: Size = 48
    """The number of lip contour features per frame."""
    lips: Size = 512
    matcher: Annotated[int, Meta(ge=2, le=1 << 14)] = 256
    unet_widths: tuple[Size, ...] = (64, 128, 256, 512, 512, 512, 512, 512)

    def __post_init__(self) -> None:
        if len(self.unet_widths) != 8:
            raise ValueError(
                f"unet_widths needs 8 levels, to reduce 256 bins to 1, got {len(self.unet_widths)}"
            )
        stage_widths = self.shuffle_widths[1:-1]
        if len(stage_widths) != len(self.shuffle_repeats) or any(width % 2 for width in stage_widths):
            raise ValueError(
                f"shuffle_widths needs {len(self.shuffle_repeats)} even stage widths between the stem's "
                f"and the output's, got {self.shuffle_widths}"
            )

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            stream_counts=(2,), needs_video=True, required_sample_rate=AUDIO_VISUAL_SAMPLE_RATE
        )


@dataclass(frozen=True, kw_only=True)
class VoiceprintConfig(NetworkConfig):
    bands: int = 64
    width: int = 128
    dilations: tuple[int, ...] = (1, 2, 3, 4)
    pooled: int = 384
    """The channel count at statistics pooling."""
    size: int = 128
    """The embedding dimension."""

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(embedding_size=self.size)


@dataclass(frozen=True, kw_only=True)
class SpeakerEncoderConfig(NetworkConfig):
    mel_bands: Size = 80
    stem_channels: tuple[Size, Size] = (32, 64)
    channels: Size = 256
    dilations: tuple[Size, ...] = (1, 2, 4)
    embedding_size: Size = 192

    def __post_init__(self) -> None:
        if self.mel_bands % MEL_BAND_STRIDE:
            raise ValueError(f"mel_bands must be a multiple of {MEL_BAND_STRIDE}, got {self.mel_bands}")

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(embedding_size=self.embedding_size)


@dataclass(frozen=True, kw_only=True)
class TFSplitNetConfig(NetworkConfig):
    speakers: Annotated[int, Meta(ge=1, le=6)] = 3
    """The maximum number of streams."""
    window: Size = 768
    hop: Size = 256
    zones: tuple[tuple[Size, Size], ...] = ((16, 4), (8, 8), (4, 16), (4, 48))
    """(band count, bins per band) from low to high frequency. The bands of a zone share weights."""
    band_channels: Size = 48
    frame_channels: Size = 128
    bottleneck_channels: Size = 8
    heads: Size = 4
    encoder_layers: Size = 3
    decoder_layers: tuple[Size, ...] = (2, 1)
    """The layer count of each decoder stage."""

    def __post_init__(self) -> None:
        if self.window % self.hop or self.window < 3 * self.hop:
            raise ValueError(f"window must be 3 or more times hop ({self.hop}), got {self.window}")
        if 2 * (bin_count := sum(count * bins for count, bins in self.zones)) != self.window:
            raise ValueError(f"zones must cover window / 2 = {self.window / 2:g} bins, got {bin_count}")
        if self.frame_channels % self.heads:
            raise ValueError(
                f"frame_channels must be a multiple of heads ({self.heads}), got {self.frame_channels}"
            )
        if not self.decoder_layers:
            raise ValueError("decoder_layers must list at least 1 stage, got 0")

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(stream_counts=tuple(range(1, self.speakers + 1)))


@dataclass(frozen=True, kw_only=True)
class TigerConfig(NetworkConfig):
    """The defaults are the size of the published speech model, at 16 kHz."""

    speakers: Size = 2
    window: Size = 640
    hop: Size = 160
    zones: tuple[tuple[Size, Size], ...] = ((40, 1), (10, 4), (8, 10), (8, 20), (1, 1))
    """(band count, bins per band) from low to high frequency. Each band has its own weights."""
    channels: Size = 128
    hidden_channels: Size = 256
    levels: Annotated[int, Meta(ge=3, le=16)] = 5
    """The number of resolutions in the multi-scale convolution."""
    heads: Size = 4
    key_channels: Size = 4
    repeats: Annotated[int, Meta(gt=0, le=64)] = 8
    dropout: float = 0.1

    def __post_init__(self) -> None:
        if self.window % 2 or self.window < 2 * self.hop:
            raise ValueError(f"window must be even and at least twice hop ({self.hop}), got {self.window}")
        if (bin_count := sum(count * bins for count, bins in self.zones)) != self.window // 2 + 1:
            raise ValueError(
                f"zones must cover window / 2 + 1 = {self.window // 2 + 1} bins, got {bin_count}"
            )
        if self.channels % self.heads or self.channels % self.speakers:
            raise ValueError(
                f"channels must be a multiple of heads ({self.heads}) and of speakers ({self.speakers}), "
                f"got {self.channels}"
            )

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(stream_counts=(self.speakers,))


PAPER_CONV_TASNET = ConvTasNetConfig()
PAPER_CAUSAL_CONV_TASNET = ConvTasNetConfig(norm="cumulative", causal=True)
PAPER_SANDGLASSET = SandglassetConfig(
    window=4, stride=2, width=128, segment=256, factors=(1, 4, 16, 16, 4, 1), hidden=128,
    heads=8, dropout=0.1, wiring="paper", mask_activation="relu",
)  # fmt: skip
