"""SegDecNet's segmentation net in PyTorch, set up as a user after speed would set it up."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn


class InstanceNorm(nn.BatchNorm2d):
    """Batch norm on one image at a time, which beats InstanceNorm2d and GroupNorm on a CPU."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, eps=1e-3, track_running_stats=False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        normalize = super().forward
        if len(images) == 1:
            return normalize(images)
        return torch.cat([normalize(image) for image in images.split(1)])


class SegmentationNet(nn.Sequential):
    """Grey images to mask logits at 1/8 size."""

    def __init__(self) -> None:
        def block(channels: int, filters: int, kernel: int) -> list[nn.Module]:
            conv = nn.Conv2d(channels, filters, kernel, padding=kernel // 2, bias=False)
            return [conv, InstanceNorm(filters), nn.ReLU(inplace=True)]

        layers: list[nn.Module] = []
        channels = 1
        for depth, filters in ((2, 32), (3, 64), (4, 64)):
            for _ in range(depth):
                layers += block(channels, filters, 5)
                channels = filters
            layers.append(nn.MaxPool2d(2))
        super().__init__(*layers, *block(channels, 1024, 15), nn.Conv2d(1024, 1, 1))


def make_step(
    height: int, width: int, batch_size: int = 1, bfloat16: bool = False, training: bool = True
) -> Callable[[], float]:
    """One Adam step, or one inference, on a fixed batch. It returns the loss or the top logit."""
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # As TensorFlow does.
    net = SegmentationNet()
    net.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
    images = torch.rand(batch_size, 1, height, width).to(memory_format=torch.channels_last)
    masks = (torch.rand(batch_size, 1, height // 8, width // 8) < 0.05).float()
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-3, fused=True)

    def logits() -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            return net(images).float()

    def train() -> float:
        optimizer.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(logits(), masks)
        loss.backward()
        optimizer.step()
        return loss.item()

    @torch.inference_mode()
    def infer() -> float:
        return logits().max().item()

    return train if training else infer
