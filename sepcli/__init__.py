"""Split a recording of overlapping speech into one track per speaker."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sepcli.errors import SepcliError, UsageError

if TYPE_CHECKING:
    from sepcli.inference.separator import Separator
    from sepcli.inference.streamer import Streamer
    from sepcli.inference.tracks import Tracks

__version__ = "0.8.0"
__all__ = ["Separator", "SepcliError", "Streamer", "Tracks", "UsageError"]

_MODULES_BY_NAME = {"Separator": "separator", "Streamer": "streamer", "Tracks": "tracks"}


def __getattr__(name: str) -> Any:
    """Import the API lazily, so that `sepcli --help` starts quickly."""
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'sepcli' has no attribute {name!r}")
    return getattr(import_module(f"sepcli.inference.{_MODULES_BY_NAME[name]}"), name)
