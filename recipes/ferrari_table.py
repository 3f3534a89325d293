"""Make a model of diabetes progression stop using the patients' sex, with Ferrari and one clinic's rows alone.

python -m recipes.ferrari_table [--picture FILE]

The data is scikit-learn's diabetes table of 442 patients (Efron, Hastie, Johnstone and Tibshirani, 2004). 100 are for
testing, and the client holds a third of the rest. "flip" is how far a prediction moves when the sex is changed and
nothing else, in the target's units. The retrained model never sees the column.
"""

import sys
from functools import partial
from pathlib import Path

import torch
from sklearn.datasets import load_diabetes
from torch import nn
from torch.utils.data import Subset, TensorDataset

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it also runs as a file

from lightning_unlearn import UnlearnableModule
from recipes.feature_removal import Problem, parser_for, run

TABLE = load_diabetes()
SEX = torch.tensor([name == "sex" for name in TABLE.feature_names])
CENTRE, SCALE = 150, 75  # of the target


def make_model():
    network = nn.Sequential(nn.Linear(len(SEX), 32), nn.ReLU(), nn.Linear(32, 1))
    return UnlearnableModule(network, nn.functional.mse_loss, partial(torch.optim.Adam, lr=3e-3, weight_decay=1e-2))


def make_problem(arguments, seed):
    order = torch.randperm(len(TABLE.data), generator=torch.Generator().manual_seed(seed))
    inputs = torch.tensor(TABLE.data).float()[order] * len(order) ** 0.5  # each column now has unit variance
    targets = (torch.tensor(TABLE.target).float()[order, None] - CENTRE) / SCALE
    train, test, truth = TensorDataset(inputs[100:], targets[100:]), inputs[:100], targets[:100]
    flipped = torch.where(SEX, inputs.amin(0) + inputs.amax(0) - test, test)

    def score(model):
        explained = 1 - nn.functional.mse_loss(model(test), truth) / truth.var(correction=0)
        return {"R2": explained.item(), "flip": SCALE * (model(flipped) - model(test)).abs().mean().item()}

    return Problem(make_model, train, Subset(train, range(len(train) // 3)), SEX, test, score, batch_size=32)


def draw(figure, problem, maps):
    figure.set_size_inches(8, 2.6)
    axis, places = figure.subplots(), torch.arange(len(SEX))
    for shift, (name, values) in enumerate(maps.items(), -1):
        axis.bar(places + 0.27 * shift, values, 0.27, label=name)
    axis.set_xticks(places, TABLE.feature_names)
    axis.set_ylabel("saliency")
    axis.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def main(argv=None):
    return run(parser_for(__doc__, epochs=20, images=False), make_problem, draw, argv)


if __name__ == "__main__":
    main()
