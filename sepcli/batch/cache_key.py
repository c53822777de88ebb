"""Everything but the input that determines a track's samples."""

from dataclasses import asdict
from typing import Any

from sepcli.audio.write import Encoding
from sepcli.batch.metadata import compute_content_digest
from sepcli.checkpoints import registry
from sepcli.errors import prefix_errors
from sepcli.inference.separator import Separator

PIPELINE_VERSION = 6
"""Increment with every code change that alters a track's samples or a sidecar file's content."""

EXECUTION_OPTIONS = ("device", "threads")
SELECTION_OPTIONS = ("face", "residual")
"""These choose which tracks are written, and leave each track's samples unchanged."""
FILE_OPTIONS = ("model", "second_pass", "voices")
"""These enter the key by their files' content instead of their paths."""

type CacheKey = dict[str, Any]


def compute_cache_key(separator: Separator, encoding: Encoding) -> CacheKey:
    """A new field of `Options` is part of the key unless it is listed above."""
    options = separator.options
    excluded = (*EXECUTION_OPTIONS, *SELECTION_OPTIONS, *FILE_OPTIONS)
    values = asdict(options) | {"subtype": encoding.subtype}
    key: CacheKey = {
        name: value for name, value in values.items() if name not in excluded and value is not None
    }
    key["pipeline"] = PIPELINE_VERSION
    key["weights"] = separator.location.compute_digest()
    if separator.second_pass:
        key["second_pass"] = separator.second_pass.location.compute_digest()
    if separator.layout.needs_diarization:
        key["speaker_encoder"] = registry.locate_model(registry.SPEAKER_ENCODER).compute_digest()
    for name, path in options.voices:
        with prefix_errors(path):
            key.setdefault("voices", []).append([name, compute_content_digest(path)])
    return key


def is_same_separation(first: CacheKey, second: CacheKey) -> bool:
    """Whether two keys differ at most in how the samples are encoded."""
    return first | {"subtype": None} == second | {"subtype": None}
