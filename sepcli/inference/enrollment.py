"""Speaker embeddings of the samples given as `voices`. Importing this module does not import torch."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sepcli.audio.channels import downmix_to_mono
from sepcli.audio.read import load_audio
from sepcli.audio.source import wrap_array
from sepcli.dsp.blocks import resample_blocks
from sepcli.dsp.chunks import remove_dc_offset
from sepcli.errors import SepcliError, prefix_errors

if TYPE_CHECKING:
    from sepcli.inference.embedder import SpeakerEmbedder

CLIP_SECONDS = 2
MIN_SAMPLE_SECONDS = 0.5

type VoiceArgument = str | os.PathLike[str] | ArrayLike | tuple[ArrayLike, int]
"""A file, a (samples, sample rate) pair, or samples at the rate of the recording that is separated."""


class VoiceArray(NamedTuple):
    samples: np.ndarray
    sample_rate: int | None


type VoiceSample = Path | VoiceArray


def parse_voice(voice: VoiceArgument) -> VoiceSample:
    if isinstance(voice, str | os.PathLike):
        return Path(voice)
    if isinstance(voice, tuple) and len(voice) == 2 and isinstance(voice[1], int | np.integer):
        return VoiceArray(np.asarray(voice[0]).copy(), int(voice[1]))
    return VoiceArray(np.asarray(voice).copy(), None)


class Enrollment:
    """Samples with a known rate are embedded at once; the others once per rate of a recording."""

    def __init__(self, voices: Mapping[str, VoiceSample], embedder: "SpeakerEmbedder") -> None:
        self._voices, self._embedder = voices, embedder
        self._cache: dict[tuple[str, int], np.ndarray] = {}
        for name, voice in voices.items():
            if isinstance(voice, Path) or voice.sample_rate is not None:
                self._get_embedding(name, embedder.sample_rate)

    def get_embeddings(self, recording_rate: int) -> np.ndarray:
        """Return (voices, embedding_size) unit vectors, in the order of `voices`."""
        rows = [self._get_embedding(name, recording_rate) for name in self._voices]
        embeddings = np.reshape(rows, (-1, self._embedder.embedding_size))
        return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)

    def _get_embedding(self, name: str, recording_rate: int) -> np.ndarray:
        voice, sample_rate = self._voices[name], self._embedder.sample_rate
        if isinstance(voice, VoiceArray):
            sample_rate = recording_rate if voice.sample_rate is None else voice.sample_rate
        if (name, sample_rate) not in self._cache:
            self._cache[name, sample_rate] = self._compute_embedding(name, sample_rate)
        return self._cache[name, sample_rate]

    def _compute_embedding(self, name: str, sample_rate: int) -> np.ndarray:
        """Sum the embeddings of consecutive clips, weighted by their RMS."""
        voice, embedder = self._voices[name], self._embedder
        if isinstance(voice, Path):
            label, samples = str(voice), load_audio(voice, sample_rate)[0]
        else:
            with prefix_errors(label := f"voices[{name!r}]"):
                mono = downmix_to_mono(wrap_array(voice.samples, sample_rate))
                samples = np.concatenate(list(resample_blocks(mono, sample_rate, embedder.sample_rate)))
        seconds = len(samples) / embedder.sample_rate if np.ptp(samples) else 0
        if seconds < MIN_SAMPLE_SECONDS:
            raise SepcliError(
                f"{label}: a voice sample needs at least {MIN_SAMPLE_SECONDS} s of speech, "
                f"got {seconds:.2g} s"
            )
        total = np.zeros(embedder.embedding_size)
        for clip in remove_dc_offset([samples], CLIP_SECONDS * embedder.sample_rate):
            total += clip.std() * embedder.embed_clips([clip])[0]
        return total
