"""The tasks of the audio-visual model: matching lips with voices, then training both stages jointly."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sepcli.checkpoints.format import Model
from sepcli.checkpoints.registry import load_model
from sepcli.data.audio_visual_mixer import AudioVisualMixer
from sepcli.data.batch import Batch
from sepcli.data.stored_mixtures import find_dataset_items, load_item
from sepcli.data.video_clips import get_cache_directory, load_clips
from sepcli.errors import SepcliError
from sepcli.inference.optimize import optimize_for_inference
from sepcli.metrics.si_snr import score_estimates
from sepcli.models.audio_visual import AudioVisual
from sepcli.models.base import Network
from sepcli.models.configs import AUDIO_VISUAL_SAMPLE_RATE
from sepcli.training.losses import compute_mask_loss, compute_separation_loss
from sepcli.training.recipe import Recipe
from sepcli.training.tasks import MAX_DEV_SECONDS, Task, subsample_dev_items
from sepcli.video.faces import VisualFeatures
from sepcli.video.frames import FPS

FACE_COUNTS = (2,)
MATCHING_WINDOW_FRAMES, MATCHING_LOSS_WEIGHT = 12, 10.0
MAX_LEAKAGE = 0.35
COMPARISON_INTERVAL_STEPS, COMPARISON_COUNT = 10, 10


class LipMatchingTask(Task):
    """Binary cross-entropy of each face against every voice of the batch, over windows of half a second."""

    dev_metric = "dev_right_face_percent"
    dev_examples: list[tuple[Tensor, VisualFeatures]]
    network: AudioVisual

    def __init__(self, model: Model, recipe: Recipe, device: torch.device) -> None:
        super().__init__(model, recipe, device, FACE_COUNTS)
        if not recipe.data.videos or model.sample_rate != AUDIO_VISUAL_SAMPLE_RATE:
            raise SepcliError(
                f"the av architecture needs data.videos and a rate of {AUDIO_VISUAL_SAMPLE_RATE}, "
                f"got {list(recipe.data.videos)} and {model.sample_rate}"
            )
        self.source = AudioVisualMixer(recipe.data, self.specs, device)
        items = subsample_dev_items(find_dataset_items(recipe.data.dev, FACE_COUNTS))
        clips = load_clips(
            [item.mixture for item in items], AUDIO_VISUAL_SAMPLE_RATE, get_cache_directory(recipe.data)
        )
        self.dev_examples = []
        for item, clip in zip(items, clips, strict=True):
            if isinstance(clip, SepcliError):
                raise clip
            if clip.face_count != 2:
                raise SepcliError(f"{item.mixture}: a dev video needs two faces, found {clip.face_count}")
            frame_count = min(clip.frame_count, MAX_DEV_SECONDS * FPS)
            faces = [clip.read_features(face_index, 0, frame_count) for face_index in range(2)]
            features = VisualFeatures._make(
                torch.from_numpy(np.stack(part))[None] for part in zip(*faces, strict=True)
            )
            self.dev_examples.append(
                (
                    load_item(item, AUDIO_VISUAL_SAMPLE_RATE)[
                        :, : MAX_DEV_SECONDS * AUDIO_VISUAL_SAMPLE_RATE
                    ],
                    features,
                )
            )

    def get_trained_module(self) -> nn.Module:
        return nn.ModuleList([self.network.lips, self.network.matcher])

    def forward(self, batch: Batch) -> Tensor:
        features = batch.visual_features
        assert features is not None
        return self._compute_matching_loss(
            batch, self.network.encode_lips(*features[:-1]), features.visibility_mask
        )

    def _compute_matching_loss(self, batch: Batch, lips: Tensor, visibility_mask: Tensor) -> Tensor:
        # A separated voice has leakage from the rest of the mixture.
        leakage = MAX_LEAKAGE * (torch.arange(2 * len(lips), device=self.device) % 5 / 4).view(-1, 2, 1) ** 2
        voices = _encode_voices(
            self.network, torch.lerp(batch.targets, batch.mixture[:, None], leakage), batch.mixture
        )
        # A voice with no face is not used as a negative: its corpus alone would identify it.
        is_visible, has_face = visibility_mask.flatten(0, 1).float(), visibility_mask.any(-1).flatten()
        frame_logits = self.network.matcher.compute_match_logits(lips.flatten(0, 1), voices.flatten(0, 1))
        window = min(MATCHING_WINDOW_FRAMES, is_visible.shape[1])
        logits, weights = (
            F.avg_pool1d(x, window, 2) for x in (3 * frame_logits, is_visible[:, None] * has_face[:, None])
        )
        is_match = torch.eye(len(logits), device=self.device)[..., None]
        positive_loss, negative_loss = (
            (F.softplus(sign * logits) * mask).sum() / mask.sum().clamp(min=1)
            for sign, mask in ((-1, weights * is_match), (1, weights * (1 - is_match)))
        )
        return MATCHING_LOSS_WEIGHT * (positive_loss + negative_loss) / 2

    def compute_dev_score(self, network: Network) -> float:
        """The percentage of examples whose clean voices are assigned to their own faces."""
        network = network.require_interface(AudioVisual)
        is_correct = []
        for signals, features in self.dev_examples:
            lips = network.encode_lips(*(part.to(self.device) for part in features[:-1]))
            voices = _encode_voices(network, signals[None, 1:].to(self.device), signals[:1].to(self.device))
            frame_count = min(lips.shape[2], voices.shape[2])
            logits = network.matcher.compute_match_logits(
                lips[:, :, :frame_count], voices[:, :, :frame_count]
            )[0].sum(-1)
            is_correct.append(bool(logits.trace() > logits.flip(0).trace()))
        return 100 * float(np.mean(is_correct))


class JointTask(LipMatchingTask):
    """Trains both stages. The second's weight doubles once its loss is below an audio-only baseline's."""

    dev_metric = "dev_si_snri"
    # The buffers' names are keys of saved checkpoints.
    second_weight: Tensor
    leads: Tensor
    """The baseline's loss minus the model's, in each of the last `COMPARISON_COUNT` comparisons."""

    def __init__(self, model: Model, recipe: Recipe, device: torch.device) -> None:
        baseline = load_model(recipe.train.baseline)
        network = baseline.network
        if network.capabilities.needs_video or (network.capabilities.stream_counts, baseline.sample_rate) != (
            (2,),
            AUDIO_VISUAL_SAMPLE_RATE,
        ):
            raise SepcliError(
                f"train.baseline must separate two speakers without video at {AUDIO_VISUAL_SAMPLE_RATE} Hz, "
                f"got {recipe.train.baseline}"
            )
        super().__init__(model, recipe, device)
        self._run_baseline = torch.no_grad()(optimize_for_inference(network, device, "auto"))
        self.register_buffer("second_weight", torch.tensor(1.0))
        self.register_buffer("leads", torch.full((COMPARISON_COUNT,), -torch.inf))
        self._step_count = 0

    def get_trained_module(self) -> nn.Module:
        return self

    def forward(self, batch: Batch) -> Tensor:
        features = batch.visual_features
        assert features is not None
        stages = self.network.run_stages(batch.mixture, *features)
        matching_loss = self._compute_matching_loss(batch, stages.lips, features.visibility_mask)
        with torch.autocast(self.device.type, enabled=False):
            first_loss = compute_separation_loss(stages.first_estimates, batch.targets, batch.mixture)
            has_no_face = ~features.visibility_mask.flatten(1).any(1)
            target_spectra = self.network.compute_stft(batch.targets)
            second_loss = compute_mask_loss(stages.masks, stages.spectra, target_spectra, has_no_face)
        self._step_count += 1
        if self._step_count % COMPARISON_INTERVAL_STEPS == 0:
            self._compare_with_baseline(batch, self.network.synthesize_waveforms(stages).detach())
        return first_loss + self.second_weight * second_loss + matching_loss

    def _compare_with_baseline(self, batch: Batch, estimates: Tensor) -> None:
        """Both are scored with PIT, since the baseline's outputs have no order."""
        loss, baseline_loss = (
            compute_separation_loss(outputs, batch.targets, batch.mixture)
            for outputs in (estimates, self._run_baseline(batch.mixture))
        )
        self.leads.copy_(torch.cat([self.leads[1:], (baseline_loss - loss)[None]]))
        self.second_weight.clamp_(min=torch.where(self.leads.mean() > 0, 2.0, 1.0))

    def get_curve_columns(self) -> dict[str, float]:
        return {"second_weight": float(self.second_weight)}

    def is_scale_preserved(self, network: Network) -> bool:
        return True

    def compute_dev_score(self, network: Network) -> float:
        improvements = []
        for signals, features in self.dev_examples:
            estimates = network(*(part.to(self.device) for part in (signals[:1], *features)))[0].cpu().numpy()
            improvements.append(
                score_estimates(estimates, signals[1:].numpy(), signals[0].numpy(), ordered=True).si_snri
            )
        return float(np.nanmean(improvements))


def _encode_voices(network: AudioVisual, voices: Tensor, mixture: Tensor) -> Tensor:
    return network.matcher.encode_audio(network.compute_relative_powers(voices, mixture))
