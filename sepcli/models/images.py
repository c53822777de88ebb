"""Networks over (batch, channels, height, width), at any width: ResNet-18, ShuffleNet v2 and a U-Net."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Convolution(nn.Conv2d):
    """`nn.Conv2d` without a bias, with workarounds for two cases of CPU training."""

    def forward(self, input: Tensor) -> Tensor:
        if not (input.is_cpu and input.requires_grad):
            return super().forward(input)
        if 1 < self.groups <= 64:
            # A depthwise convolution with few channels trains ten times faster as a dense one.
            dense = self.weight * torch.eye(self.groups)[..., None, None]
            return F.conv2d(input, dense, None, self.stride, self.padding)
        if self.kernel_size == (1, 1) and self.stride != (1, 1):
            # With a stride and under 8 channels, oneDNN's backward pass corrupts memory on AVX2.
            return F.conv2d(to_channels_last(input[..., :: self.stride[0], :: self.stride[1]]), self.weight)
        return super().forward(input)


def create_conv_norm(
    in_channels: int, out_channels: int, kernel: int, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    layer = Convolution(in_channels, out_channels, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(out_channels))


def to_channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = (
            create_conv_norm(in_channels, out_channels, 3, stride),
            create_conv_norm(out_channels, out_channels, 3),
        )
        self.shortcut = (
            create_conv_norm(in_channels, out_channels, 1, stride) if stride > 1 else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


class ResNet18(nn.Module):
    """He, Zhang, Ren and Sun (2016), where `width` is 64 and `stride` 2. Returns (batch, output_size)."""

    def __init__(self, channels: int, width: int, stride: int, output_size: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            create_conv_norm(channels, width, 7, stride), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        )
        for in_channels, out_channels in pairwise([width, width, 2 * width, 4 * width, 8 * width]):
            self.layers.extend(
                [
                    ResidualBlock(in_channels, out_channels, out_channels // in_channels),
                    ResidualBlock(out_channels, out_channels, 1),
                ]
            )
        self.out = nn.Linear(8 * width, output_size)

    def forward(self, images: Tensor) -> Tensor:
        return self.out(self.layers(to_channels_last(images)).mean((2, 3)))


class ShuffleUnit(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        half = out_channels // 2
        self.side = None
        if stride > 1:
            self.side = nn.Sequential(
                create_conv_norm(in_channels, in_channels, 3, stride, in_channels),
                create_conv_norm(in_channels, half, 1),
                nn.ReLU(),
            )
        self.main = nn.Sequential(
            create_conv_norm(in_channels if stride > 1 else half, half, 1),
            nn.ReLU(),
            create_conv_norm(half, half, 3, stride, half),
            create_conv_norm(half, half, 1),
            nn.ReLU(),
        )

    def forward(self, x: Tensor) -> Tensor:
        shortcut, branch_input = (self.side(x), x) if self.side else x.chunk(2, dim=1)
        halves = [half.permute(0, 2, 3, 1) for half in (shortcut, self.main(to_channels_last(branch_input)))]
        return torch.stack(halves, dim=-1).flatten(3).permute(0, 3, 1, 2)


class ShuffleNet(nn.Module):
    """Version 2 (Ma, Zhang, Zheng and Sun, 2018), without its stem. Returns (batch, widths[-1])."""

    def __init__(self, widths: Sequence[int], repeats: Sequence[int]) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for (in_channels, out_channels), unit_count in zip(pairwise(widths), repeats, strict=False):
            self.layers.append(ShuffleUnit(in_channels, out_channels, 2))
            self.layers.extend([ShuffleUnit(out_channels, out_channels, 1) for _ in range(unit_count - 1)])
        self.layers.extend([create_conv_norm(widths[-2], widths[-1], 1), nn.ReLU()])

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x).mean((2, 3))


class UNet(nn.Module):
    """Over (batch, channels, time, frequency). Each level halves frequency; the first two halve time too.

    The output is zero at initialization.
    """

    def __init__(
        self, in_channels: int, widths: Sequence[int], conditioning_channels: int, out_channels: int
    ) -> None:
        super().__init__()
        self.downs, self.ups = nn.ModuleList(), nn.ModuleList()
        for level, (outer, inner) in enumerate(pairwise([in_channels, *widths])):
            kernel, stride = ((4, 4), (2, 2)) if level < 2 else ((3, 4), (1, 2))
            down = nn.Conv2d(outer, inner, kernel, stride, 1, bias=False)
            self.downs.append(nn.Sequential(down, nn.BatchNorm2d(inner), nn.LeakyReLU(0.2)))
            skip_channels = conditioning_channels if level == len(widths) - 1 else inner
            up = nn.ConvTranspose2d(
                inner + skip_channels, outer if level else out_channels, kernel, stride, 1, bias=False
            )
            self.ups.append(nn.Sequential(up, nn.BatchNorm2d(outer), nn.ReLU()) if level else up)
            if not level:
                nn.init.zeros_(up.weight)

    def forward(self, x: Tensor, conditioning: Tensor) -> Tensor:
        """`conditioning`, (batch, channels, time / 4, 1), is concatenated at the bottleneck."""
        x, skips = to_channels_last(x), []
        for down in self.downs:
            skips.append(x := down(x))
        x = to_channels_last(conditioning.to(x.dtype))
        for up, skip in zip(reversed(self.ups), reversed(skips), strict=True):
            x = up(torch.cat([x, skip], dim=1))
        return x
