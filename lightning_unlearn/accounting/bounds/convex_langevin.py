"""A full-batch Langevin chain on a strongly convex loss."""

from collections.abc import Mapping
from typing import Any

from lightning_unlearn.accounting.accountant import RenyiAccountant
from lightning_unlearn.accounting.claim import Claim, require
from lightning_unlearn.accounting.langevin import ConvexLangevin, check_chain_settings
from lightning_unlearn.accounting.losses import loss_of

KIND = "certified"
_FIELDS = ("lr", "strong_convexity", "smoothness", "lipschitz", "train_steps", "num_samples", "num_forgotten", "since")
METHODS = {"Langevin": (*_FIELDS, "steps", "noise_scale", "temperature", "weight_decay", "loss", "radius")}
REFERENCES = ("The same number of steps, with the same settings, on the retained rows",)


def epsilon(parameters: Mapping[str, Any], delta: float) -> float:
    """The ε of the last iterate, against the same number of steps on the retained rows alone."""
    accountant = RenyiAccountant(ConvexLangevin(*(parameters[name] for name in _FIELDS)))
    return accountant.epsilon(delta=delta, noise_scale=parameters["noise_scale"], steps=parameters["steps"])


def check(claim: Claim) -> None:
    """The constants are the loss's own, and the chain's rows are the certificate's."""
    loss, decay = loss_of(claim.parameters), claim.number("weight_decay")
    claim.derived("strong_convexity", decay, "`weight_decay`")
    claim.derived("smoothness", loss.smoothness + decay, "`loss` and `weight_decay`")
    claim.derived("lipschitz", loss.gradient, "`loss`")
    check_chain_settings(claim)
    rows, forgotten = claim.count("num_samples"), claim.count("num_forgotten")
    require(
        (claim.forgotten, claim.kept()) == (forgotten, rows - forgotten),
        f"It counts {claim.forgotten:,} rows forgotten and {claim.retained:,} retained, but its bound is for "
        f"{forgotten:,} of {rows:,}.",
    )
    for _, seen in claim.parameters["since"]:
        require(seen > claim.kept(), "`since` has steps without the rows that this request removed.")
        require(seen == rows or not claim.first, "`since` has an earlier request's steps, but `previous` is empty.")
