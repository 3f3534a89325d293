"""Nothing is proved about the result."""

from collections.abc import Mapping
from typing import Any

from lightning_unlearn.accounting.claim import Claim, require

KIND = "empirical"
METHODS = {
    "Ferrari": ("forgets_rows", "sensitivity_before", "sensitivity_after", "target", "target_reached", "steps", "lr")
}
REFERENCES = ("None: the sensitivity to one feature was measured",)


def epsilon(parameters: Mapping[str, Any], delta: None) -> None:
    """There is no ε."""


def check(claim: Claim) -> None:
    """The verdict is that of the measurements."""
    before, after, target = (
        claim.number(name, allow_zero=True) for name in ("sensitivity_before", "sensitivity_after", "target")
    )
    require(
        claim.parameters["target_reached"] is (after <= target * before),
        "`target_reached` does not follow from the sensitivities and `target`.",
    )
    claim.number("lr", allow_zero=True)
    require(claim.count("steps", least=0) <= claim.count("max_steps"), "`steps` is above `max_steps`.")
