"""Resolve a model's name to its files, and load them.

Only loading imports torch, so an up-to-date rerun does not wait for that import.
"""

import hashlib
import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors

from sepcli.audio.source import MAX_RATE, MIN_RATE
from sepcli.checkpoints import download
from sepcli.checkpoints.catalogue import ALIASES, TORCHAUDIO, find_entry
from sepcli.errors import SepcliError, prefix_errors
from sepcli.models import parse_config
from sepcli.models.capabilities import Capabilities

if TYPE_CHECKING:
    from sepcli.checkpoints.format import Model

PACKAGE_DIRECTORY = Path(__file__).parents[1]
WEIGHTS_DIRECTORY = (
    PACKAGE_DIRECTORY / "weights"
    if (PACKAGE_DIRECTORY / "weights").is_dir()
    else PACKAGE_DIRECTORY.parent / "weights"
)
DEFAULT_MODELS = {2: "sandglasset", 3: "sandglasset-3"}
DEFAULT_DENOISER, SPEAKER_ENCODER = "tf-splitnet", "voiceprint"
BUNDLED_MODELS = (
    *DEFAULT_MODELS.values(),
    DEFAULT_DENOISER,
    "conv-tasnet",
    "conv-tasnet-causal",
    "av",
    "denoiser",
)
CLASSICAL_MODELS = ("spectral-subtraction", "wiener")
CLASSICAL_SAMPLE_RATE = 16000
CHECKPOINT_FILE_NAMES = (
    "weights.safetensors",
    "pytorch_model.bin",
    "model.pth",
    "best_model.pth",
    "model.safetensors",
)
SPEECHBRAIN_FILE_NAMES = ("hyperparams.yaml", "encoder.ckpt", "masknet.ckpt", "decoder.ckpt")
CONFIG_FILE_NAME = "config.json"
HUB_FILE_NAMES = (*CHECKPOINT_FILE_NAMES, *SPEECHBRAIN_FILE_NAMES, CONFIG_FILE_NAME)


@dataclass(frozen=True)
class ModelLocation:
    name: str
    files: tuple[Path, ...]
    """One checkpoint, TIGER's two files, SpeechBrain's four files, or none (a classical method)."""

    def compute_digest(self) -> str:
        digest = hashlib.sha256(b"" if self.files else self.name.encode())
        for path in self.files:
            with prefix_errors(self.name), path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:16]


def choose_model(name: str | None, speaker_count: int | None, denoise: bool) -> str:
    """Return `name`, or the default bundled model for the job."""
    if denoise:
        return name or DEFAULT_DENOISER
    return (
        DEFAULT_MODELS.get(speaker_count or 2, DEFAULT_MODELS[2])
        if name in (None, DEFAULT_MODELS[2])
        else name
    )


def locate_model(name: str) -> ModelLocation:
    """Find, or download, a bundled name, an alias, a file, a directory, or `hf:OWNER/REPO[@REVISION]`."""
    if name in CLASSICAL_MODELS:
        return ModelLocation(name, ())
    hint = f"the bundled models are {', '.join(BUNDLED_MODELS + CLASSICAL_MODELS)}"
    with prefix_errors(name):
        try:
            if name in (*BUNDLED_MODELS, SPEAKER_ENCODER):
                path = WEIGHTS_DIRECTORY / f"{name}.safetensors"
            elif name.startswith("hf:") or name in ALIASES:
                path = download.download_from_hub(ALIASES.get(name, name), HUB_FILE_NAMES)
            elif name == TORCHAUDIO:
                path = download.download_from_torchaudio()
            else:
                path = Path(name)
        except download.UnavailableError as error:
            raise SepcliError(f"{error}; {hint}") from error
        if path.is_file():
            return _locate_checkpoint(name, path)
        if not path.is_dir():
            raise SepcliError(f"no such model, file or directory; {hint}")
        if (path / SPEECHBRAIN_FILE_NAMES[0]).exists():
            return ModelLocation(name, tuple(path / file for file in SPEECHBRAIN_FILE_NAMES))
        for file in CHECKPOINT_FILE_NAMES:
            if (path / file).is_file():
                return _locate_checkpoint(name, path / file)
        raise SepcliError(
            f"no checkpoint in this directory: expected one of "
            f"{', '.join(CHECKPOINT_FILE_NAMES + SPEECHBRAIN_FILE_NAMES[:1])}"
        )


