"""SpeechBrain's SepFormer: three state dicts and a YAML file, whose tags are never executed."""

import re
from pathlib import Path
from typing import Any

import yaml

from sepcli.checkpoints.format import Model, assemble_network
from sepcli.checkpoints.importers.tensors import StateDictConverter, read_pickle

MASKNET_SETTINGS = {
    "norm": ("ln", "ln"),
    "skip_around_intra": ("true", "true"),
    "linear_layer_after_inter_intra": ("true", "false"),
    "use_global_pos_enc": ("false", "false"),
}
TRANSFORMER_SETTINGS = {
    "norm_before": ("false", "true"),
    "use_positional_encoding": ("false", "true"),
    "activation": ("relu", "relu"),
    "attention_type": ("regularmha", "regularmha"),
}
"""Each setting's default in SpeechBrain, and the value that a SepFormer has."""


def convert_checkpoint(hyperparams: Path, encoder: Path, masknet: Path, decoder: Path) -> Model:
    try:
        document = yaml.load(hyperparams.read_bytes(), yaml.BaseLoader)  # strings, lists and dicts only
    except yaml.YAMLError as error:
        raise ValueError(f"{hyperparams.name} is not valid YAML") from error

    def get_setting(node: dict[str, Any], key: str, default: Any = None) -> Any:
        value = node[key] if default is None else node.get(key, default)
        for _ in range(8):  # follow `!ref <name>`, but not a cycle
            if isinstance(value, str) and (reference := re.fullmatch(r"<(\w+)>", value)):
                value = document[reference[1]]
        return value

    mask_networks = [node for node in document.values() if isinstance(node, dict) and "intra_model" in node]
    if not mask_networks:
        raise ValueError(f"unknown architecture: {hyperparams.name} describes no SepFormer")
    masker = mask_networks[0]
    intra_model, inter_model = get_setting(masker, "intra_model"), get_setting(masker, "inter_model")
    for node, settings in (
        (masker, MASKNET_SETTINGS),
        (intra_model, TRANSFORMER_SETTINGS),
        (inter_model, TRANSFORMER_SETTINGS),
    ):
        for key, (default, expected) in settings.items():
            if (value := get_setting(node, key, default).lower()) != expected:
                raise ValueError(f"unknown architecture: a SepFormer has {key}: {expected}, not {value}")
    if get_setting(intra_model, "nhead") != get_setting(inter_model, "nhead"):
        raise ValueError("unknown architecture: the intra- and inter-chunk transformers differ in nhead")
    depths = {
        "along": int(get_setting(intra_model, "num_layers")),
        "across": int(get_setting(inter_model, "num_layers")),
    }
    block_count = int(get_setting(masker, "num_layers", "1"))
    files = {"encoder": encoder, "masknet": masknet, "decoder": decoder}
    converter = StateDictConverter(
        {
            f"{part}.{name}": tensor
            for part, path in files.items()
            for name, tensor in read_pickle(path).items()
        }
    )
    _move_tensors(converter, block_count, depths)
    state_dict = converter.get_state_dict()
    filters, window = state_dict["encoder.weight"].shape
    width = len(state_dict["bottleneck.weight"])
    config = {
        "speakers": len(state_dict["head.weight"]) // width,
        "filters": filters,
        "window": window,
        "stride": window // 2,
        "partial_frame": False,
        "width": width,
        "segment": int(get_setting(masker, "K", "200")),
        "blocks": block_count,
        "along_layers": depths["along"],
        "across_layers": depths["across"],
        "heads": int(get_setting(intra_model, "nhead")),
        "feed_forward": len(state_dict["along.0.layers.0.expand.weight"]),
    }
    return Model(
        assemble_network("sepformer", config, state_dict), int(get_setting(document, "sample_rate", "0"))
    )


def _move_tensors(converter: StateDictConverter, block_count: int, depths: dict[str, int]) -> None:
    converter.move_weight("encoder", "encoder.conv1d")
    converter.converted["decoder.weight"] = converter.pop_tensor("decoder.weight").T
    for target, source in (("bottleneck", "conv1d"), ("head_input", "prelu"), ("out", "end_conv1x1")):
        converter.move_weight(target, f"masknet.{source}")
    for target, source in (
        ("encoder_norm", "norm"),
        ("head", "conv2d"),
        ("value", "output.0"),
        ("gate", "output_gate.0"),
    ):
        converter.move_layer(target, f"masknet.{source}")
    for block in range(block_count):
        for axis, source_axis in (("along", "intra"), ("across", "inter")):
            target_path, source_path = f"{axis}.{block}", f"masknet.dual_mdl.{block}.{source_axis}"
            converter.remaining.pop(f"{source_path}_mdl.pos_enc.pe", None)  # computed, not learned
            converter.move_layer(f"{target_path}.norm", f"{source_path}_norm")
            converter.move_layer(f"{target_path}.layer_norm", f"{source_path}_mdl.mdl.norm.norm")
            for index in range(depths[axis]):
                _move_transformer_layer(
                    converter, f"{target_path}.layers.{index}", f"{source_path}_mdl.mdl.layers.{index}"
                )


def _move_transformer_layer(converter: StateDictConverter, target: str, source: str) -> None:
    for part in ("weight", "bias"):
        converter.converted[f"{target}.attention.qkv.{part}"] = converter.pop_tensor(
            f"{source}.self_att.att.in_proj_{part}"
        )
    names = {
        "attention.out": "self_att.att.out_proj",
        "norm1": "norm1.norm",
        "norm2": "norm2.norm",
        "expand": "pos_ffn.ffn.0",
        "project": "pos_ffn.ffn.3",
    }
    for name, source_name in names.items():
        converter.move_layer(f"{target}.{name}", f"{source}.{source_name}")
