"""`make gpu-check`: everything that needs a CUDA card, and a report of it."""
