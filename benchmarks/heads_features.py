"""ResNet-18 features of Fashion-MNIST at 64 pixels, computed once and kept with the time that they took.

    python -m benchmarks.heads_features --data FOLDER

That time is the baseline of retraining from the images, so run this on an idle machine.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from recipes.datasets import fashion_mnist


class ResNetFeatures(nn.Module):
    """timm's pretrained ResNet-18, on grey images in [-1, 1] scaled up to 64 pixels."""

    def __init__(self) -> None:
        super().__init__()
        self.net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
        self.net.to(memory_format=torch.channels_last)
        self.register_buffer("mean", torch.tensor(self.net.pretrained_cfg["mean"]).view(1, 3, 1, 1))
        self.register_buffer("std", torch.tensor(self.net.pretrained_cfg["std"]).view(1, 3, 1, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        images = F.interpolate((images + 1) / 2, size=64, mode="bilinear")
        return self.net(((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last))


def resnet_features(data: Path, work: Path) -> dict[str, Any]:
    """The features and labels of both splits, and `train_seconds`, the time of the pass over the training images."""
    path = work / "resnet18-features.pt"
    if not path.exists():
        backbone = ResNetFeatures().eval()
        kept: dict[str, Any] = {"threads": torch.get_num_threads()}
        for name, rows in zip(("train", "test"), fashion_mnist(data), strict=True):
            start = time.perf_counter()
            with torch.no_grad():
                kept[name] = torch.cat([backbone(images) for images, _ in DataLoader(rows, batch_size=128)])
            kept[f"{name}_seconds"] = time.perf_counter() - start
            kept[f"{name}_labels"] = rows.tensors[1]
        work.mkdir(parents=True, exist_ok=True)
        torch.save(kept, path)
    return torch.load(path, weights_only=True)


def parser(description: str | None) -> argparse.ArgumentParser:
    """The arguments that the benchmarks of the linear heads share."""
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    result.add_argument("--data", type=Path, default=Path("data"), help="folder of Fashion-MNIST")
    result.add_argument("--work", type=Path, default=Path("checkpoints/heads"), help="folder for features and runs")
    return result


if __name__ == "__main__":
    arguments = parser(__doc__).parse_args()
    features = resnet_features(arguments.data, arguments.work)
    print(f"{len(features['train']):,} images in {features['train_seconds']:.1f} s on {features['threads']} threads")
