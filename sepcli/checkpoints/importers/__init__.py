"""Other tools' checkpoints, read as data and converted to sepcli's networks."""

from collections.abc import Sequence
from pathlib import Path

from sepcli.checkpoints.format import Model
from sepcli.checkpoints.importers import asteroid, speechbrain, tiger, torchaudio
from sepcli.checkpoints.importers.tensors import StateDictConverter, read_pickle
from sepcli.errors import SepcliError


def import_checkpoint(files: Sequence[Path]) -> Model:
    """The model's sample rate is 0 if the checkpoint stores none."""
    try:
        if files[0].suffix == ".safetensors" and len(files) > 1:
            return tiger.convert_checkpoint(*files)
        if len(files) > 1:
            return speechbrain.convert_checkpoint(*files)
        checkpoint = read_pickle(files[0])
        if "model_name" in checkpoint:
            return asteroid.convert_checkpoint(checkpoint)
        if any(str(name).startswith("mask_generator.") for name in checkpoint):
            return torchaudio.convert_checkpoint(StateDictConverter(checkpoint))
    except KeyError as error:
        raise SepcliError(f"the checkpoint's config lacks the key {error}") from error
    except (ValueError, TypeError, AttributeError, RuntimeError, IndexError) as error:
        raise SepcliError(str(error).partition("\n")[0]) from error
    raise SepcliError(
        "unknown architecture: expected a checkpoint from sepcli, Asteroid, SpeechBrain, TIGER or torchaudio"
    )
