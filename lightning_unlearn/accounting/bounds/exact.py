"""The result is that of training on the retained rows."""

from collections.abc import Mapping
from typing import Any

KIND = "exact"


def epsilon(parameters: Mapping[str, Any], delta: float) -> float:
    """Two runs with one distribution cannot be told apart at all."""
    return 0.0
