"""An ensemble whose members are trained on separate shards of the data."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Self, cast
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import LightningModule
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from lightning_unlearn._lightning.bases import AnyModule, overrides
from lightning_unlearn._lightning.host import unwrap
from lightning_unlearn._namespaces import either
from lightning_unlearn.errors import UnlearningError, check_count, first_few
from lightning_unlearn.mechanisms.modes import evaluating
from lightning_unlearn.modules.batches import Output, Unpack, apply_model, inputs_of, unpack_pair
from lightning_unlearn.modules.class_axis import class_axis
from lightning_unlearn.store.checkpoints import Stamp, set_stamp
from lightning_unlearn.store.state import named_state, named_tensors

AGGREGATES = ("probabilities", "vote", "mean")
BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_AXES: WeakKeyDictionary[nn.Module, dict[int, int]] = WeakKeyDictionary()  # as an attribute, it would count as learnt


class ShardedModule(AnyModule):
    """One member for each shard, for `SISA` to train. Calling it aggregates their outputs.

    It logs the ensemble's `val_loss` and `test_loss`, and a classifier's `val_acc` and `test_acc`. For other metrics,
    subclass it and call `self(inputs)` in your own `validation_step`.

    Args:
        factory: Makes a new, untrained member at every call: a LightningModule with a `forward`.
        shards: The number of members.
        aggregate: `"probabilities"` averages the softmax over the classes, or the sigmoid of a single logit.
            `"vote"` gives each class's share of the votes. `"mean"` averages the outputs as they are, for regression.
            A function gets the outputs stacked along a new first dimension.
        class_dim: The dimension of a member's output that holds the classes. By default it is found from the member's
            last layer: 1 after a convolution, and the last one after a linear layer, as in (batch, tokens, classes).
        backbone: A public network that runs once, before the members. It is frozen, and must never have seen the
            rows. The members then take its features as inputs, and `(features, targets)` as batches.
        loss: From the aggregate and the targets to the loss that is logged. The default is the cross-entropy of the
            mean probabilities, or for `"mean"` and functions the squared error.
        unpack: From a batch to `(inputs, targets)`. A mapping of inputs is passed as keyword arguments, and a tuple as
            positional ones if `forward` requires several.
        output: From a member's result to a tensor; with a `backbone`, from the backbone's result.

    Attributes:
        members: The members, by shard.
        active: Which members had rows to train on. The others take no part in a prediction, unless there is none.
    """

    active: Tensor

    def __init__(
        self,
        factory: Callable[[], LightningModule],
        shards: int,
        *,
        aggregate: str | Callable[[Tensor], Tensor] = "probabilities",
        class_dim: int | None = None,
        backbone: nn.Module | None = None,
        loss: Callable[[Tensor, Any], Tensor] | None = None,
        unpack: Unpack | None = None,
        output: Output | None = None,
    ) -> None:
        super().__init__()
        if isinstance(factory, nn.Module) or not callable(factory):
            raise ValueError(
                "`factory` must make a new member at every call, as a class or `lambda: Member()` does, but got a "
                f"{type(factory).__name__}."
            )
        if not (callable(aggregate) or aggregate in AGGREGATES):
            raise ValueError(f"`aggregate` must be a function or one of {AGGREGATES}, but got {aggregate!r}.")
        if not (class_dim is None or (type(class_dim) is int and class_dim)):
            raise ValueError(f"`class_dim` must be a dimension other than the batch's, but got {class_dim!r}.")
        if not (backbone is None or isinstance(backbone, nn.Module)):
            raise ValueError(f"`backbone` must be a torch.nn.Module, but got {backbone!r}.")
        self.factory = factory
        self.shards = check_count("shards", shards)
        self.aggregate = aggregate
        self.class_dim = class_dim
        self.loss = loss
        self.unpack = unpack or unpack_pair
        self.output = output
        settings = {"shards": self.shards} | ({} if callable(aggregate) else {"aggregate": aggregate})
        settings |= {} if class_dim is None else {"class_dim": class_dim}
        self.save_hyperparameters(settings, logger=False)
        self.backbone = None if backbone is None else backbone.requires_grad_(False).eval()

        members = [_checked(factory()) for _ in range(max(self.shards, 2))]  # it takes two to see what they share
        self.shared = _in_common(members[0], members[1])
        if problem := _sharing_problem(members[0], self.shared):
            raise ValueError(problem)
        self.members = nn.ModuleList(members[: self.shards])
        self.register_buffer("active", torch.zeros(self.shards, dtype=torch.bool))
        for hook in BATCH_HOOKS:  # such as normalising on the device
            if overrides(hook, members[0]) and not overrides(hook, self):
                setattr(self, hook, getattr(members[0], hook))
        self.train()

    def new_member(self) -> LightningModule:
        """An untrained member, through which training cannot reach the others."""
        member = _checked(self.factory())
        if problem := _sharing_problem(member, _in_common(member, self)):
            raise UnlearningError(problem)
        for layer in set(member.modules()) & set(self.modules()):  # an `eval()` of the ensemble reached these too
            layer.training = True
        self._hold_shared(member)
        return member

    def size_lazy_layers(self, member: LightningModule, batch: Any) -> None:
        """Give a member's lazy layers their sizes, by a pass over zeros in the shape of a batch."""

        with torch.no_grad(), evaluating(member):
            features = self.features(_zeros_for(self, self.unpack(batch)[0]))
            _apply(member, _zeros_for(member, features), self.output if self.backbone is None else None)
        if left := [name for name, tensor in named_tensors(member).items() if nn.parameter.is_lazy(tensor)]:
            raise UnlearningError(
                f"`forward` does not reach the lazy {first_few(left)}. Give those layers their sizes."
            )

    def public_names(self) -> list[str]:
        """The tensors that never see the data: the backbone's, and the frozen ones that the members share."""
        shared = [f"members.{shard}.{name}" for shard in range(self.shards) for name in self.shared]
        return [name for name in named_state(self) if name.startswith("backbone.")] + shared

    def shared_parameters(self) -> set[str]:
        """The frozen parameters that the members share, by their names in a member."""
        tensors = named_tensors(self.members[0])
        return {name for name in self.shared if isinstance(tensors[name], nn.Parameter)}

    def fixed_names(self) -> list[str]:
        """The public tensors but for the members' shared buffers, which follow the factory if they are fitted again."""
        buffers = set(self.shared) - self.shared_parameters()
        names = self.public_names()
        return [name for name in names if name.startswith("backbone.") or name.split(".", 2)[2] not in buffers]

    def own_state(self, member: nn.Module) -> dict[str, Any]:
        """A member's parameters, buffers and extra state, less what the members share."""
        state = {name: value for name, value in named_state(member).items() if name not in self.shared}
        return {name: value.detach() if isinstance(value, Tensor) else value for name, value in state.items()}

    def reset_parameters(self) -> None:
        """Count no member as trained."""
        self.active.fill_(False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.backbone is not None:
            self.backbone.eval()
        for member in self.members:
            self._hold_shared(member)
        return self

    def features(self, inputs: Any) -> Any:
        """What the members take as inputs."""
        return inputs if self.backbone is None else _apply(self.backbone.eval(), inputs, self.output)

    def member_batch(self, batch: Any) -> Any:
        """What the members take as a training batch."""
        if self.backbone is None:
            return batch
        inputs, targets = self.unpack(batch)
        with torch.no_grad():
            return self.features(inputs), targets

    def member_outputs(self, inputs: Any) -> Tensor:
        """The outputs of the active members, stacked along a new first dimension."""
        features = self.features(inputs)
        output = self.output if self.backbone is None else None
        members = [member for member, active in zip(self.members, self.active.tolist(), strict=True) if active]
        # Each gets a copy, in case its first layer works in place.
        return torch.stack([_apply(member, _copy(features), output) for member in members or self.members])

    def forward(self, *inputs: Any, **named: Any) -> Tensor:
        if not inputs and named.keys() == {"inputs"}:
            inputs, named = (named["inputs"],), {}
        given = inputs[0] if len(inputs) == 1 and not named else _Arguments(inputs, named)
        outputs = self.member_outputs(given)
        return self._aggregate(outputs, self._class_axis(given, outputs))

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self._evaluate(batch, "val")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self._evaluate(batch, "test")

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self.forward(inputs_of(batch, self.unpack))

    def setup(self, stage: str) -> None:
        for member in self.members:
            member.trainer = self.trainer  # type: ignore[assignment]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        set_stamp(self, Stamp.of(checkpoint))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """Without `SISA`, as when `Retrain` takes over, every member trains on every batch."""
        batch, losses = self.member_batch(batch), []
        member: Any
        for member in self.members:
            member.log = _ignore
            try:
                result = member.training_step(batch, batch_idx)
            finally:
                del member.log
            losses.append(result["loss"] if isinstance(result, Mapping) else result)
        self.active.fill_(True)
        self.log("train_loss", torch.stack(losses).mean(), prog_bar=True)
        return torch.stack(losses).sum()

    def configure_optimizers(self) -> Any:
        """Without `SISA`: the first member's optimizer, whose groups take in the other members' parameters."""
        first: Any = self.members[0]
        first.trainer = self.trainer
        configured = optimizer = first.configure_optimizers()
        while isinstance(optimizer, Mapping | list | tuple):
            optimizer = optimizer["optimizer"] if isinstance(optimizer, Mapping) else optimizer[0]
        if not (first.automatic_optimization and isinstance(optimizer, Optimizer)):
            raise UnlearningError("Only the `SISA` callback can train members that optimise manually.")
        names = {parameter: name for name, parameter in first.named_parameters() if name not in self.shared}
        for group in optimizer.param_groups:
            own = [names[parameter] for parameter in group["params"] if parameter in names]
            group["params"] += [member.get_parameter(name) for member in list(self.members)[1:] for name in own]
        return configured

    def _hold_shared(self, member: nn.Module) -> None:
        """Keep the layers that the members share in eval mode, or BatchNorm would pass rows between shards."""
        for name in self.shared:
            layer = member.get_submodule(name.rpartition(".")[0])
            if next(layer.children(), None) is None:
                layer.training = False

    def _class_axis(self, inputs: Any, outputs: Tensor) -> int:
        """Of one member's output. It is looked for once, since that takes another pass."""
        if outputs.ndim <= 3 or self.aggregate not in ("probabilities", "vote"):
            return 1
        if self.class_dim is None and outputs.ndim not in (found := _AXES.setdefault(self, {})):
            member, output = self.members[0], self.output if self.backbone is None else None
            found[outputs.ndim] = class_axis(member, lambda: _apply(member, _copy(self.features(inputs)), output))
        return self.class_dim or _AXES[self][outputs.ndim]

    def _aggregate(self, outputs: Tensor, axis: int) -> Tensor:
        if axis != 1:
            return self._aggregate(_classes_first(outputs, axis), 1).movedim(1, axis)
        if callable(self.aggregate):
            return self.aggregate(outputs)
        if self.aggregate == "mean":
            return outputs.mean(0)
        if self.aggregate == "probabilities":
            return _probabilities(outputs)
        if _single_logit(outputs):
            return (outputs > 0).float().mean(0)
        return torch.zeros(outputs.shape, device=outputs.device).scatter_(2, outputs.argmax(2, True), 1.0).mean(0)

    def _evaluate(self, batch: Any, stage: str) -> Tensor:
        inputs, targets = self.unpack(batch)
        outputs = self.member_outputs(inputs)
        axis = self._class_axis(inputs, outputs)
        result = self._aggregate(outputs, axis)
        metrics = {}
        if self.aggregate in ("probabilities", "vote"):
            scores, labels = result, targets
            if axis != 1:
                outputs, scores = _classes_first(outputs, axis), result.movedim(axis, 1)
                labels = labels.movedim(axis, 1) if getattr(labels, "ndim", 0) == result.ndim else labels
            probabilities = _probabilities(outputs)
            if _single_logit(outputs):
                probabilities, scores = (
                    torch.stack([1 - p.flatten(), p.flatten()], 1) for p in (probabilities, result)
                )
                labels = targets.flatten().round().long()
            if isinstance(labels, Tensor) and not labels.is_floating_point():
                metrics[f"{stage}_acc"] = (scores.argmax(1) == labels)[labels >= 0].float().mean()
            logarithms = probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log()
            loss = self.loss(result, targets) if self.loss else functional.cross_entropy(logarithms, labels)
        elif self.loss is None and not (isinstance(targets, Tensor) and targets.numel() == result.numel()):
            raise UnlearningError(
                f"The default loss for this `aggregate` is the squared error, but the targets do not fit outputs of "
                f"shape {tuple(result.shape)}. Pass `loss=` to ShardedModule."
            )
        else:
            loss = self.loss(result, targets) if self.loss else (result - targets.reshape(result.shape)).square().mean()
        self.log_dict(metrics | {f"{stage}_loss": loss}, prog_bar=True, batch_size=len(result), sync_dist=True)
        return loss


class _Arguments(NamedTuple):
    """Those of a call with several inputs."""

    positional: tuple[Any, ...]
    named: dict[str, Any]


def _apply(module: nn.Module, inputs: Any, output: Output | None) -> Tensor:
    if type(inputs) in (tuple, list):
        parameters = inspect.signature(module.forward).parameters.values()
        if sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) > 1:
            inputs = _Arguments(tuple(inputs), {})
    if isinstance(inputs, _Arguments):
        return apply_model(cast(nn.Module, partial(module, *inputs.positional)), inputs.named, output)
    return apply_model(module, inputs, output)


