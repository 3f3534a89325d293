"""The result is that of training on the retained rows."""

from collections.abc import Mapping
from typing import Any

from lightning_unlearn.accounting.claim import ANCHORS, Claim

KIND = "exact"
METHODS = {
    "Retrain": ("anchor",),
    "SISA": ("shards", "slices"),
    "MergedShards": ("shards", "slices", "scale"),
    "Ridge": ("weight_decay",),
    "NaiveBayes": ("var_smoothing",),
    "NearestCentroid": (),
}
_OPENINGS = {
    "Retrain": "Training from {} on the retained rows alone",
    "SISA": "A fresh SISA fit on the retained rows",
    "MergedShards": "A fresh MergedShards fit on the retained rows",
    **dict.fromkeys(("Ridge", "NaiveBayes", "NearestCentroid"), "A fit on the cached features of the retained rows"),
}
REFERENCES = tuple({text.format(anchor): None for text in _OPENINGS.values() for anchor in ANCHORS.values()})


def epsilon(parameters: Mapping[str, Any], delta: float) -> float:
    """Two runs with one distribution cannot be told apart at all."""
    return 0.0


def check(claim: Claim) -> None:
    """Only `Retrain` can adopt a model whose rows were never counted."""
    claim.refers_to(_OPENINGS[claim.method])
    if claim.method != "Retrain":
        claim.kept()
    if claim.method in ("SISA", "MergedShards"):
        claim.count("shards")
        claim.count("slices")
    if claim.method == "MergedShards":
        claim.number("scale")
    if claim.method == "Ridge" and claim.parameters["weight_decay"] != "auto":
        claim.number("weight_decay")
    if claim.method == "NaiveBayes":
        claim.number("var_smoothing", allow_zero=True)
