"""Certified machine unlearning for PyTorch Lightning."""
