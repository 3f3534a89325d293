"""Audits that take a fraction of a second."""

import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_unlearn as lu
from lightning_unlearn.audit import audit
from lightning_unlearn.audit.examples import example
from tests.support import Net, People


def do_nothing(model, retain, forget):
    pass


def head(name="Ridge", **changes):
    """On the digits, with a linear head that learns canaries by heart."""
    return audit(**example(name) | {"shadows": 0, "seed": 0, "progress": False} | changes)


def tiny_arguments(**changes):
    """For the plumbing: far too little training to learn a canary."""
    return {
        "method": lu.Retrain(),
        "model": Net,
        "train": DataLoader(People(range(24)), batch_size=12, shuffle=True),
        "test": People(range(100, 124)),
        "trainer": {"max_epochs": 1, "accelerator": "cpu"},
        **{"canaries": 4, "shadows": 0, "seed": 0, "progress": False},
    } | changes


def tiny(**changes):
    return audit(**tiny_arguments(**changes))


def wrapped(outputs=3, **options):
    return lu.UnlearnableModule(nn.Linear(6, outputs), optimizer=lambda p: torch.optim.SGD(p, lr=0.5), **options)
