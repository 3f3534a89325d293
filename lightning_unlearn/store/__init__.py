"""Tensors on disk, and their digests."""

import torch

from lightning_unlearn.store.frozen import whole_state
from lightning_unlearn.store.hyperparameters import with_objects

# Stored files call these two. Under `weights_only=True` the first reads only tensors, and the second does nothing.
torch.serialization.add_safe_globals([whole_state, with_objects])
