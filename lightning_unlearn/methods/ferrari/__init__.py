"""`Ferrari`, which removes a feature and forgets no row."""

from lightning_unlearn.methods.ferrari.method import Ferrari

__all__ = ["Ferrari"]
