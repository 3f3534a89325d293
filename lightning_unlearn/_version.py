"""The release, which packaging and certificates read."""

__version__ = "0.2.0"