def _locate_checkpoint(name: str, path: Path) -> ModelLocation:
    """A safetensors file without sepcli's metadata is described by the config file beside it."""
    location, config_path = ModelLocation(name, (path,)), path.with_name(CONFIG_FILE_NAME)
    if path.suffix == ".safetensors" and config_path.is_file() and read_header(location) is None:
        return ModelLocation(name, (path, config_path))
    return location


def locate_recipe(path: Path) -> Path:
    """Return `path`, or the bundled recipe that it names, such as `sandglasset` or `gpu/sandglasset`."""
    if path.exists() and not path.is_dir():
        return path
    bundled = {
        recipe.relative_to(WEIGHTS_DIRECTORY).with_suffix("").as_posix(): recipe
        for recipe in sorted(WEIGHTS_DIRECTORY.rglob("*.toml"))
        if recipe.stem != "scores"
    }
    if path.as_posix() not in bundled:
        raise SepcliError(f"{path}: no such recipe; the bundled ones are {', '.join(bundled)}")
    return bundled[path.as_posix()]


def read_header(location: ModelLocation) -> dict[str, Any] | None:
    """Return the metadata of a file in sepcli's format, or None for any other."""
    try:
        with safetensors.safe_open(location.files[0], "numpy") as file:
            return dict(json.loads(file.metadata()["sepcli"]))
    except (safetensors.SafetensorError, OSError, LookupError, ValueError, TypeError):
        return None


def read_capabilities(location: ModelLocation) -> Capabilities | None:
    """Return what a model declares, without importing torch, or None if its file has no sepcli header."""
    if not location.files:
        return parse_config("classical", {"rule": location.name}).capabilities
    header = read_header(location) or {}
    try:
        return parse_config(header["architecture"], header["config"]).capabilities
    except (KeyError, ValueError, TypeError):
        return None


def list_causal_models() -> list[str]:
    declared = {name: read_capabilities(locate_model(name)) for name in (*BUNDLED_MODELS, *CLASSICAL_MODELS)}
    return [name for name, capabilities in declared.items() if capabilities and capabilities.is_causal]


def load_model_files(location: ModelLocation, sample_rate: int | None = None) -> "Model":
    """The sample rate is the first of `sample_rate`, the catalogue's and the checkpoint's own."""
    from sepcli.checkpoints import format as weights
    from sepcli.models import build_network

    with prefix_errors(location.name):
        if not location.files:
            model = weights.Model.from_native_network(
                build_network("classical", {"rule": location.name}).eval(), CLASSICAL_SAMPLE_RATE, True
            )
        elif len(location.files) == 1 and weights.is_safetensors(location.files[0]):
            model = weights.load_weights(location.files[0])
        else:
            from sepcli.checkpoints import importers

            model = importers.import_checkpoint(location.files)
            # Several published 16 kHz checkpoints store 8000, their constructor's default.
            if entry := find_entry(location.name, location.files[0]):
                model = replace(model, sample_rate=entry.sample_rate)
        model = replace(model, sample_rate=sample_rate or model.sample_rate)
        if not model.sample_rate:
            raise SepcliError(
                "the checkpoint stores no sample rate; pass --model-rate "
                "(for a second pass, to `sepcli models convert`)"
            )
        if not MIN_RATE <= model.sample_rate <= MAX_RATE:
            raise SepcliError(
                f"expected a sample rate of {MIN_RATE} to {MAX_RATE} Hz, got {model.sample_rate} Hz"
            )
        return model


def load_model(name: str | os.PathLike[str], sample_rate: int | None = None) -> "Model":
    return load_model_files(locate_model(os.fspath(name)), sample_rate)
