"""The certificate and the ledger. Nothing here imports torch."""
