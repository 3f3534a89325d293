"""Every use of a private Lightning name."""
