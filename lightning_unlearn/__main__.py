"""`python -m lightning_unlearn`, for launchers such as `torchrun -m`."""

import sys

from lightning_unlearn.cli import main

if __name__ == "__main__":
    sys.exit(main())
