"""`Retrain` and `NoisyFinetune`, which need no preparation because they start over from an anchor."""
