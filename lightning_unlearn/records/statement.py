"""The fields of a certificate."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Statement:
    """What was forgotten, from which model, under which guarantee. It holds no ids, noise key or cost.

    Attributes:
        versions: Of the libraries. `checkpoint_layout` is a digest of the names that its checkpoint must hold.
        kind: `exact`, `certified`, `conditional` (rests on something unproved or declared) or `empirical`.
        epsilon: With `delta`, how far the model can be told from the reference. 0 if exact, `None` if empirical.
        reference: The run that this model cannot be told from.
        parameters: All that is needed to recompute ε, as run. `parameters["bound"]` names the formula. One from
            `certify` adds `descends_from` and `retained_at_deletion`.
        assumptions: What the user vouched for.
        num_forgotten: Rows, over all requests so far; so is `num_retained`.
        request_digest: HMAC-SHA-256 of the ids, keyed from the ledger.
        model_digest: A digest of every parameter and buffer.
        previous: The `digest` of the certificate before this one.
        leftovers: Known files that still carry the forgotten rows' influence, relative to the lineage's folder. A `*`
            stands for a figure of the old model.
    """

    format_version: int = FORMAT_VERSION
    method: str
    created: str
    versions: Mapping[str, str]
    request_id: str | None
    kind: str
    epsilon: float | None
    delta: float | None
    reference: str
    parameters: Mapping[str, Any]
    assumptions: tuple[str, ...]
    num_forgotten: int
    num_retained: int | None
    request_digest: str
    model_digest: str
    previous: str | None
    leftovers: tuple[str, ...]

    @property
    def forgets_rows(self) -> bool:
        """False for the record of a request about something else, such as a feature. It says nothing about rows."""
        return self.parameters.get("forgets_rows") is not False

    @property
    def descends_from(self) -> str | None:
        """If `certify` issued it, the digest of the certificate whose claim it carries over to later weights."""
        return self.parameters.get("descends_from")
