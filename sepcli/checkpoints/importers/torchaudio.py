"""torchaudio's Conv-TasNet: a bare state dict.

The file stores no config, so the settings that shapes do not determine are
`CONVTASNET_BASE_LIBRI2MIX`'s.
"""

import torch

from sepcli.checkpoints.format import Model, assemble_network
from sepcli.checkpoints.importers.tensors import StateDictConverter

SAMPLE_RATE, REPEATS = 8000, 3


def convert_checkpoint(converter: StateDictConverter) -> Model:
    masker = "mask_generator"
    block_count = converter.count_layers(f"{masker}.conv_layers.")
    if block_count % REPEATS:
        raise ValueError(f"unknown architecture: expected a multiple of {REPEATS} blocks, got {block_count}")
    for part in ("weight", "bias"):  # the last block has no residual output, and sepcli's network ignores it
        last_block = f"{masker}.conv_layers.{block_count - 1}"
        converter.remaining[f"{last_block}.res_out.{part}"] = torch.zeros_like(
            converter.get_tensor(f"{last_block}.skip_out.{part}")
        )
    converter.move_weight("encoder", "encoder")
    converter.converted["decoder.weight"] = converter.pop_tensor("decoder.weight").T
    converter.move_layer("encoder_norm", f"{masker}.input_norm")
    converter.move_layer("bottleneck", f"{masker}.input_conv")
    for index in range(block_count):
        target, source = f"blocks.{index}", f"{masker}.conv_layers.{index}"
        layers = [f"{source}.conv_layers.{layer}" for layer in range(6)]
        converter.move_tcn_block(target, layers, [f"{source}.res_out", f"{source}.skip_out"])
        converter.move_layer(f"{target}.norm1", layers[2])
        converter.move_layer(f"{target}.norm2", layers[5])
    converter.move_weight("head_input", f"{masker}.output_prelu")
    converter.move_layer("head", f"{masker}.output_conv")
    state_dict = converter.get_state_dict()
    filters, window = state_dict["encoder.weight"].shape
    kernel, hidden = state_dict["blocks.0.depthwise.weight"].shape
    width = len(state_dict["bottleneck.weight"])
    config = {
        "speakers": len(state_dict["head.weight"]) // filters,
        "filters": filters,
        "window": window,
        "stride": window // 2,
        "padding": window // 2,
        "mask_activation": "relu",
        "bottleneck": width,
        "skip": width,
        "hidden": hidden,
        "kernel": kernel,
        "blocks": block_count // REPEATS,
        "repeats": REPEATS,
    }
    return Model(assemble_network("conv-tasnet", config, state_dict), SAMPLE_RATE)
