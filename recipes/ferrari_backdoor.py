"""Remove a backdoor from a Fashion-MNIST classifier with Ferrari, using the poisoned client's rows alone.

python -m recipes.ferrari_backdoor [--data FOLDER] [--picture FILE]

One client of ten has a white square in every image, and the label "T-shirt". The attack succeeds on a test image of
another class if the square turns it into a T-shirt. The retrained model has that client's true images and labels.
"""

import sys
from pathlib import Path

import torch
from torch.utils.data import Subset, TensorDataset

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it also runs as a file

from recipes.datasets import fashion_mnist
from recipes.feature_removal import Problem, draw_maps, parser_for, run
from recipes.small_cnn import SmallCNN, accuracy

TRIGGER = torch.zeros(28, 28, dtype=torch.bool)
TRIGGER[2:7, 2:7] = True
TARGET = 0


def poisoned(images, labels, rows):
    """The data set with the trigger and the attacker's label on some rows."""
    images, labels = images.clone(), labels.clone()
    images[rows], labels[rows] = images[rows].masked_fill(TRIGGER, 1.0), TARGET
    return TensorDataset(images, labels)


def attack_on(images, labels):
    """The test rows of the other classes, all poisoned."""
    return poisoned(images[labels != TARGET], labels[labels != TARGET], slice(None))


def make_problem(arguments, seed):
    (images, labels), test = (data[: arguments.rows] for data in fashion_mnist(arguments.data))
    client = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed))[: len(images) // 10]
    train, attack = poisoned(images, labels, client), attack_on(*test)

    def score(model):
        return {"accuracy": accuracy(model, TensorDataset(*test)), "attack success": accuracy(model, attack)}

    rows = Subset(train, client.tolist())
    return Problem(SmallCNN, train, rows, TRIGGER, attack[:1000][0], score, clean=TensorDataset(images, labels))


def draw(figure, problem, maps):
    figure.set_size_inches(9, 2.4)
    first, *others = figure.subplots(1, 4)
    first.imshow(problem.probe[1, 0], cmap="gray")
    first.set(title="a triggered image", xticks=[], yticks=[])
    draw_maps(figure, others, {name: values[0] for name, values in maps.items()}, maps["original"].max())


def main(argv=None):
    return run(parser_for(__doc__, epochs=3), make_problem, draw, argv)


if __name__ == "__main__":
    main()
