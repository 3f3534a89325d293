"""Nothing is proved about the result."""

from collections.abc import Mapping
from typing import Any

KIND = "empirical"


def epsilon(parameters: Mapping[str, Any], delta: None) -> None:
    """There is no ε."""
