"""What the Ferrari recipes share: the comparison, its table and the saliency pictures."""

import argparse
import json
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import lightning as L
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_unlearn import Ferrari
from lightning_unlearn.methods.ferrari.sensitivity import Feature, sensitivity

PICTURED = ("original", "Ferrari", "retrained")


@dataclass
class Problem:
    """One feature to remove.

    Attributes:
        client: The rows of the one client that asks, which are among those of `train`.
        probe: Test inputs that bear the feature.
        score: From a model in eval mode to its figures on test rows.
        clean: The training data as it would be without the feature. By default the retrained model is made blind to it.
        settings: For `Ferrari`, beside its defaults.
    """

    make_model: Callable
    train: Dataset
    client: Dataset
    mask: torch.Tensor
    probe: torch.Tensor
    score: Callable
    clean: Dataset | None = None
    batch_size: int = 128
    settings: dict = field(default_factory=dict)


def parser_for(description, epochs, images=True):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if images:
        parser.add_argument("--data", default="data", help="a folder of the idx files, or one to download them into")
        parser.add_argument("--rows", type=int, help="use only the first rows, for a quick look")
    parser.add_argument("--output", type=Path, default=Path(), help="the lineages go under checkpoints/ here")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--picture", type=Path, help="draw the saliency before and after in this file")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    return parser


def trainer_with(*callbacks, epochs, root):
    return L.Trainer(
        callbacks=list(callbacks),
        max_epochs=epochs,
        devices=1,
        default_root_dir=root,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=sys.stdout.isatty(),
    )


def compare(problem, arguments, seed):
    """The models by name, their figures, and Ferrari's record."""
    options = {"epochs": arguments.epochs, "root": arguments.output}
    client = DataLoader(problem.client, problem.batch_size)
    models, seconds = {}, {}

    def timed(name, model, work, *data):
        started = time.perf_counter()
        result = work(*data)
        models[name], seconds[name] = model, time.perf_counter() - started
        return result

    def copy_of(model):
        twin = problem.make_model()
        twin.load_state_dict(model.state_dict())
        return twin

    L.seed_everything(seed, verbose=False)
    model, method = problem.make_model(), Ferrari(mask=problem.mask, seed=seed, **problem.settings)
    trainer = trainer_with(method, **options)
    timed("original", model, trainer.fit, model, DataLoader(problem.train, problem.batch_size, shuffle=True))
    models["original"] = copy_of(model)
    record = timed("Ferrari", model, trainer.unlearn, client)
    record.verify(model)

    # Each of these adopts a copy of the original. The published objective needs a gentler rate, and runs unguarded.
    def variant(name, **settings):
        twin, folder = copy_of(models["original"]), f"{method.dirpath}-{name}"
        other = trainer_with(
            Ferrari(mask=problem.mask, seed=seed, dirpath=folder, **problem.settings | settings), **options
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The sensitivity on held-out rows is still")
            timed(name, twin, lambda: other.unlearn(client, model=twin))

    variant("control", lr=0, max_steps=record.parameters["steps"])
    variant("published", preserve=0, lr=0.003, min_agreement=None, max_drop=None)

    L.seed_everything(seed, verbose=False)
    new = problem.make_model()
    if problem.clean is None:
        new.register_forward_pre_hook(lambda _, inputs: inputs[0].masked_fill(problem.mask.to(new.device), 0))
    loader = DataLoader(problem.clean or problem.train, problem.batch_size, shuffle=True)
    timed("retrained", new, trainer_with(**options).fit, new, loader)

    figures = {name: figures_of(problem, model) | {"seconds": seconds[name]} for name, model in models.items()}
    for own in figures.values():
        own["share of sensitivity"] = own["sensitivity"] / figures["original"]["sensitivity"]
        own["share of retraining"] = own["seconds"] / seconds["retrained"]
    return models, figures, record


@torch.no_grad()
def figures_of(problem, model):
    """The problem's own figures, and the sensitivity on test rows, which no client has."""
    model.cpu().eval()
    feature = Feature("x", problem.mask.expand(problem.probe.shape[1:]), (0.05, 1.0), torch.zeros(()))
    on_test = sensitivity(lambda inputs: model(inputs["x"]), {"x": problem.probe}, feature, size=250, seed=0)
    return problem.score(model) | {"sensitivity": on_test}


def run(parser, make_problem, draw, argv):
    """Compare for each seed, and print the means. `draw` takes a figure, the problem and each model's saliency."""
    parser.add_argument("--seeds", type=int, default=3)
    arguments, runs = parser.parse_args(argv), []
    for seed in range(arguments.seeds):
        problem = make_problem(arguments, seed)
        models, figures, record = compare(problem, arguments, seed)
        runs.append(figures)
        if arguments.picture and seed == 0:
            save_picture(arguments.picture, draw, problem, {name: models[name] for name in PICTURED})
    if arguments.json:
        print(json.dumps(runs))
    else:
        print(f"{record}\n")
        print_table(runs)
    return runs


def print_table(runs):
    """Each figure's mean over the runs, with its range."""

    def cell(values):
        return f"{fmean(values):.4g}" + (f" ({min(values):.3g} to {max(values):.3g})" if len(values) > 1 else "")

    keys = list(next(iter(runs[0].values())))
    rows = [["model", *keys], *([name, *(cell([run[name][key] for run in runs]) for key in keys)] for name in runs[0])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("   ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip())


def saliency(model, inputs):
    """The mean size of the top output's gradient, for each entry of the inputs."""
    inputs = inputs.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(model(inputs).amax(1).sum(), inputs)
    return gradient.abs().mean(0).numpy()


def save_picture(path, draw, problem, models):
    from matplotlib.figure import Figure  # in the `plot` extra

    figure = Figure(layout="constrained")
    draw(figure, problem, {name: saliency(model, problem.probe) for name, model in models.items()})
    figure.savefig(path, dpi=90)


def draw_maps(figure, axes, maps, top):
    """One row of saliency maps, on the scale from 0 to `top`."""
    for axis, (name, values) in zip(axes, maps.items(), strict=True):
        image = axis.imshow(values, cmap="magma", vmin=0, vmax=top)
        axis.set(title=name, xticks=[], yticks=[])
    figure.colorbar(image, ax=axes, shrink=0.8, label="saliency")
