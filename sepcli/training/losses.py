"""The separation losses. Each uses permutation-invariant training (PIT): the best order of the outputs.

x is the mixture, s a target and y its estimate. B batch, S speakers, L samples.
"""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from sepcli.data.acoustics import compute_rms
from sepcli.dsp.permutation import list_permutations
from sepcli.metrics.si_snr import compute_si_snr
from sepcli.models.spectra import compute_power

CEILING_DB = 30.0
SNR_WEIGHT = 0.1
"""SI-SNR is invariant to gain and sign. This weight of plain SNR constrains them to the mixture's."""
MIN_LEVEL_DB, LOW_LEVEL_WEIGHT = -6.0, 0.4
"""Plain SNR saturates for a strongly attenuated estimate, so each dB below `MIN_LEVEL_DB` has a
penalty. It must exceed the benefit of a constantly attenuated output when a speaker is absent."""
ABSENT_SPEAKER_WEIGHT = 0.6
"""The weight of an example with an absent speaker, which is easier."""
MAX_SOURCE_GRAD_NORM = 32.0
"""About the gradient norm of an estimate at 4 dB. Unclipped, turns and quiet speakers have 20 times more."""
MAX_MASK_MAGNITUDE, MASK_CEILING_DB = 5.0, 20.0
ERROR_FLOOR, EMPHASIS_ERROR, EMPHASIS_EXPONENT = 4e-4, 0.01, 0.3
FINAL_STAGE_WEIGHT = 0.75
MAGNITUDE_WEIGHT, MAGNITUDE_ERROR_FLOOR = 1.5, 4e-3


@cache
def _get_permutation_matrices(speaker_count: int, device: torch.device) -> Tensor:
    """(permutations, S, S)."""
    return torch.eye(speaker_count)[torch.tensor(list_permutations(speaker_count))].to(device)


def _find_best_permutation_matrix(pair_losses: Tensor) -> Tensor:
    """The (B, S, S) permutation matrix that selects the lowest sum of (B, targets, estimates) losses."""
    matrices = _get_permutation_matrices(pair_losses.shape[1], pair_losses.device)
    return matrices[(pair_losses.detach().unsqueeze(1) * matrices).sum((2, 3)).argmin(1)]


def compute_separation_loss(estimates: Tensor, targets: Tensor, mixture: Tensor) -> Tensor:
    """For (B, S, L) `estimates` and `targets`, the mean over sources of

        -0.9 SI-SNR(y, s) + 0.1 * 10 log10(|y - s|^2 / |s|^2 + 1e-3)
        + 0.4 max(0, -6 - 10 log10(|y|^2 / |s|^2))

    and, for a silent target, of 10 log10(|y|^2 / |x|^2 + 1e-3).
    """
    scale = mixture.square().sum(-1).sqrt().clamp(min=1e-6)[:, None, None]
    estimates, targets = (estimates / scale).unsqueeze(1), (targets / scale).unsqueeze(2)
    energy = targets.square().sum(-1)
    is_silent = energy < 1e-5
    batch_size, speaker_count = is_silent.shape[:2]
    weights = torch.where(is_silent.flatten(1).any(1), ABSENT_SPEAKER_WEIGHT, 1) / (
        batch_size * speaker_count
    )
    if estimates.requires_grad:
        limit = MAX_SOURCE_GRAD_NORM * weights.view(-1, 1, 1, 1)
        estimates.register_hook(lambda grad: grad * limit / grad.norm(dim=-1, keepdim=True).maximum(limit))
    energy = torch.where(is_silent, 1, energy)
    error_db = 10 * torch.log10((estimates - targets).square().sum(-1) / energy + 10 ** (-CEILING_DB / 10))
    level_db = 10 * torch.log10(estimates.square().sum(-1) / energy + 1e-6)
    speech_losses = (
        SNR_WEIGHT * error_db
        - (1 - SNR_WEIGHT) * compute_si_snr(estimates, targets, CEILING_DB)
        + LOW_LEVEL_WEIGHT * (MIN_LEVEL_DB - level_db).relu()
    )
    pair_losses = torch.where(is_silent, error_db, speech_losses)
    return ((pair_losses * _find_best_permutation_matrix(pair_losses)).sum((1, 2)) * weights).sum()


