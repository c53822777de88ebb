"""Asteroid's Conv-TasNet."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sepcli.checkpoints.format import Model, assemble_network
from sepcli.checkpoints.importers.tensors import StateDictConverter

NORMS = {"gLN": "global", "cgLN": "cumulative", "cLN": "frame", "fgLN": "channel", "bN": "fixed"}
FILTERBANKS = {"FreeFB": "free", "STFTFB": "stft", "AnalyticFreeFB": "analytic_free"}
BATCH_NORM_EPS = 1e-5


def convert_checkpoint(checkpoint: Mapping[str, Any]) -> Model:
    if checkpoint["model_name"] != "ConvTasNet":
        raise ValueError(f"unknown architecture {checkpoint['model_name']}: expected Asteroid's ConvTasNet")
    model_args, converter = checkpoint["model_args"], StateDictConverter(checkpoint["state_dict"])
    filterbank = FILTERBANKS.get(model_args["fb_name"], model_args["fb_name"])
    if filterbank not in FILTERBANKS.values() or model_args["norm_type"] not in NORMS:
        raise ValueError(f"unknown architecture: filterbank {filterbank} with norm {model_args['norm_type']}")
    converter.converted["encoder.weight"] = _pop_filters(converter, "encoder", filterbank)
    converter.converted["decoder.weight"] = _pop_filters(converter, "decoder", filterbank).T
    config = {
        "speakers": model_args["n_src"],
        "filters": len(converter.converted["encoder.weight"]),
        "window": converter.converted["encoder.weight"].shape[1],
        "stride": model_args.get("stride") or model_args["kernel_size"] // 2,
        "partial_frame": False,
        "encoder_activation": model_args.get("encoder_activation") or "linear",
        "mask_activation": model_args["mask_act"],
        "bottleneck": model_args["bn_chan"],
        "hidden": model_args["hid_chan"],
        "skip": model_args["skip_chan"] or 0,
        "kernel": model_args["conv_kernel_size"],
        "blocks": model_args["n_blocks"],
        "repeats": model_args["n_repeats"],
        "norm": NORMS[model_args["norm_type"]],
        "causal": bool(model_args.get("causal")),
    }
    for target, source in (
        ("encoder_activation", "enc_activation"),
        ("mask_activation", "masker.output_act"),
    ):
        if config[target] == "prelu":
            converter.move_weight(target, source)
    _move_norm(converter, "encoder_norm", "masker.bottleneck.0", config["norm"])
    converter.move_layer("bottleneck", "masker.bottleneck.1")
    for index in range(config["blocks"] * config["repeats"]):
        target, source = f"blocks.{index}", f"masker.TCN.{index}"
        layers = [
            f"{source}.shared_block.{layer}" for layer in (0, 1, 2, "3.0" if config["causal"] else 3, 4, 5)
        ]
        outputs = ["res_conv", "skip_conv"] if config["skip"] else ["res_conv"]
        converter.move_tcn_block(target, layers, [f"{source}.{name}" for name in outputs])
        _move_norm(converter, f"{target}.norm1", layers[2], config["norm"])
        _move_norm(converter, f"{target}.norm2", layers[5], config["norm"])
    converter.move_weight("head_input", "masker.mask_net.0")
    converter.move_layer("head", "masker.mask_net.1")
    # Popular 16 kHz models store the constructor's default of 8000, so the recipe's rate takes precedence.
    recipe = (checkpoint.get("infos") or {}).get("training_config") or {}
    sample_rate = (recipe.get("data") or {}).get("sample_rate") or model_args.get("sample_rate") or 0
    return Model(assemble_network("conv-tasnet", config, converter.get_state_dict()), int(sample_rate))


def _pop_filters(converter: StateDictConverter, module: str, filterbank: str) -> Tensor:
    filters = converter.pop_tensor(f"{module}.filterbank._filters")
    converter.remaining.pop(f"{module}.filterbank.torch_window", None)  # already part of the filters
    if filterbank == "analytic_free":  # the other half, as Asteroid derives it from torch 1.8 on
        return torch.cat([filters, torch.fft.irfft(torch.fft.rfft(filters).conj(), filters.shape[1])])
    return filters


def _move_norm(converter: StateDictConverter, target: str, source: str, kind: str) -> None:
    if kind == "fixed":
        weight = (
            converter.pop_tensor(f"{source}.weight")
            * (converter.pop_tensor(f"{source}.running_var") + BATCH_NORM_EPS).rsqrt()
        )
        bias = converter.pop_tensor(f"{source}.bias") - weight * converter.pop_tensor(
            f"{source}.running_mean"
        )
        converter.pop_tensor(f"{source}.num_batches_tracked")
    else:
        weight, bias = converter.pop_tensor(f"{source}.gamma"), converter.pop_tensor(f"{source}.beta")
    converter.converted |= {f"{target}.weight": weight, f"{target}.bias": bias}
