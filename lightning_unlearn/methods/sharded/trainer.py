"""One stage of one member, in a Trainer of its own that knows no other rank and no other rows."""

import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.environments import LightningEnvironment  # type: ignore[attr-defined]
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException  # type: ignore[attr-defined]
from torch import nn
from torchmetrics import Metric

from lightning_unlearn._lightning.callbacks import reset_copies
from lightning_unlearn._lightning.inner import never_resuming, quiet, unused_precision
from lightning_unlearn._lightning.shadows import shadowed, without_hooks
from lightning_unlearn.data.rows import Rows
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.mechanisms.generators import reseeded
from lightning_unlearn.mechanisms.seeding import derive_seed, seeded
from lightning_unlearn.methods.sharded.batches import Reader, SeededBatches
from lightning_unlearn.methods.sharded.members import Members
from lightning_unlearn.methods.sharded.recipe import Budget, Schedule
from lightning_unlearn.methods.sharded.stages import Snapshot, Stage
from lightning_unlearn.modules.sharded import ShardedModule
from lightning_unlearn.store.state import combine, digest, digest_each, named_state, named_tensors, write_state

Log = Callable[[Mapping[str, float], int], None]


class StageTrainer:
    """Trains stages. Each starts from a member fresh from the factory, so that only a snapshot carries over."""

    def __init__(self, run: Run, model: ShardedModule, budget: Budget, seed: int) -> None:
        self.run, self.model, self.budget, self.seed = run, model, budget, seed
        run.trainer.precision_plugin.convert_module(model)  # a fit is about to, and the digests must not differ by it
        self.members = Members(run, model, seed)

    def train(
        self, stage: Stage, rows: Rows, schedule: Schedule, before: Snapshot | None, log: Log
    ) -> tuple[dict[str, Any], dict[str, Any], dict[str, bool]]:
        """Run a stage. Returns the weights, what the next stage carries on from, and the shared logs it wrote to."""
        member, public = self.members.new(stage.shard), self._public_digests
        seed = derive_seed(self.seed, "stage", stage.shard, stage.number)
        with seeded(derive_seed(seed, "callbacks"), self.run.device):
            callbacks = _callbacks(member)
        generators = self.members.generators(member, callbacks)
        batches = SeededBatches(rows, schedule.batch_size, schedule.batches_per_epoch, seed, generators)
        trainer = self._trainer(schedule, _Restore(before, self._shared()), _Forward(log))
        try:
            with self.members.watching(member) as written:
                with seeded(seed, self.run.device), reseeded([*generators, *Reader(rows).generators], seed):
                    self._fit(trainer, member, batches, callbacks)
                self._check_shared(member, public)
            moments = [optimizer.state_dict()["state"] for optimizer in trainer.optimizers]
            carried = {"moments": moments, "precision": trainer.precision_plugin.state_dict()}
            return self.model.own_state(member), carried, written
        except Exception as error:
            error.add_note(f"In stage {stage.number} of shard {stage.shard}, on {len(rows):,} rows.")
            if isinstance(error, MisconfigurationException | ValueError):
                error.add_note(
                    "SISA's stages do not validate, and schedulers restart in each: take their length from "
                    "`self.trainer.estimated_stepping_batches`."
                )
            raise
        finally:
            batches.close()
            self._release(trainer, member)

    def describe(self) -> tuple[dict[str, Any], str]:
        """What can be seen of the members' code, and the digest of a seeded start. No row is read."""
        member, inspector = self.members.new(0), _Inspect()
        start = combine(digest_each(self.model.own_state(member)))
        steps = 707 if self.budget.max_steps > 0 else -1  # a scheduler may take its length from that
        trainer = self._trainer(Schedule(self.budget.batch_size, 101, 7, steps, 0), inspector, DummyLogger())
        with seeded(0, self.run.device), reseeded(self.members.generators(member), 0), suppress(_Inspected):
            self._fit(trainer, member, _NoBatches(self.budget.batch_size), _callbacks(member))
        if late := sorted(named_state(member).keys() ^ named_state(self.model.members[0]).keys()):
            raise UnlearningError(
                f"The ensemble's members and a member in training differ in {first_few(late)}. Build every layer in "
                "the member's constructor, and make `factory` return the same kind of member at every call."
            )
        if any(isinstance(layer, nn.SyncBatchNorm) for layer in member.modules()):
            raise UnlearningError("A member trains on one rank, so it cannot use SyncBatchNorm. Use BatchNorm.")
        shapes = {name: list(tensor.shape) for name, tensor in member.named_parameters()}
        state = named_state(self.model)
        public = [name for name in self.model.public_names() if name.startswith(("backbone.", "members.0."))]
        digests, fixed = digest_each({name: state[name] for name in public}), set(self.model.fixed_names())
        seen = {
            "shapes": digest(sorted(shapes.values())),
            "precision": trainer.precision,
            **_settings("hparam", member.hparams),
            "backbone": combine({name: text for name, text in digests.items() if name in fixed}),
            "public": combine(digests),
            **inspector.seen,
        }
        self._release(trainer, member)
        return json.loads(json.dumps(seen)), start

    @cached_property
    def _public_digests(self) -> dict[str, str]:
        return digest_each(self._shared() | self._backbone())

    def _shared(self) -> dict[str, Any]:
        tensors = named_tensors(self.model.members[0])
        return {name: tensors[name] for name in self.model.shared}

    def _backbone(self) -> dict[str, Any]:
        return {name: value for name, value in named_state(self.model).items() if name.startswith("backbone.")}

    def _check_shared(self, member: LightningModule, before: dict[str, str]) -> None:
        tensors = named_tensors(member)
        now = digest_each({name: tensors[name] for name in self.model.shared} | self._backbone())
        if changed := [name for name in now if now[name] != before[name]]:
            raise UnlearningError(
                f"Training changed {first_few(changed)}, which the members share, so one shard's rows would reach the "
                "others. Load that network again, since it has now seen rows. Pass it as `backbone=`, and freeze "
                "whatever it updates in eval mode."
            )

    def _trainer(self, schedule: Schedule, callback: Callback, logger: DummyLogger) -> Trainer:
        outer, budget = self.run.trainer, self.budget
        with _quiet():
            return Trainer(
                strategy=_Strategy(self.run.device, self.model.member_batch),
                accelerator=outer.accelerator,
                devices=1 if self.run.device.index is None else [self.run.device.index],
                plugins=[unused_precision(outer), LightningEnvironment()],  # never SLURM's requeueing
                default_root_dir=self.run.lineage.scratch,
                max_epochs=schedule.max_epochs,
                max_steps=schedule.max_steps,
                accumulate_grad_batches=budget.accumulate_grad_batches,
                gradient_clip_val=budget.gradient_clip_val,
                gradient_clip_algorithm=budget.gradient_clip_algorithm,
                limit_val_batches=0,  # whatever a stage learned from validation rows could not be replayed away
                callbacks=[callback],
                logger=logger,
                log_every_n_steps=outer.log_every_n_steps,  # type: ignore[attr-defined]
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                enable_autolog_hparams=False,
            )

    def _fit(self, trainer: Trainer, member: LightningModule, batches: Any, callbacks: list[Callback]) -> None:
        data = getattr(self.run.trainer, "datamodule", None)  # for its batch-transfer hooks alone
        with ExitStack() as stack:
            stack.enter_context(_quiet())
            stack.enter_context(never_resuming(trainer))
            stack.enter_context(shadowed(member, configure_callbacks=lambda: callbacks))
            stack.enter_context(without_hooks(member, "prepare_data"))  # it would wait for ranks that are elsewhere
            if data is None:
                return trainer.fit(member, batches)
            stack.enter_context(
                without_hooks(data, "prepare_data", "setup", "teardown", "on_exception", "val_dataloader")
            )
            stack.enter_context(shadowed(data, train_dataloader=lambda: batches, trainer=trainer))
            return trainer.fit(member, datamodule=data)

    def _release(self, trainer: Trainer, member: LightningModule) -> None:
        """Free a stage's memory now. A Trainer is a cycle of references, which may wait long for the collector."""
        for optimizer in trainer.optimizers:
            optimizer.state.clear()
        for name, parameter in member.named_parameters():
            if name not in self.model.shared:
                parameter.grad, parameter.data = None, parameter.data.new_empty(0)


