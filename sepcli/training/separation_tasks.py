"""The tasks of audio-only separators and denoisers."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sepcli.checkpoints.format import Model
from sepcli.data.acoustics import compute_rms
from sepcli.data.batch import Batch
from sepcli.data.mixer import DynamicMixer
from sepcli.data.stored_mixtures import StoredMixtures, find_dataset_items, load_item
from sepcli.errors import SepcliError
from sepcli.metrics.ideal_masks import compute_ideal_masks
from sepcli.metrics.si_snr import score_estimates
from sepcli.models import get_architecture_name
from sepcli.models.band_filters import Stft
from sepcli.models.base import Network
from sepcli.models.denoiser import Denoiser
from sepcli.models.framed import MaskingSeparator
from sepcli.models.spectra import compute_power
from sepcli.models.streaming_state import StreamingState
from sepcli.models.tf_splitnet import TFSplitNet
from sepcli.training.losses import compute_separation_loss, compute_staged_snr_loss
from sepcli.training.recipe import Recipe
from sepcli.training.tasks import MAX_DEV_SECONDS, Task, subsample_dev_items

SCALE_CHECK_BATCH_SIZE, SCALE_CHECK_SECONDS, PRESERVED_GAIN_RANGE = 16, 2, (0.5, 2.5)
ACTIVITY_THRESHOLD = 3e-3
"""A target is active in a frame whose power exceeds this fraction of its nominal power: -25 dB."""
ACTIVITY_DILATION_FRAMES = 5
MIN_PRESENT_SECONDS = 0.15
"""A target that is active for this long counts as a speaker of the example."""
COUNT_GRADIENT_SCALE = 0.5
"""Multiplies the gradient that the count losses pass to the encoder."""


class SeparationTask(Task):
    dev_metric = "dev_si_snri"
    dev_examples: list[Tensor]

    def __init__(self, model: Model, recipe: Recipe, device: torch.device) -> None:
        speaker_counts = model.capabilities.stream_counts
        super().__init__(model, recipe, device, speaker_counts)
        self.dev_examples = [
            load_item(item, model.sample_rate)[:, : MAX_DEV_SECONDS * model.sample_rate]
            for item in subsample_dev_items(find_dataset_items(recipe.data.dev, speaker_counts))
        ]
        if recipe.data.speech:
            self.source = DynamicMixer(recipe.data, self.specs, model.sample_rate, device)
        else:
            self.source = StoredMixtures(
                find_dataset_items(recipe.data.mixtures, speaker_counts), model.sample_rate, device
            )

    def get_compilable_modules(self) -> list[nn.Module]:
        children = dict(self.network.named_children())
        blocks = list(children["blocks"].children()) if "blocks" in children else []
        return [*blocks, children["refiner"]] if "refiner" in children else blocks

    def separate_batch(self, network: Network, mixture: Tensor, speaker_count: int) -> Tensor:
        return network(mixture)

    def forward(self, batch: Batch) -> Tensor:
        estimates = self.separate_batch(self.network, batch.mixture, batch.targets.shape[1])
        with torch.autocast(self.device.type, enabled=False):
            return compute_separation_loss(estimates, batch.targets, batch.mixture)

    def is_scale_preserved(self, network: Network) -> bool:
        """The loss penalizes a wrong level only weakly, so a short run can leave an output attenuated."""
        spec = replace(
            self.specs[0], batch_size=SCALE_CHECK_BATCH_SIZE, length=SCALE_CHECK_SECONDS * self.sample_rate
        )
        torch.manual_seed(0)
        mixture = self.source.draw_batch(spec, 0.0, np.random.default_rng(0)).mixture
        estimates = network(mixture)
        gains = (estimates * mixture.unsqueeze(1)).sum((0, 2)) / estimates.square().sum((0, 2))
        return bool(((gains > PRESERVED_GAIN_RANGE[0]) & (gains < PRESERVED_GAIN_RANGE[1])).all())

    def compute_dev_score(self, network: Network) -> float:
        improvements = []
        for signals in self.dev_examples:
            estimates = (
                self.separate_batch(network, signals[:1].to(self.device), len(signals) - 1)[0].cpu().numpy()
            )
            improvements.append(
                score_estimates(estimates, signals[1:].numpy(), signals[0].numpy()).si_snri.mean()
            )
        return float(np.nanmean(improvements))


class OneStageTask(SeparationTask):
    """Trains only a refiner, or only the separator before it. Either is far cheaper than both."""

    network: MaskingSeparator

    def __init__(self, model: Model, recipe: Recipe, device: torch.device) -> None:
        if not model.capabilities.refiner_kind:
            raise SepcliError(f"train.target = {recipe.train.target!r} needs a model.refiner above 0, got 0")
        super().__init__(model, recipe, device)
        self.trains_refiner = recipe.train.target == "refiner"

    def get_trained_module(self) -> nn.Module:
        children = self.network.children()
        return nn.ModuleList(
            child for child in children if (child is self.network.refiner) == self.trains_refiner
        )

    def separate_batch(self, network: Network, mixture: Tensor, speaker_count: int) -> Tensor:
        return (
            self.network.separate_unrefined(mixture)
            if network is self.network and not self.trains_refiner
            else network(mixture)
        )


class MaskMatchingTask(SeparationTask):
    """Regresses the ideal ratio or binary mask of the speech."""

    network: Denoiser

    def __init__(self, model: Model, recipe: Recipe, device: torch.device) -> None:
        if not model.capabilities.has_learned_stft_mask:
            architecture = get_architecture_name(model.network)
            raise SepcliError(
                f"train.target = {recipe.train.target!r} needs the denoiser architecture, got {architecture}"
            )
        super().__init__(model, recipe, device)
        self.mask_kind = recipe.train.target
        self.noise_gain = 10 ** (recipe.train.ibm_threshold_db / 20) if self.mask_kind == "ibm" else 1.0

    def forward(self, batch: Batch) -> Tensor:
        mixture, speech = (
            self.network.compute_stft(batch.mixture),
            self.network.compute_stft(batch.targets[:, 0]),
        )
        magnitudes = [compute_power(mixture - speech).sqrt() * self.noise_gain, compute_power(speech).sqrt()]
        ideal_mask = compute_ideal_masks(torch.stack(magnitudes), self.mask_kind)[1]
        return F.mse_loss(
            self.network.compute_mask(compute_power(mixture), StreamingState()), ideal_mask.float()
        )


class CountingSeparationTask(SeparationTask):
    """TF-SplitNet's task: the staged SNR loss, plus the cross-entropies of the frame and chunk counts."""

    network: TFSplitNet

    def __init__(self, model: Model, recipe: Recipe, device: torch.device) -> None:
        super().__init__(model, recipe, device)
        self.loss_stft = Stft(512, 256)

    def get_compilable_modules(self) -> list[nn.Module]:
        network = self.network
        decoder_layers = [layer for stage in network.stages for layer in stage.children()]
        return [network.tap_stack, *network.embeddings, *network.encoder, *decoder_layers, *network.heads]

    def separate_batch(self, network: Network, mixture: Tensor, speaker_count: int) -> Tensor:
        return network(mixture, speaker_count)

    def forward(self, batch: Batch) -> Tensor:
        encoding = self.network.encode(batch.mixture)
        stage_estimates = self.network.decode_stages(encoding, batch.targets.shape[1])
        frames = torch.lerp(encoding.frames.detach(), encoding.frames, COUNT_GRADIENT_SCALE)
        frame_logits, chunk_logits = self.network.counter(frames)
        with torch.autocast(self.device.type, enabled=False):
            frame_counts, chunk_counts = self._count_speakers(batch)
            return (
                compute_staged_snr_loss(stage_estimates, batch.targets, batch.mixture, self.loss_stft)
                + F.cross_entropy(frame_logits.flatten(0, 1), frame_counts.flatten())
                + F.cross_entropy(chunk_logits, chunk_counts)
            )

    def is_scale_preserved(self, network: Network) -> bool:
        return True

    def _count_speakers(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The true count of each of the network's frames, (batch, frames), and of each example."""
        window, hop = self.network.config.window, self.network.config.hop
        padding = (window - hop, window - hop + -batch.targets.shape[-1] % hop)
        power = F.avg_pool1d(F.pad(batch.targets.square(), padding), window, hop)
        floor = 1e-6 * compute_rms(batch.mixture).square().unsqueeze(1)
        is_active = power > ACTIVITY_THRESHOLD * batch.levels.square() + floor
        dilated = F.max_pool1d(is_active.float(), ACTIVITY_DILATION_FRAMES, 1, ACTIVITY_DILATION_FRAMES // 2)
        return dilated.sum(1).long(), (is_active.sum(2) * hop >= MIN_PRESENT_SECONDS * self.sample_rate).sum(
            1
        )
