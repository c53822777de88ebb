"""TIGER as its authors publish it: `model.safetensors` and `config.json`."""

import json
from itertools import groupby
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from sepcli.checkpoints.format import Model, assemble_network
from sepcli.checkpoints.importers.tensors import StateDictConverter
from sepcli.models import parse_config
from sepcli.models.configs import TigerConfig

CONFIG_KEYS = {
    "speakers": "num_sources",
    "window": "win",
    "hop": "stride",
    "channels": "out_channels",
    "hidden_channels": "in_channels",
    "levels": "upsampling_depth",
    "heads": "att_n_head",
    "key_channels": "att_hid_chan",
    "repeats": "num_blocks",
}
FUSION_BRANCHES = {"value": "local_embedding", "gate": "global_act", "shift": "global_embedding"}


def convert_checkpoint(weights_path: Path, config_path: Path) -> Model:
    try:
        converter = StateDictConverter(safetensors.torch.load_file(weights_path))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{weights_path.name} is damaged or truncated: {error}") from error
    if "separator.concat_block.0.weight" not in converter.remaining:
        raise ValueError(f"unknown architecture: expected sepcli's or TIGER's tensors in {weights_path.name}")
    try:
        settings = json.loads(config_path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{config_path.name} is not valid JSON: {error}") from error
    bin_counts = [
        len(converter.get_tensor(f"BN.{band}.0.weight")) // 2 for band in range(converter.count_layers("BN."))
    ]
    values = {name: settings[key] for name, key in CONFIG_KEYS.items()}
    values["zones"] = [(len(list(bands)), bin_count) for bin_count, bands in groupby(bin_counts)]
    config = parse_config("tiger", values)
    assert isinstance(config, TigerConfig)
    _move_zones(converter, config)
    _move_axis_layer(converter, "frequency_layer", "separator.freq_path", config)
    _move_axis_layer(converter, "time_layer", "separator.frame_path", config)
    for part in ("weight", "bias"):
        converter.converted[f"feedback_{part}"] = _pop_vector(converter, f"separator.concat_block.0.{part}")
    converter.move_weight("feedback_activation", "separator.concat_block.1")
    network = assemble_network("tiger", values, converter.get_state_dict())
    return Model(network, int(settings.get("sample_rate", 0)), preserves_scale=True)


def _pop_vector(converter: StateDictConverter, name: str) -> Tensor:
    return converter.pop_tensor(name).flatten()


def _stack_tensors(converter: StateDictConverter, template: str, indices: range) -> Tensor:
    return torch.stack([converter.pop_tensor(template.format(index)) for index in indices])


def _move_zones(converter: StateDictConverter, config: TigerConfig) -> None:
    """Stack the layers of the bands that are equally wide."""
    converted, bands = converter.converted, range(0)
    for zone, (band_count, _) in enumerate(config.zones):
        bands = range(bands.stop, bands.stop + band_count)
        for part in ("weight", "bias"):
            converted[f"encoders.{zone}.norm_{part}"] = _stack_tensors(converter, f"BN.{{}}.0.{part}", bands)
            converted[f"encoders.{zone}.{part}"] = _stack_tensors(converter, f"BN.{{}}.1.{part}", bands)
            projection = _stack_tensors(converter, f"mask.{{}}.1.{part}", bands)
            converted[f"maskers.{zone}.{part}"] = projection.unflatten(1, (config.speakers, -1))
        slopes = _stack_tensors(converter, "mask.{}.0.weight", bands)
        converted[f"maskers.{zone}.activation.weight"] = slopes.flatten()


def _move_axis_layer(converter: StateDictConverter, target: str, source: str, config: TigerConfig) -> None:
    _move_convolution(converter, f"{target}.convolution", f"{source}.0", config.levels)
    converted, heads = converter.converted, range(config.heads)
    for name, source_name in (("query", "Queries"), ("key", "Keys"), ("value", "Values")):
        template = f"{source}.1.{source_name}.{{}}"
        for part, source_part in (
            ("linear.weight", "conv.weight"),
            ("linear.bias", "conv.bias"),
            ("activation.weight", "act.weight"),
        ):
            stacked = _stack_tensors(converter, f"{template}.{source_part}", heads)
            converted[f"{target}.{name}.{part}"] = stacked.flatten(0, 1)
        for part, source_part in (("norm_weight", "norm.gamma"), ("norm_bias", "norm.beta")):
            stacked = _stack_tensors(converter, f"{template}.{source_part}", heads)
            converted[f"{target}.{name}.{part}"] = stacked.mT
    output = f"{source}.1.attn_concat_proj"
    converter.move_layer(f"{target}.attention_output.0", f"{output}.conv")
    converter.move_weight(f"{target}.attention_output.1", f"{output}.act")
    for name, source_name in (("attention_output.2", f"{output}.norm"), ("norm", f"{source}.2")):
        converted[f"{target}.{name}.weight"] = _pop_vector(converter, f"{source_name}.gamma")
        converted[f"{target}.{name}.bias"] = _pop_vector(converter, f"{source_name}.beta")


def _move_convolution(converter: StateDictConverter, target: str, source: str, level_count: int) -> None:
    def move_conv(name: str, source_name: str) -> None:
        weight = converter.pop_tensor(f"{source}.{source_name}.weight")
        is_depthwise = name.startswith(("pyramid", "context_conv", "level_fusions"))
        converter.converted[f"{target}.{name}.weight"] = (
            weight[:, None, None] if is_depthwise else weight.squeeze(1)
        )
        if (bias_name := f"{source}.{source_name}.bias") in converter.remaining:
            converter.converted[f"{target}.{name}.bias"] = converter.pop_tensor(bias_name)

    normalized_layers = {
        "expand": "proj_1x1",
        "context_input": "globalatt.fc1",
        "context_output": "globalatt.fc2",
        **{f"pyramid.{level}": f"spp_dw.{level}" for level in range(level_count)},
        **{
            f"{fusions}.{level}.{branch}": f"{source_fusions}.{level}.{source_branch}"
            for fusions, source_fusions in (
                ("context_fusions", "loc_glo_fus"),
                ("level_fusions", "last_layer"),
            )
            for level in range(level_count - 1)
            for branch, source_branch in FUSION_BRANCHES.items()
        },
    }
    for name, source_name in normalized_layers.items():
        move_conv(f"{name}.layer", f"{source_name}.conv")
        converter.move_layer(f"{target}.{name}.norm", f"{source}.{source_name}.norm")
    move_conv("context_conv", "globalatt.dwconv")
    move_conv("project", "res_conv")
    converter.move_weight(f"{target}.activation", f"{source}.proj_1x1.act")
    unused_prefix = f"{source}.loc_glo_fus.{level_count - 1}."  # no output depends on this fusion
    for name in [name for name in converter.remaining if name.startswith(unused_prefix)]:
        del converter.remaining[name]
