"""Chains of DP-SGD steps: `PrivateTraining`, and `Langevin` on a network."""
