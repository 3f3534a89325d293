"""The result is that of training on the retained rows."""

from collections.abc import Mapping
from typing import Any

from lightning_unlearn.accounting.claim import Claim

KIND = "exact"
METHODS = {
    "Retrain": ("anchor",),
    "SISA": ("shards", "slices"),
    "MergedShards": ("shards", "slices", "scale"),
    "Ridge": ("weight_decay",),
    "NaiveBayes": ("var_smoothing",),
    "NearestCentroid": (),
}
_ANCHORS = ("a fresh initialisation", "zero", "the weights from before the first fit", "the supplied anchor")
REFERENCES = (
    *(f"Training from {anchor} on the retained rows alone" for anchor in _ANCHORS),
    "A fresh SISA fit on the retained rows",
    "A fresh MergedShards fit on the retained rows",
    "A fit on the cached features of the retained rows",
)


def epsilon(parameters: Mapping[str, Any], delta: float) -> float:
    """Two runs with one distribution cannot be told apart at all."""
    return 0.0


def check(claim: Claim) -> None:
    """Only `Retrain` can adopt a model whose rows were never counted."""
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
