"""Scores by which to tell that a model has collapsed. Outputs are matrices with one row for each row of data."""

import torch
from torch import Tensor


def labels_of(targets: Tensor, outputs: Tensor) -> Tensor | None:
    """One class for each row, if the targets are labels, soft labels, or a single logit's 0 and 1."""
    targets, width = targets.reshape(len(outputs), -1), outputs.shape[1]
    if targets.shape[1] == 1 and (_is_binary(targets) if width == 1 else not targets.is_floating_point()):
        return targets[:, 0].long()
    if targets.shape[1] == width > 1 and (targets >= 0).all() and ((targets.sum(1) - 1).abs() < 1e-3).all():
        return targets.float().argmax(1)
    return None


def agreement(outputs: Tensor, reference: Tensor, classifies: bool) -> float:
    """The share of rows with the reference's class, or else the share of its variance that is explained."""
    if classifies:
        return (_classes(outputs) == _classes(reference)).float().mean().item()
    return _explained(outputs, reference)


def accuracy(outputs: Tensor, targets: Tensor | None) -> float | None:
    """The mean recall of the classes, or R² for real targets. `None` if the targets cannot tell.

    Rows of one class cannot: a poisoned client's labels are all the attacker's, and should be missed afterwards.
    """
    if targets is None or (targets == targets[0]).all():
        return None
    labels = labels_of(targets, outputs)
    if labels is None and targets.numel() != outputs.numel():
        return None
    if labels is None and not _is_binary(targets):
        return _explained(outputs, targets.reshape(outputs.shape).to(outputs))
    if labels is None:  # many labels a row, each with a logit
        outputs, labels = outputs.reshape(-1, 1), targets.flatten().long()
    hits = (_classes(outputs) == labels).float()
    return torch.stack([hits[labels == label].mean() for label in labels.unique()]).mean().item()


def information(logits: Tensor) -> float:
    """The mutual information between a row and its predicted class. It is 0 if all rows are predicted alike."""
    logits = torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits
    chances = logits.softmax(1)
    return float(torch.special.entr(chances.mean(0)).sum() - torch.special.entr(chances).sum(1).mean())


def one_class(outputs: Tensor) -> bool:
    """Whether all rows get the same class."""
    return len(_classes(outputs).unique()) == 1


def _is_binary(targets: Tensor) -> bool:
    return bool(((targets == 0) | (targets == 1)).all())


def _classes(outputs: Tensor) -> Tensor:
    if outputs.shape[1] > 1:
        return outputs.argmax(1)
    probabilities = bool(((outputs >= 0) & (outputs <= 1)).all())  # from a final sigmoid
    return (outputs[:, 0] > (0.5 if probabilities else 0)).long()


def _explained(outputs: Tensor, wanted: Tensor) -> float:
    error, variance = (outputs - wanted).square().sum().item(), (wanted - wanted.mean(0)).square().sum().item()
    return 1 - error / variance if variance else float(error == 0)
