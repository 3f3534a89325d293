"""Bounds and their calibration, in NumPy and SciPy only. docs/guarantees.md has the proofs."""

from lightning_unlearn.accounting.accountant import RenyiAccountant
from lightning_unlearn.accounting.iterations import GradientClipping

__all__ = ["GradientClipping", "RenyiAccountant"]