@contextmanager
def repeatable_kernels(device: torch.device, threads: int) -> Iterator[None]:
    """On the CPU, fix the number of threads and pick deterministic kernels. Elsewhere that is the user's choice."""
    settings: Any = torch.utils.deterministic
    old = torch.get_num_threads(), torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    try:
        if device.type == "cpu":
            torch.set_num_threads(threads)
            if not old[1]:  # the backward pass of indexing adds up in the order in which its threads arrive
                torch.set_deterministic_debug_mode("warn")
                settings.fill_uninitialized_memory = False
        yield
    finally:
        torch.set_num_threads(old[0])
        torch.set_deterministic_debug_mode(old[1])
        settings.fill_uninitialized_memory = old[2]


def kernels_repeat(device: torch.device) -> bool:
    """Whether the same stage gives the same bits twice on this device, within `repeatable_kernels`."""
    return device.type == "cpu" or (torch.get_deterministic_debug_mode() == 2 and not torch.backends.cudnn.benchmark)


def _callbacks(member: LightningModule) -> list[Callback]:
    """Copies of a member's own, which may be shared. Checkpoints leave files, and early stopping needs validation."""
    own: Any = member.configure_callbacks() or []
    listed = own if isinstance(own, list | tuple) else [own]
    return reset_copies([callback for callback in listed if not isinstance(callback, Checkpoint | EarlyStopping)])


