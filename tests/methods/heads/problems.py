"""Small problems, and their optima from code that shares nothing with the library's."""

import numpy as np
import torch
from torch.nn import functional as F

from lightning_unlearn.mechanisms.fixed_point import UNIT, unit_rows
from lightning_unlearn.methods.heads.features import FeatureRows, as_records


def blobs(rows=120, features=5, outputs=3, seed=0):
    """Overlapping classes. One output means the labels 0 and 1."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(rows) % max(outputs, 2)
    centres = 1.5 * torch.randn(max(outputs, 2), features, generator=generator)
    return centres[labels] + torch.randn(rows, features, generator=generator), labels


def flags(rows=120):
    """Three labels, of which a row may have any."""
    inputs, _ = blobs(rows)
    return inputs, inputs[:, :3] > inputs[:, :3].mean(dim=0)


def cached(inputs, targets, without=()):
    without = np.sort(np.asarray(without, np.int64))
    return FeatureRows(as_records(unit_rows(inputs)[0], targets), len(inputs) - len(without), without=without)


def scaled(inputs, norm=None):
    return unit_rows(inputs, norm)[0] / UNIT


def objective_value(weights, rows, labels, weight_decay, one_against_rest=False):
    logits = rows @ weights.T
    if len(weights) == 1 or one_against_rest:
        hits = labels[:, None] if len(weights) == 1 else F.one_hot(labels, len(weights))
        loss = -F.logsigmoid((2 * hits - 1) * logits).sum(dim=1).mean()
    else:
        loss = F.cross_entropy(logits, labels)
    return loss + weight_decay * weights.square().sum() / 2


def optimum(rows, labels, outputs, weight_decay):
    """By damped Newton steps on autograd's Hessian."""
    weights = torch.zeros(outputs * rows.shape[1], dtype=torch.float64)

    def value(flat):
        return objective_value(flat.view(outputs, -1), rows, labels, weight_decay)

    for _ in range(100):
        gradient = torch.autograd.functional.jacobian(value, weights)
        if gradient.norm() < 1e-14:
            return weights.view(outputs, -1)
        step = torch.linalg.solve(torch.autograd.functional.hessian(value, weights), gradient)
        while value(weights - step) > value(weights) + 1e-14:
            step /= 2
        weights = weights - step
    raise AssertionError("The reference solver did not converge.")


def forget_set(kind, rows, labels, weights):
    """Rows whose removal moves the optimum most, or just some."""
    if kind == "class":
        return np.flatnonzero(labels == 1).tolist()
    if kind == "random":
        return np.random.default_rng(0).permutation(len(rows))[:12].tolist()
    logits = rows @ weights.T
    slopes = logits.sigmoid() - labels[:, None] if len(weights) == 1 else logits.softmax(1) - F.one_hot(labels)
    return slopes.norm(dim=1).topk(12).indices.tolist()
