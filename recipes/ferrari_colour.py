"""Remove a colour bias from a Fashion-MNIST classifier with Ferrari, using one client's biased rows alone.

python -m recipes.ferrari_colour [--data FOLDER] [--picture FILE]

Each image has a luma channel and two chroma channels, as in a JPEG, and a colour cast. In training, 95% of the rows
have their class's own hue, and the rest a random one. The biased test rows all have their class's hue, and the unbiased
ones a random hue. The feature is the two chroma channels. The retrained model never sees them.
"""

import math
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it also runs as a file

from recipes.datasets import fashion_mnist
from recipes.feature_removal import Problem, draw_maps, parser_for, run
from recipes.small_cnn import SmallCNN, accuracy

CHROMA = torch.tensor([False, True, True]).view(3, 1, 1)
TO_RGB = torch.tensor([[1, 0, 1.402], [1, -0.344, -0.714], [1, 1.772, 0]])  # from YCbCr


def colour_cnn():
    model = SmallCNN()
    first = model.layers[0]
    first[0] = nn.Conv2d(3, first[0].out_channels, 3, padding=1)
    return model.to(memory_format=torch.channels_last)


def coloured(images, labels, bias, generator):
    """The data set with a cast on each image: its class's hue with probability `bias`, and otherwise any."""
    at_random = torch.randint(10, labels.shape, generator=generator)
    angles = torch.where(torch.rand(len(labels), generator=generator) < bias, labels, at_random) * (2 * math.pi / 10)
    chroma = 0.3 * torch.stack([angles.cos(), angles.sin()], 1)
    return TensorDataset(torch.cat([images, chroma[:, :, None, None].expand(-1, -1, 28, 28)], 1), labels)


def make_problem(arguments, seed):
    generator = torch.Generator().manual_seed(seed)
    train, test = (data[: arguments.rows] for data in fashion_mnist(arguments.data))
    train, biased, unbiased = (coloured(*data, bias, generator) for data, bias in ((train, 0.95), (test, 1), (test, 0)))

    def score(model):
        figures = {"biased": accuracy(model, biased), "unbiased": accuracy(model, unbiased)}
        return figures | {"gap": figures["biased"] - figures["unbiased"]}

    return Problem(colour_cnn, train, Subset(train, range(len(train) // 10)), CHROMA, biased[:1000][0], score)


def draw(figure, problem, maps):
    figure.set_size_inches(9, 4.6)
    top = max(values.max() for values in maps.values())
    for (first, *others), image, part, channels in zip(
        figure.subplots(2, 4), problem.probe[1:], ("luma", "chroma"), ([0], [1, 2]), strict=False
    ):
        first.imshow((image.permute(1, 2, 0) @ TO_RGB.T / 2 + 0.5).clamp(0, 1))
        first.set(title="a biased image", xticks=[], yticks=[])
        draw_maps(figure, others, {f"{name}: {part}": values[channels].mean(0) for name, values in maps.items()}, top)


def main(argv=None):
    return run(parser_for(__doc__, epochs=3), make_problem, draw, argv)


if __name__ == "__main__":
    main()
