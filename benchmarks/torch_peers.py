"""The same nets in PyTorch, set up as a user after speed would set them up."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

CLASSES = 10
torch.set_flush_denormal(True)  # As TensorFlow does. Threads inherit it when they start.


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
    """SegDecNet's first half: grey images to mask logits at 1/8 size."""

    def __init__(self) -> None:
        layers: list[nn.Module] = []
        channels = 1
        for depth, filters in ((2, 32), (3, 64), (4, 64)):
            for _ in range(depth):
                layers += _block(channels, filters, 5)
                channels = filters
            layers.append(nn.MaxPool2d(2))
        super().__init__(*layers, *_block(channels, 1024, 15), nn.Conv2d(1024, 1, 1))


class SegDecNet(nn.Module):
    """Both halves: grey images to their scores."""

    def __init__(self) -> None:
        super().__init__()
        *backbone, self.mask_head = SegmentationNet()
        self.backbone = nn.Sequential(*backbone)
        self.pool = nn.MaxPool2d(2)
        blocks = [*_block(1025, 8, 5), self.pool, *_block(8, 16, 5), self.pool, *_block(16, 32, 5)]
        self.decision, self.logits = nn.Sequential(*blocks), nn.Linear(66, 2)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.backbone(images)
        mask = self.mask_head(features).sigmoid()
        net = self.decision(torch.cat([self.pool(features), self.pool(mask)], 1))
        summary = [pool(part, (2, 3)) for part in (net, mask) for pool in (torch.mean, torch.amax)]
        return self.logits(torch.cat(summary, 1)).softmax(1)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def level(channels: int, width: int) -> nn.Module:
            first, second = _normalized(channels, width, 3), _normalized(width, width, 3)
            dropout = nn.Dropout(0.2) if width in (128, 256) else nn.Identity()
            return nn.Sequential(first, nn.ELU(inplace=True), second, nn.ELU(inplace=True), dropout)

        widths = (32, 64, 128, 256, 512)
        self.down = nn.ModuleList(map(level, (3, *widths), widths))
        self.doubling = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.up = nn.ModuleList(level(2 * width, width) for width in widths[-2::-1])
        self.logits = nn.Conv2d(widths[0], CLASSES, 1)

    def forward(self, net: torch.Tensor) -> torch.Tensor:
        skips = []
        for index, level in enumerate(self.down):
            skips.append(net := level(nn.functional.max_pool2d(net, 2) if index else net))
        for double, level, skip in zip(self.doubling, self.up, skips[-2::-1], strict=True):
            net = level(torch.cat([skip, double(net)], 1))
        return self.logits(net)


class Residual(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        stride = width // channels
        first, second = _normalized(channels, width, 3, stride), _normalized(width, width, 3)
        self.branch = nn.Sequential(first, nn.ReLU(inplace=True), second)
        self.shortcut = nn.Identity() if stride == 1 else _normalized(channels, width, 1, stride)

    def forward(self, net: torch.Tensor) -> torch.Tensor:
        return torch.relu_(self.branch(net) + self.shortcut(net))


class ResNet18(nn.Sequential):
    def __init__(self) -> None:
        widths = (64, 64, 128, 128, 256, 256, 512, 512)
        stem = _normalized(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], CLASSES)
        super().__init__(*stem, *map(Residual, (64, *widths), widths), *head)


def _block(channels: int, filters: int, kernel: int) -> list[nn.Module]:
    conv = nn.Conv2d(channels, filters, kernel, padding=kernel // 2, bias=False)
    return [conv, InstanceNorm(filters), nn.ReLU(inplace=True)]


def _normalized(channels: int, width: int, kernel: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(channels, width, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(width))


def step(
    model: str,
    shape: tuple[int, int, int],
    batch_size: int = 1,
    precision: str = "float32",
    compiled: bool = False,
) -> Callable[[], object]:
    """One step of the optimiser that our model has, on a fixed batch."""
    net = {"segdecnet": SegmentationNet, "unet": UNet, "resnet18": ResNet18}[model]()
    logits = _forward(net, shape, batch_size, precision, compiled)
    optimizer: Any = torch.optim.Adam(net.parameters(), 1e-4, fused=True)
    if model == "resnet18":
        options: dict[str, Any] = {"nesterov": True, "weight_decay": 5e-4, "fused": True}
        optimizer = torch.optim.SGD(net.parameters(), 1e-4, 0.9, **options)
    drawn = torch.rand_like(logits()) < 0.05
    loss: Any = nn.BCEWithLogitsLoss() if model == "segdecnet" else nn.CrossEntropyLoss()
    targets = drawn.float() if model == "segdecnet" else drawn[:, 0].long()

    def train() -> float:
        optimizer.zero_grad()
        value = loss(logits(), targets)
        value.backward()
        optimizer.step()
        return value.item()

    return train


def inference(shape: tuple[int, int, int], compiled: bool = False) -> Callable[[], object]:
    """SegDecNet's score for one image."""
    os.environ["TORCHINDUCTOR_FREEZING"] = "1"  # Lets the compiler lay out the weights once.
    scores = _forward(SegDecNet().eval(), shape, 1, "float32", compiled)
    return torch.no_grad()(lambda: scores()[0, 1].item())


def _forward(
    net: Any, shape: tuple[int, int, int], batch_size: int, precision: str, compiled: bool
) -> Callable[[], torch.Tensor]:
    net.to(memory_format=torch.channels_last)
    images = torch.rand(batch_size, *shape).permute(0, 3, 1, 2)
    if compiled:
        # Its cache would hand code for one instruction set to a run that is limited to another.
        kind = torch.backends.cpu.get_cpu_capability()
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{tempfile.gettempdir()}/torchinductor-{kind}"
        net.compile()

    def logits() -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            return net(images).float()

    return logits
