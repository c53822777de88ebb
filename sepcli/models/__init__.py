"""The registry of architectures. A network is built from a frozen config and does no I/O.

Only `build_network` imports torch.
"""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from sepcli.models import configs
from sepcli.settings import parse_dataclass

if TYPE_CHECKING:
    from sepcli.models.base import Network


class Architecture(NamedTuple):
    config_class: type[configs.NetworkConfig]
    network_class_path: str
    """`module:Class` within this package."""


ARCHITECTURES = {
    "conv-tasnet": Architecture(configs.ConvTasNetConfig, "conv_tasnet:ConvTasNet"),
    "sandglasset": Architecture(configs.SandglassetConfig, "sandglasset:Sandglasset"),
    "sepformer": Architecture(configs.SepFormerConfig, "sepformer:SepFormer"),
    "tf-splitnet": Architecture(configs.TFSplitNetConfig, "tf_splitnet:TFSplitNet"),
    "tiger": Architecture(configs.TigerConfig, "tiger:Tiger"),
    "av": Architecture(configs.AudioVisualConfig, "audio_visual:AudioVisual"),
    "denoiser": Architecture(configs.DenoiserConfig, "denoiser:Denoiser"),
    "classical": Architecture(configs.ClassicalConfig, "denoiser:ClassicalDenoiser"),
    "speaker-encoder": Architecture(configs.SpeakerEncoderConfig, "speaker_encoder:SpeakerEncoder"),
    "voiceprint": Architecture(configs.VoiceprintConfig, "voiceprint:Voiceprint"),
}


def parse_config(architecture: str, values: Mapping[str, Any]) -> configs.NetworkConfig:
    """Raises ValueError for an unknown architecture or invalid values."""
    if architecture not in ARCHITECTURES:
        raise ValueError(f"unknown architecture {architecture!r}; expected one of {', '.join(ARCHITECTURES)}")
    return parse_dataclass(ARCHITECTURES[architecture].config_class, values)


def build_network(architecture: str, values: Mapping[str, Any]) -> "Network":
    """Build a randomly initialized network. Raises ValueError as `parse_config` does."""
    config = parse_config(architecture, values)
    return resolve_name(f"{__name__}.{ARCHITECTURES[architecture].network_class_path}")(config)


def get_architecture_name(network: "Network") -> str:
    return next(name for name, entry in ARCHITECTURES.items() if type(network.config) is entry.config_class)
