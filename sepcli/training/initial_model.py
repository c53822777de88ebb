"""The model with which a run starts."""

import os
from dataclasses import asdict
from typing import Any, cast

from sepcli.checkpoints.format import Model
from sepcli.checkpoints.registry import load_model
from sepcli.errors import SepcliError
from sepcli.models import build_network, get_architecture_name
from sepcli.models.audio_visual import AudioVisual
from sepcli.models.base import Network
from sepcli.models.configs import DEFAULT_FIRST_STAGE
from sepcli.models.framed import MaskingSeparator
from sepcli.models.refiner import Refiner, RefinerBase
from sepcli.training.recipe import Recipe
from sepcli.training.warm_start import warm_start

DEFAULT_SAMPLE_RATE = 16000


def build_initial_model(recipe: Recipe, start_from: str | os.PathLike[str] | None) -> Model:
    """A new network, or `start_from` with the recipe's changes to its config.

    An audio-only `start_from` becomes the first stage of an audio-visual network.
    """
    source = load_model(start_from) if start_from else None
    source_refiner = _load_refiner(recipe.refiner_from) if recipe.refiner_from else None
    config = dict(recipe.model)
    is_first_stage = config.get("architecture") == "av" and not (source and source.capabilities.needs_video)
    if source:
        source_config = {
            "architecture": get_architecture_name(source.network),
            **asdict(source.network.config),
        }
        if is_first_stage:
            config["first"] = source_config | config.get("first", {})
        else:
            config = source_config | config
    if source_refiner:
        config = _add_refiner_size(config, source_refiner)
    try:
        network = build_network(config.pop("architecture"), config)
    except ValueError as error:
        raise SepcliError(f"the recipe's [model]: {error}") from error
    separator = network.require_interface(AudioVisual).first if network.capabilities.needs_video else network
    if source:
        warm_start(
            separator if is_first_stage else network, source.network, skip_refiner=bool(source_refiner)
        )
    if source_refiner:
        _get_refiner(separator).load_refiner_weights(source_refiner)
    return Model(network, recipe.rate or (source.sample_rate if source else DEFAULT_SAMPLE_RATE))


def _add_refiner_size(config: dict[str, Any], refiner: Refiner) -> dict[str, Any]:
    size = {"refiner": refiner.entry.out_features, "refiner_low_layers": len(refiner.low_layers)}
    if config["architecture"] == "av":
        return config | {"first": config.get("first", DEFAULT_FIRST_STAGE) | size}
    return config | size


def _load_refiner(model_name: str) -> Refiner:
    model = load_model(model_name)
    if model.capabilities.refiner_kind != "offline":
        raise SepcliError(
            f"refiner_from: expected a non-causal refiner, and {model_name} has no refiner of that kind"
        )
    return cast(Refiner, _get_refiner(model.network))


def _get_refiner(network: Network) -> RefinerBase:
    return cast(RefinerBase, network.require_interface(MaskingSeparator).refiner)
