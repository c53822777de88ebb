"""The tasks of speaker encoders: classify the loudest speaker, with a margin on the cosine."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sepcli.checkpoints import registry
from sepcli.checkpoints.format import Model
from sepcli.data import corpus
from sepcli.data.batch import Batch
from sepcli.data.mixer import SPEED_CLASS_COUNT, DynamicMixer, SpeedClassMixer
from sepcli.errors import SepcliError
from sepcli.metrics.equal_error import compute_equal_error_rate
from sepcli.models import get_architecture_name
from sepcli.models.base import EmbeddingNetwork, Network
from sepcli.training.recipe import Recipe
from sepcli.training.tasks import MAX_DEV_ITEMS, Task

COSINE_SCALE = 30.0
DEV_CROP_SECONDS, DEV_CROPS_PER_FILE = 1.5, 4
ANGULAR_SCALES = (6.0, 10.0, 15.0, 21.0, 30.0)
"""Each batch uses the scale with the lowest loss. Under a scale that is too high for its accuracy, a network
flattens its logits by moving all embeddings toward one direction."""
MARGIN_RAMP_FRACTION = 0.5
"""The fraction of the run over which the margin rises from 0 to `train.margin`."""
CENTROID_CROP_SECONDS = 5
COSINE_MARGIN, OVERLAP_LOSS_WEIGHT = 0.2, 8.0


class EmbeddingTask(Task):
    """Each example has a target speaker and a second source, attenuated by `conditions.level_db`."""

    dev_metric = "dev_equal_error_percent"
    dev_examples: list[tuple[str, str, Tensor]]
    """(speaker, file, crop)"""

    def __init__(self, model: Model, recipe: Recipe, device: torch.device) -> None:
        if not model.capabilities.embedding_size:
            architecture = get_architecture_name(model.network)
            raise SepcliError(
                f"train.target = {recipe.train.target!r} needs a speaker encoder, got {architecture}"
            )
        super().__init__(model, recipe, device, [2])
        if not recipe.data.speech:
            raise SepcliError("a speaker encoder needs data.speech, got data.mixtures")
        length = round(DEV_CROP_SECONDS * model.sample_rate)
        speaker_files = corpus.find_speakers(recipe.data.dev, min_count=2) if recipe.data.dev else {}
        self.dev_examples = [
            (speaker, str(path), crop)
            for speaker, paths in speaker_files.items()
            for path in paths[: MAX_DEV_ITEMS // len(speaker_files) + 2]
            for crop in torch.from_numpy(corpus.load_normalized_audio(path, model.sample_rate)).split(length)[
                :DEV_CROPS_PER_FILE
            ]
            if len(crop) == length
        ]

    def compute_dev_score(self, network: Network) -> float:
        """The equal error rate in percent over all pairs of crops from different files."""
        speakers, paths, crops = zip(*self.dev_examples, strict=True)
        embeddings = (
            network.require_interface(EmbeddingNetwork)
            .embed_batch(torch.stack(crops).to(self.device))
            .cpu()
            .numpy()
        )
        is_trial = np.not_equal.outer(paths, paths)
        is_target = np.equal.outer(speakers, speakers)[is_trial]
        return 100 * compute_equal_error_rate((embeddings @ embeddings.T)[is_trial], is_target)


class AngularMarginTask(EmbeddingTask):
    """Additive angular margin softmax, with one class per speaker and speed."""

    network: EmbeddingNetwork
    source: SpeedClassMixer
    margin: Tensor

    def __init__(self, model: Model, recipe: Recipe, device: torch.device) -> None:
        super().__init__(model, recipe, device)
        self.source = mixer = SpeedClassMixer(recipe.data, self.specs, model.sample_rate, device)
        class_count = SPEED_CLASS_COUNT * len(mixer.speech.lengths)
        self.centroids = nn.Parameter(0.1 * torch.randn(class_count, model.capabilities.embedding_size))
        self.final_margin = recipe.train.margin
        self.register_buffer("margin", torch.zeros(()), persistent=False)

    def get_row_sparse_parameters(self) -> list[nn.Parameter]:
        return [self.centroids]

    @torch.no_grad()
    def initialize_parameters(self, is_pretrained: bool) -> None:
        """Start each centroid at the embedding of a clean crop of its class.

        An untrained network takes the bundled encoder's embeddings, projected to its own size: a short run
        has too few examples per class to learn the centroids from random values.
        """
        encoder = (
            Model(copy.deepcopy(self.network), self.sample_rate)
            if is_pretrained
            else registry.load_model(registry.SPEAKER_ENCODER)
        )
        projection = torch.eye(encoder.capabilities.embedding_size, self.centroids.shape[1])
        projection = (projection if is_pretrained else nn.init.orthogonal_(projection)).to(self.device)
        embeddings = self.source.embed_classes(encoder, CENTROID_CROP_SECONDS, self.specs[0].augmentation)
        centroids = self.centroids[: len(embeddings)]
        centroids.copy_(F.normalize(embeddings @ projection) * centroids.norm(dim=1, keepdim=True))

    def begin_step(self, is_augmented: bool, progress: float) -> None:
        super().begin_step(is_augmented, progress)
        self.margin.fill_(self.final_margin * min(progress / MARGIN_RAMP_FRACTION, 1))

    def forward(self, batch: Batch) -> Tensor:
        assert batch.labels is not None
        embeddings = self.network.embed_batch(batch.mixture)
        with torch.autocast(self.device.type, enabled=False):
            cosines, is_valid = embeddings @ F.normalize(self.centroids).T, _compute_dominance_db(batch) > 0
            return compute_angular_margin_loss(cosines, batch.labels, is_valid, self.margin)


class VoiceprintTask(EmbeddingTask):
    """Additive cosine margin softmax, plus the detection of a second speaker."""

    def __init__(self, model: Model, recipe: Recipe, device: torch.device) -> None:
        super().__init__(model, recipe, device)
        self.source = mixer = DynamicMixer(recipe.data, self.specs, model.sample_rate, device)
        # The attribute's name is a key of saved checkpoints.
        self.centres = nn.Parameter(
            0.1 * torch.randn(len(mixer.speech.lengths), model.capabilities.embedding_size)
        )

    def forward(self, batch: Batch) -> Tensor:
        assert batch.labels is not None
        embeddings, overlap_logits = self.network(batch.mixture)
        cosines = (embeddings @ F.normalize(self.centres).T).float()
        margins = torch.zeros_like(cosines).scatter_(1, batch.labels.unsqueeze(1), COSINE_MARGIN)
        losses = F.cross_entropy(COSINE_SCALE * (cosines - margins), batch.labels, reduction="none")
        dominance_db = _compute_dominance_db(batch)
        # A second speaker counts from 18 dB below the first, and fully from 10 dB below.
        overlap_targets = ((18 - dominance_db.abs()) / 8).clamp(0, 1)
        overlap_loss = F.binary_cross_entropy_with_logits(overlap_logits, overlap_targets)
        return (losses * (dominance_db > 5)).mean() + OVERLAP_LOSS_WEIGHT * overlap_loss


def compute_angular_margin_loss(cosines: Tensor, labels: Tensor, is_valid: Tensor, margin: Tensor) -> Tensor:
    """The mean cross-entropy of (batch, classes) `cosines`, where the true class has cos(angle + margin)."""
    cosine = cosines.gather(1, labels.unsqueeze(1))
    sine = (1 - cosine.square()).clamp(min=1e-4).sqrt()
    # Beyond an angle of pi, the margin would raise the cosine.
    penalized = torch.minimum(cosine * margin.cos() - sine * margin.sin(), cosine)
    logits = cosines.scatter(1, labels.unsqueeze(1), penalized)
    losses = [F.cross_entropy(scale * logits, labels, reduction="none") for scale in ANGULAR_SCALES]
    return (torch.stack(losses) * is_valid).mean(1).amin()


def _compute_dominance_db(batch: Batch) -> Tensor:
    """(batch,): the level of the first target above the second."""
    first_db, second_db = (20 * batch.targets.norm(dim=-1).clamp(min=1e-9).log10()).unbind(1)
    return first_db - second_db
