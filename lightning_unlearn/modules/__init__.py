"""LightningModules that wrap a plain model."""
