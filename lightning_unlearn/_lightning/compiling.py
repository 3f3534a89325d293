"""What `torch.compile` does to a module, whole or in part."""

from contextlib import AbstractContextManager
from typing import Any

from lightning.pytorch import Trainer
from torch import nn

from lightning_unlearn._lightning.shadows import shadowed
from lightning_unlearn.store.state import plain_name


def is_compiled(module: nn.Module) -> bool:
    """Whether it was wrapped, was compiled in place, or has a decorated `forward` or `training_step`."""
    methods = (getattr(module, name, None) for name in ("forward", "training_step"))
    traced = any(hasattr(m, "_torchdynamo_orig_callable") and not hasattr(m, "_torchdynamo_disable") for m in methods)
    return traced or hasattr(module, "_orig_mod") or module._compiled_call_impl is not None


def however_compiled(trainer: Trainer) -> AbstractContextManager[None]:
    """Let the Trainer load the weights of a model that had other parts compiled than its own, or none."""
    load = trainer.strategy.load_model_state_dict

    def load_renamed(checkpoint: dict[str, Any], **options: Any) -> None:
        own = {plain_name(name): name for name in trainer.lightning_module.state_dict()}
        state = checkpoint["state_dict"]
        for name in list(state):
            state[own.get(plain_name(name), name)] = state.pop(name)
        load(checkpoint, **options)

    return shadowed(trainer.strategy, load_model_state_dict=load_renamed)
