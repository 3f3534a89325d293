"""The record of one deletion, made to be handed out."""

import hashlib
import json
import os
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from lightning_unlearn import records
from lightning_unlearn.errors import UnlearningError, printable
from lightning_unlearn.records.fields import check_forms, check_types, without_repeats
from lightning_unlearn.records.files import atomic_write
from lightning_unlearn.records.statement import FORMAT_VERSION, Statement

if TYPE_CHECKING:
    from torch.nn import Module


@dataclass(frozen=True, kw_only=True)
class Certificate(Statement):
    """A `Statement` of one deletion, which can be saved, loaded and verified."""

    @property
    def digest(self) -> str:
        """A digest of every field, which the next certificate carries as `previous`."""
        return hashlib.sha256(json.dumps(vars(self), sort_keys=True).encode()).hexdigest()

    def renews(self, deletion: "Certificate") -> bool:
        """Whether it makes the very claim of that certificate, for later weights."""
        added = {"descends_from": deletion.digest, "retained_at_deletion": deletion.num_retained}
        claims = {(c.method, c.kind, c.epsilon, c.delta, c.num_forgotten) for c in (self, deletion)}
        same = len(claims) == 1 and self.parameters == {**deletion.parameters, **added}
        return same and set(deletion.assumptions) <= set(self.assumptions)

    def to_json(self) -> str:
        """The text that `save` writes."""
        return json.dumps(vars(self), indent=2, allow_nan=False) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `to_json` wrote."""
        try:
            fields = json.loads(text, object_pairs_hook=without_repeats)
            if fields["format_version"] != FORMAT_VERSION:
                raise UnlearningError(
                    f"This certificate has format {fields['format_version']!r}, and this release reads format "
                    f"{FORMAT_VERSION}. Upgrade lightning_unlearn."
                )
            lists = {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
            certificate = cls(**fields | lists)
            check_types(vars(certificate))
            json.dumps(fields, allow_nan=False)  # NaN and infinity are not JSON, though Python reads them
            return certificate
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise UnlearningError(f"This is not a whole certificate: {type(error).__name__}: {error}") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the certificate as JSON."""
        with atomic_write(Path(path)) as file:
            file.write(self.to_json().encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a certificate that `save` wrote."""
        try:
            return cls.from_json(Path(path).read_bytes())
        except (OSError, UnlearningError) as error:
            raise UnlearningError(f"Cannot read the certificate {path}. {error}") from error

    def verify(self, model: "Module | str | os.PathLike[str] | None" = None) -> None:
        """Recompute ε, cross-check the fields, and compare the digest of `model`, a module or a checkpoint's path.

        This shows that the claim is consistent, not that the run took place.

        Raises:
            UnlearningError: on any mismatch.
        """
        from lightning_unlearn.records.claims import check_claim  # with SciPy, for which the queue has no time

        try:
            check_types(vars(self))
            check_forms(vars(self))
            check_claim(self)
            json.dumps(vars(self), allow_nan=False)
        except KeyError as error:
            raise UnlearningError(f"The certificate's parameters lack {error}.") from error
        except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
            raise UnlearningError(f"The certificate is not consistent. {error}") from error
        if (
            model is not None
            and records.digest_model(model, self.versions.get("checkpoint_layout")) != self.model_digest
        ):
            raise UnlearningError(
                "The model's digest differs from the certificate's. This is another model, or it was trained, "
                "cast or edited after the certificate was issued."
            )

    def __str__(self) -> str:
        guarantee = f", ε = {self.epsilon:.6g}, δ = {self.delta:g}" if self.epsilon is not None and self.delta else ""
        retained = "an unknown number" if self.num_retained is None else f"{self.num_retained:,}"
        parameters = (f"{k}={v:.6g}" if isinstance(v, float) else f"{k}={v}" for k, v in self.parameters.items())
        rows = f"{self.num_forgotten:,} forgotten, {retained} retained"
        title = f"{self.method} certificate: {self.kind}{guarantee}"
        if not self.forgets_rows:
            earlier = f"; {self.num_forgotten:,} under earlier certificates" if self.num_forgotten else ""
            rows, title = f"none forgotten by this request{earlier}", f"{self.method} record: {self.kind}"
        elif self.descends_from:
            title += ", for a later model"
        entries = [
            ("issued", self.created + (f" for request {self.request_id!r}" if self.request_id else "")),
            ("rows", rows),
            ("reference", self.reference),
            ("parameters", ", ".join(parameters)),
            ("model", self.model_digest),
            *(("assumes", sentence) for sentence in self.assumptions),
            *(("leftover", path) for path in self.leftovers),
        ]
        lines = (
            textwrap.fill(str(text), 110, initial_indent=f"  {label:<12}", subsequent_indent=" " * 14)
            for label, text in entries
        )
        return printable("\n".join([title, *lines]))
