"""Noise, clipping and solvers, in plain torch."""
