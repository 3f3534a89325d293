"""Tensors on disk, and their digests."""