class _Strategy(SingleDeviceStrategy):
    """Runs the shared backbone on each batch, once that is on the device."""

    def __init__(self, device: torch.device, prepare: Callable[[Any], Any]) -> None:
        super().__init__(device)
        self._prepare = prepare

    def training_step(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        with self.precision_plugin.train_step_context():
            batch = self._prepare(batch)
        return super().training_step(batch, *args, **kwargs)


class _Restore(Callback):
    """Loads the stage before, once the member has its precision, its device and its optimizers."""

    def __init__(self, before: Snapshot | None, shared: dict[str, Any]) -> None:
        self._before, self._shared = before, shared

    def on_fit_start(self, trainer: Trainer, member: LightningModule) -> None:
        for metric in member.modules():
            if isinstance(metric, Metric):  # it would wait for ranks that train other shards
                metric.distributed_available_fn = lambda: False
        write_state(member, self._shared)
        before, self._before = self._before, None
        if before is None:
            return
        write_state(member, before.weights)
        trainer.precision_plugin.load_state_dict(before.carried["precision"])
        for optimizer, moments in zip(trainer.optimizers, before.carried["moments"], strict=True):
            # The groups stay new, since they hold the learning rate of a scheduler that starts again.
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        before.weights, before.carried = {}, {}


class _Inspected(Exception):
    """Ends a fit before its first batch."""


class _Inspect(Callback):
    """Notes the settings of a member's optimizers and schedulers."""

    def __init__(self) -> None:
        self.seen: dict[str, Any] = {}

    def on_fit_start(self, trainer: Trainer, member: LightningModule) -> None:
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self.seen["optimizers"] = [type(item).__name__ for item in (*trainer.optimizers, *schedulers)]
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        for number, group in enumerate(groups):
            self.seen |= _settings(f"group.{number}", group)
        for number, scheduler in enumerate(schedulers):
            self.seen |= _settings(f"scheduler.{number}", vars(scheduler))
        raise _Inspected


class _NoBatches:
    """A loader of a fixed length, so that a description does not depend on the rows."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size, self.dataset = batch_size, range(len(self) * batch_size)

    def __len__(self) -> int:
        return 101

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class _Forward(DummyLogger):
    """Passes on what a member logs. Images, text and the like are dropped."""

    def __init__(self, log: Log) -> None:
        super().__init__()
        self._log = log

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._log(metrics, step or 0)


def _settings(prefix: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The public settings that are numbers, `None`, or an optimizer's or scheduler's text."""

    def comparable(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return bool(value) and all(map(comparable, value))
        if isinstance(value, str):
            return prefix != "hparam"
        return value is None or (isinstance(value, int | float) and value == value)

    found: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            found |= _settings(prefix, {f"{name}.{key}": part for key, part in value.items()})
        elif name[0] != "_" and comparable(value):
            found[f"{prefix}.{name}"] = value
    return found


@contextmanager
def _quiet() -> Iterator[None]:
    """Drop the notices that Lightning would repeat for every stage."""
    with quiet():
        warnings.filterwarnings("ignore", ".*(LeafSpec|available but not used|have no `val)")
        yield
