"""The certificate and the ledger. Nothing here imports torch."""

from collections.abc import Callable
from typing import Any

digest_model: Callable[[Any, str | None], str]  # what `Certificate.verify` needs of tensors, set by the root package
