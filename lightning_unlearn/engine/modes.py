"""The train and eval modes of a request's steps."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from lightning_unlearn.engine.run import Run
from lightning_unlearn.store.state import named_modules, named_tensors


@contextmanager
def training_mode(run: Run, public: Collection[str]) -> Iterator[None]:
    """The modes that `fit` trained in, with the public tensors held still."""
    modules, tensors = named_modules(run.model), named_tensors(run.model)
    still = {name.rpartition(".")[0] for name in public}
    in_eval = set(run.history.facts.eval_modules or ())
    if run.history.facts.eval_modules is None and run.model.training:  # adopted: the module's own choice stands
        in_eval = {name for name, module in modules.items() if not module.training}
    modes = {name: module.training for name, module in modules.items()}
    unfrozen = [tensors[name] for name in public if name in tensors and tensors[name].requires_grad]
    for name, module in modules.items():
        module.training = name not in in_eval and not (name in still and getattr(module, "track_running_stats", False))
    for tensor in unfrozen:
        tensor.requires_grad_(False)
    try:
        yield
    finally:
        for name, module in named_modules(run.model).items():
            module.training = modes.get(name, module.training)
        for tensor in unfrozen:
            tensor.requires_grad_(True)