def compute_staged_snr_loss(
    stage_estimates: Sequence[Tensor], targets: Tensor, mixture: Tensor, stft: Callable[[Tensor], Tensor]
) -> Tensor:
    """For each stage's (B, S, L) estimate, with e = |y - s|^2 / |x|^2 + 4e-4, the mean over sources of

        min(1, e_last / 0.01)^0.3 * sum over stages of weight * 10 log10(e)
        + 1.5 log10(| |Y_last|^0.5 - |S|^0.5 |^2 / | |X|^0.5 |^2 + 4e-3)

    where capitals are spectra from `stft`. The error is relative to the mixture, so a silent target needs
    no special case. The first factor has no gradient; it lowers the weight of sources with a low error.
    """
    scale = compute_rms(mixture).clamp(min=1e-8).unsqueeze(1)
    targets, stage_estimates = targets / scale, [estimates / scale for estimates in stage_estimates]
    errors = [
        compute_rms(estimates.unsqueeze(1) - targets.unsqueeze(2)).squeeze(3).square() + ERROR_FLOOR
        for estimates in stage_estimates
    ]
    early_weight = (1 - FINAL_STAGE_WEIGHT) / max(len(errors) - 1, 1)
    pair_losses = 10 * (
        FINAL_STAGE_WEIGHT * errors[-1].log10() + early_weight * sum(e.log10() for e in errors[:-1])
    )
    permutation = _find_best_permutation_matrix(pair_losses)
    emphasis = (errors[-1].detach() / EMPHASIS_ERROR).clamp(max=1) ** EMPHASIS_EXPONENT
    ordered_targets = targets.take_along_dim(permutation.argmax(1).unsqueeze(2), 1)
    estimated, expected, mixed = (
        (stft(signals).square().sum(-2) + 1e-4).sqrt().sqrt()
        for signals in (stage_estimates[-1], ordered_targets, mixture.unsqueeze(1) / scale)
    )
    magnitude_errors = (estimated - expected).square().sum((2, 3)) / mixed.square().sum((2, 3))
    magnitude_loss = (magnitude_errors + MAGNITUDE_ERROR_FLOOR).log10().mean()
    return (pair_losses * emphasis * permutation).sum(2).mean() + MAGNITUDE_WEIGHT * magnitude_loss


def compute_mask_loss(masks: Tensor, mixture: Tensor, targets: Tensor, is_unordered: Tensor) -> Tensor:
    """For (B, 2, frames, bins) complex masks M and the ideal masks I = S / X, clipped to |I| <= 5:

        10 log10(sum |X|^2 |M - I|^2 / sum |X|^2 |I|^2 + 0.01)

    Only the examples marked in `is_unordered` use PIT.
    """
    weights = compute_power(mixture)
    weights = weights / (total := weights.sum((2, 3), keepdim=True).clamp(min=1e-12))
    ideal = targets * (mixture.conj() / (total * (weights + 1e-14)))
    ideal = ideal * (MAX_MASK_MAGNITUDE * compute_power(ideal).rsqrt()).clamp(max=1)
    with torch.no_grad():
        ordered_error, swapped_error = (
            (weights * compute_power(masks - candidate)).sum((1, 2, 3))
            for candidate in (ideal, ideal.flip(1))
        )
    ideal = torch.where(
        (is_unordered & (swapped_error < ordered_error)).view(-1, 1, 1, 1), ideal.flip(1), ideal
    )
    energy = (weights * compute_power(ideal)).sum((2, 3))
    is_silent = energy < 1e-5
    errors = (weights * compute_power(masks - ideal)).sum((2, 3)) / torch.where(is_silent, 1, energy)
    errors_db = 10 * torch.log10(errors + 10 ** (-MASK_CEILING_DB / 10))
    return (errors_db * torch.where(is_silent.any(1, keepdim=True), ABSENT_SPEAKER_WEIGHT, 1)).mean()
