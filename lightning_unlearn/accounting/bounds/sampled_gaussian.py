"""Steps on Poisson batches with each row's gradient clipped: DP-SGD, for all the forgotten rows together."""

import warnings
from collections.abc import Mapping
from typing import Any

from lightning_unlearn.accounting.claim import Claim, require
from lightning_unlearn.accounting.langevin import check_chain_settings
from lightning_unlearn.accounting.sampled import SampledGaussian
from lightning_unlearn.accounting.stretches import as_stretches, length

KIND = "certified"
_FIELDS = ("sample_rate", "stretches", "noise_multiplier", "normaliser", "grad_clip", "noise_scale", "steps")
METHODS = {
    "PrivateTraining": _FIELDS,
    "Langevin": (*_FIELDS, "lr", "temperature", "weight_decay", "radius", "train_steps"),
}
REFERENCES = ("The same steps, with the same sampling rate, normaliser, clip and noise",)


def epsilon(parameters: Mapping[str, Any], delta: float) -> float:
    """The ε against the same steps with the forgotten rows never eligible."""
    run = SampledGaussian(parameters["sample_rate"], parameters["stretches"])
    return run.epsilon(delta=delta, noise_multiplier=parameters["noise_multiplier"])


def check(claim: Claim) -> None:
    """The noise, the steps and the rows are those that the stretches were accounted with."""
    stretches, replays = as_stretches(claim.parameters["stretches"]), claim.method == "Langevin"
    noise = claim.number("noise_multiplier") * claim.number("grad_clip") / claim.number("normaliser")
    claim.derived("noise_scale", noise * (claim.number("lr") if replays else 1), "the multiplier and the clip")
    # Steps that early stopping skipped are accounted for, but were not taken.
    taken = "train_steps" if replays else "steps"
    require(claim.count(taken) <= length(stretches), f"`{taken}` is above the steps in `stretches`.")
    replayed = sum(steps for steps, rows in stretches if not rows)
    if replays:
        check_chain_settings(claim)
    require(
        replayed == (claim.count("steps", least=0) if replays else 0),
        f"`stretches` has {replayed:,} steps without a forgotten row, which is not how many this request took.",
    )
    exposed = [rows for _, rows in stretches if rows]
    least = claim.forgotten if claim.first or not replays else 0  # an earlier request may have replayed every step
    require(
        all(least <= rows <= claim.forgotten for rows in (exposed if claim.first else exposed[:1])),
        f"It counts {claim.forgotten:,} rows forgotten, but `stretches` accounts for {exposed}.",
    )
    _check_total(claim, fewer=replays)


def _check_total(claim: Claim, *, fewer: bool) -> None:
    """The normaliser is the rate times the rows. A method that reads the retained rows may be given `fewer`."""
    rows = round(claim.number("normaliser") / claim.number("sample_rate"))
    claim.derived("normaliser", rows * claim.number("sample_rate"), "`sample_rate` and a whole number of rows")
    # A chain that was begun again on part of the lineage's rows gives their whole number, which 0.1.0 did not.
    total = claim.forgotten + claim.kept()
    unstated = max(total, rows) if claim.early else rows
    known = claim.count("lineage_rows", least=rows) if "lineage_rows" in claim.parameters else unstated
    require(
        total <= known if fewer else total == known,
        f"It counts {claim.forgotten:,} rows forgotten and {claim.retained:,} retained, but `normaliser` and "
        f"`sample_rate` are for {rows:,} rows.",
    )
    if total > rows and "lineage_rows" not in claim.parameters:
        warnings.warn(
            f"This certificate counts {total:,} rows, but its training drew from {rows:,}. Release 0.1.0 wrote that "
            "when training was begun again on part of the rows, and ε does not depend on it. `lightning-unlearn "
            "history` shows whether `num_retained` is as it was issued.",
            stacklevel=1,
        )
