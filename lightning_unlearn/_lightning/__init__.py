"""Every use of a private Lightning name. Check this package against each new minor release of Lightning."""
