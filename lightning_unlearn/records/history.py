"""What a ledger knows at one moment, as a value that every rank can hold."""

import hmac
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lightning_unlearn.records.certificate import Certificate
from lightning_unlearn.records.idsets import NO_IDS, Counts, Ids, contains


@dataclass(frozen=True)
class Scheme:
    """How a data set's rows get their ids."""

    positions: bool
    length: int  # of the root data set
    classes: dict[str, int]  # an ImageFolder's labels
    paths: bool = False  # the ids are an ImageFolder's own, and not from `ids=`

    def after(self, earlier: "Scheme | None") -> "Scheme":
        """This scheme, with the classes that only an earlier fit had."""
        return replace(self, classes=(earlier.classes if earlier else {}) | self.classes)


@dataclass
class Facts:
    """A lineage's small, changing state. The ledger stores each field as JSON."""

    method: str  # the one that last trained or unlearned; the files under state/ are its own
    start_digests: dict[str, str]  # of each tensor when the lineage began, to check what is declared public
    lineage: str = field(default_factory=lambda: secrets.token_hex(16))
    secret: str = field(default_factory=lambda: secrets.token_hex(32), repr=False)  # keys the request digests
    scheme: Scheme | None = None
    tracked: bool = True  # false once a fit read rows that have no ids, such as a bare stream's
    namings: list[str] = field(default_factory=list)  # the ways in which `ids=` has named rows
    stream_key: str | None = None  # the key that gave a Stream's samples their ids
    stream_varies: bool = False  # an epoch of a Stream may have had only some of its ids
    adopted: bool = False
    assumptions: list[str] = field(default_factory=list)  # these hold for every certificate of the lineage
    state: dict[str, Any] = field(default_factory=dict)  # the method's own
    checkpoint: str | None = None  # the clean checkpoint's file name
    checkpoint_weights: str | None = None  # the digest of its state dict
    callback: str | None = None  # tells apart seeded runs that end with equal weights
    eval_modules: list[str] | None = None  # those that `fit` kept in eval mode
    learnt_attributes: list[str] = field(default_factory=list)  # figures on the model that no request resets
    watched: bool = False  # the plain attributes were seen from the first step on
    attributes: list[str] = field(default_factory=list)  # those that training changed, whose first values are stored
    start_kept: bool = False  # initial.pt has the values of `start_digests`
    start_seen: bool = False  # those values had been trained already
    frozen: list[str] | None = None  # the parameters that were frozen at the start of every fit
    constants: list[str] = field(default_factory=list)  # the buffers that no training has written to
    marks: dict[str, list[str | None]] = field(default_factory=dict)  # digests of some retained rows, by position
    split_of: int | None = None  # the rows of the full set, if positions count in a wrapper around a split of it
    finders: dict[str, dict[str, Any]] = field(default_factory=dict)  # the settings of the tuners that have run
    steered: bool = True  # a metric may have chosen a checkpoint or the end of training
    later_assumptions: list[str] = field(default_factory=list)  # of the fits since the latest request
    training_seconds: float = 0.0
    logged_steps: int = 0
    obsolete: list[str] = field(default_factory=list)  # files that the latest request has yet to delete
    swept: bool = True  # false from a commit until its files are deleted


@dataclass
class History:
    """The facts, the ids and the latest certificate of a lineage. All ids are sorted."""

    facts: Facts
    trained: Ids = field(default_factory=lambda: NO_IDS)  # the union over all fits, forgotten ids included
    counts: Counts = field(default_factory=lambda: np.empty(0, np.int64))  # rows for each trained id
    forgotten: Ids = field(default_factory=lambda: NO_IDS)  # with the withdrawn ids that were never trained on
    pending: Ids = field(default_factory=lambda: NO_IDS)  # recorded, and under no certificate yet
    pending_request_id: str | None = None
    requests: int = 0  # the number of the latest request's certificate, which is `certificate`
    certificate: Certificate | None = None
    renewals: list[Certificate] = field(default_factory=list)  # those that `certify` has issued since

    @property
    def issued(self) -> int:
        """The number of certificates."""
        return self.requests + len(self.renewals)

    @property
    def latest(self) -> Certificate | None:
        """The end of the chain."""
        return self.renewals[-1] if self.renewals else self.certificate

    def was_trained_on(self, texts: Iterable[str]) -> list[bool]:
        """For each of some ids."""
        ids = np.array([text.encode(errors="surrogateescape") for text in texts], np.bytes_)
        return list(contains(self.trained, ids).tolist())

    def count_rows(self, ids: Ids) -> int:
        """How many trained rows have one of these distinct ids."""
        known = ids[contains(self.trained, ids)].astype(self.trained.dtype)
        return int(self.counts[np.searchsorted(self.trained, known)].sum())

    def digest_request(self, ids: Ids) -> str:
        """A digest of sorted ids. Without the ledger's secret, nobody can test a guess against it."""
        return hmac.new(bytes.fromhex(self.facts.secret), b"\0".join(ids.tolist()), "sha256").hexdigest()
