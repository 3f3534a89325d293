"""One stage of one member, in a Trainer of its own that knows no other rank and no other rows."""

import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.environments import LightningEnvironment  # type: ignore[attr-defined]
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException  # type: ignore[attr-defined]
from torch import nn
from torch.utils.data import Subset
from torchmetrics import Metric

from lightning_unlearn._lightning.callbacks import reset_copies
from lightning_unlearn._lightning.inner import MutedLogger, never_resuming, quiet, unused_precision
from lightning_unlearn._lightning.shadows import shadowed, without_hooks
from lightning_unlearn._lightning.trainers import trainer_like
from lightning_unlearn._namespaces import either
from lightning_unlearn.data.rows import Rows
from lightning_unlearn.engine.checks import refuse_mixed
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.mechanisms.generators import reseeded
from lightning_unlearn.mechanisms.seeding import derive_seed, seeded
from lightning_unlearn.methods.sharded.batches import NoBatches, Reader, SeededBatches
from lightning_unlearn.methods.sharded.course import CourseTrainer
from lightning_unlearn.methods.sharded.members import Members
from lightning_unlearn.methods.sharded.recipe import Budget, Schedule
from lightning_unlearn.methods.sharded.stages import Snapshot, Stage
from lightning_unlearn.store.state import digest, write_state

Log = Callable[[Mapping[str, float], int], None]


class StageTrainer:
    """Trains stages, each on a member at its start, so that only a snapshot carries over."""

    def __init__(self, members: Members, budget: Budget) -> None:
        self.members, self.run, self.budget = members, members.run, budget

    def train(
        self, stage: Stage, rows: Rows, schedule: Schedule, before: Snapshot | None, log: Log
    ) -> tuple[dict[str, Any], dict[str, Any], dict[str, bool]]:
        """Run a stage. Returns the weights, what the next stage carries on from, and the shared logs it wrote to."""
        seed = derive_seed(self.members.seed, "stage", stage.shard, stage.number)
        trainer = self._trainer(
            schedule, [*self.members.callbacks(), _Restore(before)], _Forward(log, self.run.lineage.scratch)
        )
        try:
            with self.members.watched(stage.shard) as (member, written):
                with seeded(derive_seed(seed, "callbacks"), self.run.device):
                    callbacks = _callbacks(member)
                generators = self.members.generators(member, callbacks)
                with (
                    closing(SeededBatches(rows, schedule, seed, generators)) as batches,
                    seeded(seed, self.run.device),
                    reseeded([*generators, *Reader(rows).generators], seed),
                ):
                    self._fit(trainer, member, batches, callbacks)
                moments = [optimizer.state_dict()["state"] for optimizer in trainer.optimizers]
                carried = {"moments": moments, "precision": trainer.precision_plugin.state_dict()}
                weights = self.members.trained_state(stage.shard, member)
            return weights, carried, written
        except Exception as error:
            error.add_note(f"In stage {stage.number} of shard {stage.shard}, on {len(rows):,} rows.")
            if isinstance(error, (either(MisconfigurationException), ValueError)):
                error.add_note(
                    f"{self.members.name}'s stages do not validate, and make their schedulers anew: take their "
                    "length from `self.trainer.estimated_stepping_batches`."
                )
            if isinstance(error, AttributeError) and isinstance(error.obj, Subset):
                error.add_note(
                    "A stage's data set is a Subset of its own rows, since a figure of all rows would outlive their "
                    "deletion. Give the module such a figure as an argument, from public knowledge."
                )
            raise
        finally:
            for optimizer in trainer.optimizers:  # now, since a Trainer may wait long for the collector
                optimizer.state.clear()

    def describe(self) -> dict[str, Any]:
        """What can be seen of the members' code. No row is read."""
        inspector = _Inspect()
        steps = 707 if self.budget.max_steps > 0 else -1  # a scheduler may take its length from that
        trainer = self._trainer(Schedule(self.budget.batch_size, 101, 7, steps, 0), [inspector], DummyLogger())
        with self.members.lend(0) as member:
            with seeded(0, self.run.device), reseeded(self.members.generators(member), 0), suppress(_Inspected):
                self._fit(trainer, member, NoBatches(self.budget.batch_size, 101), _callbacks(member))
            parts = self.members.describe(member)
            if any(isinstance(layer, nn.SyncBatchNorm) for layer in member.modules()):
                raise UnlearningError("A member trains on one rank, so it cannot use SyncBatchNorm. Use BatchNorm.")
            shapes = digest(sorted(list(tensor.shape) for tensor in member.parameters()))
            seen = {"shapes": shapes, "precision": trainer.precision, **_settings("hparam", member.hparams)}
        described: dict[str, Any] = json.loads(json.dumps(seen | parts | inspector.seen))
        return described

    def _trainer(self, schedule: Schedule, callbacks: list[Callback], logger: DummyLogger) -> CourseTrainer:
        outer, budget = self.run.trainer, self.budget
        with _quiet():
            trainer = trainer_like(
                outer,
                CourseTrainer,
                strategy=_Strategy(self.run.device, self.members.batch),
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
                callbacks=callbacks,
                logger=logger,
                log_every_n_steps=outer.log_every_n_steps,  # type: ignore[attr-defined]
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                enable_autolog_hparams=False,
            )
        trainer.schedule = schedule
        return trainer

    def _fit(self, trainer: CourseTrainer, member: LightningModule, batches: Any, callbacks: list[Callback]) -> None:
        data = getattr(self.run.trainer, "datamodule", None)  # for its batch-transfer hooks alone
        refuse_mixed(trainer, member)
        member.trainer = trainer  # from which a module of ours takes its namespace
        loader = trainer.follow(member, batches)
        with ExitStack() as stack:
            stack.enter_context(_quiet())
            stack.enter_context(never_resuming(trainer))
            stack.enter_context(shadowed(member, configure_callbacks=lambda: callbacks, train_dataloader=loader))
            stack.enter_context(without_hooks(member, "prepare_data"))  # it would wait for ranks that are elsewhere
            if data is not None:
                hooks = ("prepare_data", "setup", "teardown", "on_exception", "val_dataloader")
                stack.enter_context(without_hooks(data, *hooks))
                stack.enter_context(shadowed(data, train_dataloader=loader, trainer=trainer))
            trainer.fit(member, datamodule=data)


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
    return reset_copies([c for c in listed if not isinstance(c, either(Checkpoint, EarlyStopping))])


class _Strategy(SingleDeviceStrategy):
    """Runs any shared backbone on each batch, once that is on the device."""

    def __init__(self, device: torch.device, prepare: Callable[[Any], Any]) -> None:
        super().__init__(device)
        self._prepare = prepare

    def training_step(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        with self.precision_plugin.train_step_context():
            batch = self._prepare(batch)
        return super().training_step(batch, *args, **kwargs)


class _Restore(Callback):
    """Loads the stage before, once the member has its precision, its device and its optimizers."""

    def __init__(self, before: Snapshot | None) -> None:
        self._before = before

    def on_fit_start(self, trainer: Trainer, member: LightningModule) -> None:
        for metric in member.modules():
            if isinstance(metric, Metric):  # it would wait for ranks that train other shards
                metric.distributed_available_fn = lambda: False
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


class _Forward(MutedLogger):
    """Passes on what a member logs. Images, text and the like are dropped."""

    def __init__(self, log: Log, root: Path) -> None:
        super().__init__(root)
        root.mkdir(exist_ok=True)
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
