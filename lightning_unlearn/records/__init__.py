"""The certificate and the ledger. Nothing here imports torch."""

from collections.abc import Callable
from typing import Any

digest_model: Callable[[Any], str]  # what `Certificate.verify` needs of tensors; the root package supplies it
