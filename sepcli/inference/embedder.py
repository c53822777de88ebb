"""Speaker embeddings of NumPy clips, from any `EmbeddingNetwork`."""

from collections.abc import Sequence

import numpy as np
import soxr
import torch

from sepcli.checkpoints.format import Model
from sepcli.inference.optimize import optimize_for_inference
from sepcli.inference.threads import InferencePool
from sepcli.models.base import EmbeddingNetwork


class SpeakerEmbedder:
    def __init__(
        self, model: Model, sample_rate: int, device: torch.device, precision: str, pool: InferencePool
    ) -> None:
        """`sample_rate` is the rate of the clips, which are resampled to the model's."""
        self.sample_rate, self._model_rate, self._pool = sample_rate, model.sample_rate, pool
        self.embedding_size = model.capabilities.embedding_size
        device = device if device.type == "cuda" else torch.device("cpu")
        network = model.network.require_interface(EmbeddingNetwork)
        self._optimized = optimize_for_inference(network, device, precision)

    def embed_clips(self, clips: Sequence[np.ndarray]) -> np.ndarray:
        """Return (clips, embedding_size) unit vectors, with zeros for a silent clip."""
        vectors = np.zeros((len(clips), self.embedding_size), np.float32)
        if indices := [index for index, clip in enumerate(clips) if clip.any()]:
            audible_clips = [clips[index] for index in indices]
            vectors[indices] = self._pool.run_task(lambda: self._run_network(audible_clips))
        return vectors

    def _run_network(self, clips: Sequence[np.ndarray]) -> np.ndarray:
        if self.sample_rate != self._model_rate:
            clips = [soxr.resample(clip, self.sample_rate, self._model_rate, "LQ") for clip in clips]
        tensors = [torch.from_numpy(np.ascontiguousarray(clip, np.float32)) for clip in clips]
        with torch.inference_mode(), self._optimized.autocast():
            return self._optimized.network.embed_clips(tensors).cpu().numpy()
