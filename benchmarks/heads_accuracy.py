"""The test accuracy that `Ridge`, an exact head, reaches on Fashion-MNIST with three kinds of features.

python -m benchmarks.heads_accuracy --data FOLDER resnet expanded convolutions
"""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.heads import fitted, timed
from benchmarks.heads_features import parser, resnet_features
from lightning_unlearn import LinearProbe, Ridge
from recipes.datasets import fashion_mnist


class RandomConvolutions(nn.Module):
    """Seeded Gaussian filters, rectified and pooled to a 5 × 5 grid. They have seen no data at all."""

    def __init__(self, filters: int) -> None:
        super().__init__()
        weight = torch.randn(filters, 1, 4, 4, generator=torch.Generator().manual_seed(0))
        weight -= weight.mean(dim=(2, 3), keepdim=True)
        self.register_buffer("weight", weight.contiguous(memory_format=torch.channels_last))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        maps = F.conv2d(images.to(memory_format=torch.channels_last), self.weight).relu_()
        return F.avg_pool2d(maps, 5).sqrt_()


def main() -> None:
    options = parser(__doc__)
    options.add_argument("parts", nargs="+", choices=["resnet", "expanded", "convolutions"])
    options.add_argument("--width", type=int, default=3200, help="random features; a multiple of 25")
    arguments = options.parse_args()
    for part in arguments.parts:
        if part == "convolutions":
            train, test = fashion_mnist(arguments.data)
            model = LinearProbe(RandomConvolutions(arguments.width // 25), arguments.width, 10)
        else:
            features = resnet_features(arguments.data, arguments.work)
            train, test = (TensorDataset(features[name], features[f"{name}_labels"]) for name in ("train", "test"))
            model = LinearProbe(nn.Identity(), 512, 10, expansion=arguments.width if part == "expanded" else 0)
        with fitted(Ridge(), model, DataLoader(train, batch_size=128), arguments.work) as trainer:
            seconds = timed(trainer.unlearn, range(100))
            accuracy = trainer.test(model, DataLoader(test, batch_size=128), verbose=False)[0]["test_acc"]
        print(f"  {part}, {model.width - 1:,} features: {100 * accuracy:.2f}% after 100 rows went in {seconds:.2f} s")


if __name__ == "__main__":
    main()
