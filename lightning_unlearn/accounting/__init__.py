"""Bounds and their calibration, in NumPy and SciPy only. docs/guarantees.md has the proofs."""

from lightning_unlearn.accounting.accountant import RenyiAccountant
from lightning_unlearn.accounting.iterations import GradientClipping
from lightning_unlearn.accounting.langevin import ConvexLangevin
from lightning_unlearn.accounting.sampled import SampledGaussian

__all__ = ["ConvexLangevin", "GradientClipping", "RenyiAccountant", "SampledGaussian"]