def _zeros_for(module: LightningModule, values: Any) -> Any:
    def zeros(tensor: Tensor) -> Tensor:
        dtype: Any = module.dtype if tensor.is_floating_point() else tensor.dtype
        return torch.zeros(tensor.shape, dtype=dtype, device=module.device)

    return apply_to_collection(values, Tensor, zeros)


def _classes_first(outputs: Tensor, axis: int) -> Tensor:
    return outputs.movedim(axis + (axis > 0), 2)


def _single_logit(outputs: Tensor) -> bool:
    return outputs.ndim == 2 or outputs.shape[2] == 1


def _probabilities(outputs: Tensor) -> Tensor:
    outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    return (outputs.sigmoid() if _single_logit(outputs) else outputs.softmax(2)).mean(0)


def _copy(inputs: Any) -> Any:
    if isinstance(inputs, _Arguments):
        return _Arguments(tuple(map(_copy, inputs.positional)), inputs.named)
    return inputs.clone() if isinstance(inputs, Tensor) else inputs


def _ignore(*args: Any, **kwargs: Any) -> None:
    """Stands in for a member's `log`."""


def _checked(member: object) -> LightningModule:
    kind: type[LightningModule] = either(LightningModule)
    member = unwrap(member) if isinstance(getattr(member, "_orig_mod", None), kind) else member
    if not isinstance(member, kind):
        raise ValueError(
            f"`factory` must return a LightningModule, but returned a {type(member).__name__}. Wrap a plain network: "
            "`lambda: UnlearnableModule(Network())`."
        )
    if not overrides("forward", member):
        raise ValueError(f"{type(member).__name__} needs a `forward`, whose outputs the ensemble aggregates.")
    return member


def _in_common(member: nn.Module, other: nn.Module) -> list[str]:
    """The names of a member's tensors whose memory `other` holds too."""

    def memory(module: nn.Module) -> dict[str, tuple[torch.device, int]]:
        tensors = {
            name: tensor
            for name, tensor in named_tensors(module).items()
            if not nn.parameter.is_lazy(tensor) and tensor.numel()
        }
        return {
            name: (tensor.device, id(tensor) if tensor.is_sparse else tensor.untyped_storage().data_ptr())
            for name, tensor in tensors.items()
        }

    taken = set(memory(other).values())
    return [name for name, address in memory(member).items() if address in taken]


def _sharing_problem(member: nn.Module, shared: list[str]) -> str | None:
    tensors = named_tensors(member)
    if trainable := [name for name in shared if tensors[name].requires_grad]:
        return (
            f"The members share the trainable {first_few(trainable)}, so one shard's rows would reach the others. "
            "Build or copy every trainable layer inside `factory`, and pass a frozen network as `backbone=`."
        )
    return None
