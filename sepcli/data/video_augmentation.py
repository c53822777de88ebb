"""Random warps, lighting, head motion and sensor noise on mouth crops, lip outlines and portraits."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sepcli.data.augmentation import move_to_device
from sepcli.video.faces import VisualFeatures

MODALITY_DROPOUT = 0.15
"""The fraction of faces with no mouth crops, and the fraction with no outline, so that either suffices."""


def augment_video(features: VisualFeatures, rng: np.random.Generator) -> VisualFeatures:
    """Each field of `features` has one leading axis of faces."""
    (face_count, frame_count), device = features.visibility_mask.shape, features.visibility_mask.device

    def draw_normal(deviation: float, *shape: int) -> Tensor:
        return move_to_device(rng.normal(0, deviation, (face_count, *shape)), device)

    def draw_uniform(high: float, *shape: int) -> Tensor:
        return move_to_device(rng.uniform(0, high, (face_count, *shape)), device)

    def draw_motion(component_count: int) -> Tensor:
        """(faces, frames, component_count): slow drift with some jitter."""
        drift = F.interpolate(
            draw_normal(1, component_count, frame_count // 5 + 2), frame_count, mode="linear"
        ).mT
        return (drift + draw_normal(0.3, frame_count, component_count)) * draw_uniform(1, 1, 1) ** 2

    crop_size, dropout_draw = features.mouths.shape[-1], draw_uniform(1, 1, 1)
    warp = torch.eye(2, 3, device=device) * (1 + draw_normal(0.08, 1, 1)) + draw_normal(0.06, 2, 3)
    warp[..., 0] *= draw_normal(1, 1).sign()
    grid = F.affine_grid(warp, [face_count, 1, crop_size, crop_size], align_corners=False)
    grid += F.interpolate(draw_normal(0.04, 2, 4, 4), crop_size, mode="bilinear").permute(0, 2, 3, 1)
    mouths = F.grid_sample(features.mouths.float(), grid, padding_mode="border", align_corners=False)
    mouths *= F.interpolate(draw_normal(0.25, 1, 5, 5), crop_size, mode="bilinear").exp()  # local brightness
    # To first order, an affine head motion adds the image's gradients, times 1, x or y.
    gradients = torch.cat(torch.gradient(mouths.mean(1, keepdim=True), dim=(2, 3)), dim=1)
    motion_basis = torch.cat(
        [gradients, gradients * grid[:, None, ..., 0], gradients * grid[:, None, ..., 1]], dim=1
    )
    mouths.flatten(2).baddbmm_(1.5 * draw_motion(6), motion_basis.flatten(2))
    noise_basis = draw_normal(1, 8, crop_size * crop_size) * draw_uniform(1.5, 1, 1) ** 2
    mouths.flatten(2).baddbmm_(draw_normal(1, frame_count, 8), noise_basis)
    mouths *= (dropout_draw > MODALITY_DROPOUT)[..., None]

    outline_size = features.outlines.shape[-1]
    outlines = features.outlines * (draw_normal(0.25, 1, 1) + draw_normal(0.15, 1, outline_size)).exp()
    outlines += draw_motion(4) @ draw_normal(0.004, 4, outline_size)
    outlines += draw_normal(1, frame_count, outline_size) * draw_uniform(0.002, 1, 1)
    outlines *= dropout_draw < 1 - MODALITY_DROPOUT

    portraits = features.portrait * (draw_normal(0.3, 1, 1, 1) + draw_normal(0.15, 1, 1, 3)).exp()
    return VisualFeatures(mouths, outlines, features.visibility_mask, portraits)
