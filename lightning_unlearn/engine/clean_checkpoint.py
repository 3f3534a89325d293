"""A checkpoint that Lightning loads and resumes from, with nothing in it but the model."""

from collections.abc import Collection
from typing import Any

import lightning
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn

from lightning_unlearn._lightning.host import model_hyperparameters
from lightning_unlearn._namespaces import from_lightning
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import first_few
from lightning_unlearn.modules.linear_probe import LinearProbe
from lightning_unlearn.store import checkpoints
from lightning_unlearn.store.backbones import BACKBONE_FILE
from lightning_unlearn.store.checkpoints import STAMP, Stamp
from lightning_unlearn.store.frozen import frozen_digests, stow
from lightning_unlearn.store.holdings import layout_of, with_settings
from lightning_unlearn.store.hyperparameters import Objects
from lightning_unlearn.store.state import Digests, named_tensors, plain_name


class CleanCheckpoint:
    """Every rank builds it, since the module's hook may talk to the others. Rank 0 saves it."""

    def __init__(self, run: Run, digests: Digests, absent: Collection[str]) -> None:
        model, start = run.model, run.history.facts.start_digests
        state = model.state_dict()
        content: dict[str, Any] = {"epoch": 0, "global_step": 0, "pytorch-lightning_version": lightning.__version__}
        content |= {"state_dict": state.copy(), "callbacks": {}, "optimizer_states": [], "lr_schedulers": []}
        content |= model_hyperparameters(model)
        model.on_save_checkpoint(content)
        # The hook may leave out what never changes, such as a frozen base. It may not change what is certified.
        kept, skipped, tensors = content["state_dict"].keys(), set(absent), named_tensors(model)
        if kept <= state.keys():  # or it has renamed them
            left_out = {plain_name(name) for name in state.keys() - kept} & tensors.keys()
            skipped |= {n for n in left_out if not tensors[n].requires_grad and digests.each[n] == start.get(n)}
        for name in [name for name in state if plain_name(name) in skipped]:
            del state[name]

        stored = {name: tensor for name, tensor in tensors.items() if name in digests.each and name not in skipped}
        self.objects = Objects(model, stored, versions=(start, run.before.each, digests.each))
        pickled = self.objects.take(content.get(model.CHECKPOINT_HYPER_PARAMS_KEY, {}))
        dropped: list[str] = []
        self.content = dict(checkpoints.plain(content | {"state_dict": state}, dropped))
        served = tuple(f"{model.CHECKPOINT_HYPER_PARAMS_KEY}.{name}." for name in pickled)
        if dropped := [name for name in dropped if not f"{name}.".startswith(served)]:
            rank_zero_warn(
                f"The clean checkpoint leaves out {first_few(dropped)}, which may hold data or other weights, or "
                "cannot be stored. Pass such hyperparameters to `load_from_checkpoint` yourself."
            )
        Stamp(run.history.facts.lineage, run.number, str(run.lineage.folder)).mark(self.content, digests)
        self.content[STAMP]["buffers"] = {n: t.detach().cpu() for n, t in stored.items() if n not in digests.saved}
        self.run, self.frozen = run, frozen_digests(model, digests.each, start)
        self.layout = with_settings(layout_of(state, self.frozen), _settings(model))

    def save(self) -> None:
        """Write what can change. The frozen weights are written only if the folder lacks them."""
        content, lineage, key = self.content, self.run.lineage, self.run.model.CHECKPOINT_HYPER_PARAMS_KEY
        state = content["state_dict"] = stow(lineage, content["state_dict"], self.frozen)
        buffers = content[STAMP]["buffers"] = stow(lineage, content[STAMP]["buffers"], self.frozen)
        if key in content:
            content[key] = self.objects.beside(content[key], state, buffers)
        checkpoints.save(lineage.checkpoint(self.run.number), content)


def _settings(model: LightningModule) -> dict[str, float | None]:
    """What scales a probe's features is in no tensor. A subclass may save something else under that name."""
    if isinstance(model, LinearProbe) and model.hparams.get("feature_norm") == model.feature_norm:
        return {"feature_norm": model.feature_norm}
    return {}


def keep_frozen(run: Run, digests: Digests) -> None:
    """Store the frozen weights at the end of a fit, so that no request has to. Rank 0 calls this."""
    may_leave_out = not from_lightning(type(run.model).on_save_checkpoint)
    if not may_leave_out and not (run.lineage.state / BACKBONE_FILE).exists():
        frozen = frozen_digests(run.model, digests.each, run.history.facts.start_digests)
        stow(run.lineage, named_tensors(run.model), frozen)
