"""Small configs of each architecture, for tests that need no trained weights."""

import torch

from sepcli.models import build_network

CONV_TASNET = {"filters": 16, "bottleneck": 8, "hidden": 12, "skip": 6, "blocks": 4, "repeats": 1}
CAUSAL_CONV_TASNET = CONV_TASNET | {"causal": True, "norm": "cumulative"}
REFINED_CAUSAL_CONV_TASNET = CAUSAL_CONV_TASNET | {"refiner": 8}
SANDGLASSET = {"filters": 16, "width": 8, "segment": 8, "hidden": 4, "heads": 2, "factors": [1, 4, 4, 1]}
TIGER = {"channels": 8, "hidden_channels": 12, "heads": 2, "repeats": 2}

SMALL_CONFIGS = {
    "conv-tasnet": [
        CONV_TASNET,
        CAUSAL_CONV_TASNET | {"spectrum": 64, "skip": 0},
        REFINED_CAUSAL_CONV_TASNET,
        REFINED_CAUSAL_CONV_TASNET | {"window": 40},
    ],
    "sandglasset": [
        SANDGLASSET,
        SANDGLASSET | {"wiring": "paper"},
        SANDGLASSET | {"segments": "shifted", "spectrum": 256},
        SANDGLASSET | {"refiner": 8},
    ],
    "sepformer": [
        {"filters": 8, "width": 8, "segment": 10, "along_layers": 1, "across_layers": 1, "feed_forward": 8}
    ],
    "tiger": [TIGER, TIGER | {"speakers": 3, "channels": 6, "levels": 3}],
    "av": [
        {
            "first": {"architecture": "sandglasset", **SANDGLASSET},
            "resnet_width": 4,
            "identity": 4,
            "mouth_pooling": 4,
            "shuffle_widths": [4, 8, 8],
            "shuffle_repeats": [1],
            "lips": 8,
            "matcher": 8,
            "unet_widths": [4] * 8,
        }
    ],
    "classical": [{"rule": "wiener"}, {"rule": "spectral-subtraction"}],
}


def build_perturbed_network(architecture, config, noise_std=0.05):
    """Build a seeded network with noise on every weight, so that no zero-initialized path is inactive."""
    torch.manual_seed(0)
    network = build_network(architecture, config).eval().requires_grad_(False)
    for weight in network.parameters():
        weight += noise_std * torch.randn_like(weight)
    return network
