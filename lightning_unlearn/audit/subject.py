"""What is audited, and one run of it: a new model, a `fit`, and a request, in a folder that is thrown away."""

import copy
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_unlearn._lightning.callbacks import training_copies
from lightning_unlearn._lightning.trainers import trainer_like
from lightning_unlearn._namespaces import either, from_lightning, is_old
from lightning_unlearn.audit.attacks import Floats, as_logits, margins
from lightning_unlearn.audit.rows import Places, Split
from lightning_unlearn.audit.weights import Weights
from lightning_unlearn.data.ids import IdSource
from lightning_unlearn.engine.method import Method
from lightning_unlearn.engine.trainer import Trainer
from lightning_unlearn.errors import UnlearningError, check_number
from lightning_unlearn.mechanisms.seeding import derive_seed, pinned_seeds
from lightning_unlearn.modules.batches import inputs_of, unpack_pair
from lightning_unlearn.records.certificate import Certificate

Predict = Callable[[LightningModule, Any], Tensor]
_QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "profiler": None}
_GLOBAL_SEED = "PL_GLOBAL_SEED"


@dataclass(frozen=True)
class Claimed:
    """An unlearning procedure that is no callback, with the guarantee to hold it to. No certificate is issued.

    Args:
        unlearn: Called as `unlearn(model, retain_loader, forget_loader)`. It changes the model or returns a new one.
        epsilon: With `delta`, the claim. 0 says that it is exact, and `None` claims nothing.
        name: For the report. By default the function's.
    """

    unlearn: Callable[[LightningModule, DataLoader[Any], DataLoader[Any]], LightningModule | None]
    epsilon: float | None = 0.0
    delta: float = 0.0
    name: str = ""

    def __post_init__(self) -> None:
        if not callable(self.unlearn):
            raise ValueError(f"`unlearn` must be a function of the model and two loaders, but got {self.unlearn!r}.")
        if self.epsilon is not None:
            check_number("epsilon", self.epsilon, allow_zero=True)
        check_number("delta", self.delta, allow_zero=True, below=1)
        object.__setattr__(self, "name", self.name or getattr(self.unlearn, "__name__", "A procedure"))


@dataclass(frozen=True)
class Seeds:
    """All of a run's randomness but its noise.

    Attributes:
        start: Of the global generators, for the model's construction.
        fit: The same for the fit. Those of the request follow from it, with the fresh seeds that the library draws.
        secret: Of the fresh seeds that the library draws during the fit.
    """

    start: int
    fit: int
    secret: int


@dataclass(frozen=True)
class Trace:
    """What is kept of a finished run. `claim` is its ε and δ, and the weights are from either side of its request."""

    seeds: Seeds
    claim: tuple[float | None, float]
    certificate: Certificate | None
    before: Weights
    after: Weights

    @property
    def parameters(self) -> Mapping[str, Any]:
        """Those of the certificate, if there is one."""
        return self.certificate.parameters if self.certificate else {}


@dataclass(frozen=True)
class Subject:
    """All that a run is made from. `done` is told of each finished run."""

    method: Method | Claimed
    factory: Callable[[], LightningModule]
    flags: Mapping[str, Any]
    val: Any
    predict: Predict | None
    split: Split
    seeds: np.random.Generator
    done: Callable[[], object]

    @contextmanager
    def trial(self, extra: Places, *, plain: bool = False, seeds: Seeds | None = None) -> Iterator["Trial"]:
        """A new model for the retained rows and the `extra` ones. A `plain` one trains without the method."""
        if seeds is None:
            start, fit = (int(self.seeds.integers(2**32)) for _ in range(2))
            seeds = Seeds(start, fit, derive_seed(fit, "secret"))
        reseed_globals(seeds.start)
        model = self.factory()
        reseed_globals(seeds.fit)  # a factory that fixes the seed would make every run the same
        with tempfile.TemporaryDirectory(prefix="audit-") as folder, pinned_seeds(seeds.secret):
            method = self.method if isinstance(self.method, Method) and not plain else None
            yield Trial(self, model, trial_trainer(method, None, self.flags, model, Path(folder)), extra, seeds)
        self.done()


def trial_trainer(
    method: Method | None, ids: IdSource, given_flags: Mapping[str, Any], model: LightningModule, folder: Path
) -> Trainer:
    """It trains as the user's does. Their logs, checkpoints and lineage belong to the real model, and stay out."""
    flags = {name: value for name, value in given_flags.items() if name not in ("logger", "callbacks", *_QUIET)}
    given = [*_listed(given_flags.get("callbacks")), *_listed(model.configure_callbacks())]
    vars(model)["configure_callbacks"] = list
    wanted = [callback for callback in given if not isinstance(callback, (Method, either(ProgressBar)))]
    callbacks = copy.deepcopy(training_copies([(callback, callback) for callback in wanted], folder))
    flags = {"devices": 1, **copy.deepcopy(flags), **_QUIET, "default_root_dir": folder}
    flags["enable_checkpointing"] = any(isinstance(callback, either(Checkpoint)) for callback in callbacks)
    if method is not None:
        method = copy.deepcopy(method)
        method.given_dirpath = method.dirpath = folder / "lineage"
        method.ids = ids
        callbacks.append(method)
    host = next(filter(is_old, [*model.modules(), *callbacks]), model)
    trainer = trainer_like(host, Trainer, callbacks=callbacks, logger=DummyLogger(), **flags)
    if trainer.world_size > 1:
        raise UnlearningError("An audit runs in one process. Leave `devices` and `num_nodes` out of `trainer`.")
    return trainer


@contextmanager
def own_seeds() -> Iterator[None]:
    """Give the caller's random state back after an audit, with the seed that `seed_everything` notes."""
    noted = os.environ.get(_GLOBAL_SEED)
    try:
        with isolate_rng():
            yield
    finally:
        os.environ.pop(_GLOBAL_SEED, None)
        os.environ.update({} if noted is None else {_GLOBAL_SEED: noted})


def reseed_globals(seed: int) -> None:
    """Seed the global generators for one run."""
    os.environ.pop(_GLOBAL_SEED, None)  # a request would go back to it, and be the same in every run
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _listed(callbacks: Sequence[Callback] | Callback | None) -> list[Callback]:
    return list(callbacks) if isinstance(callbacks, Sequence) else [callbacks] if callbacks else []


class Trial:
    """One model, from its construction to its request."""

    def __init__(self, subject: Subject, model: LightningModule, trainer: Trainer, extra: Places, seeds: Seeds) -> None:
        self.subject, self.split, self.model, self.trainer, self.extra = subject, subject.split, model, trainer, extra
        self.seeds = seeds
        self.certificate: Certificate | None = None
        self.seconds: list[float] = []  # of the fit, and of the request

    def fit(self) -> None:
        """Train as the user would."""
        loader = self.split.loader(np.union1d(self.split.retained, self.extra), training=True)
        started = time.perf_counter()
        self.trainer.fit(self.model, loader, self.subject.val)
        self.seconds.append(time.perf_counter() - started)

    def unlearn(self) -> Trace:
        """Forget the extra rows."""
        before, seed = Weights.of(self.model), derive_seed(self.seeds.fit, "request")
        reseed_globals(seed >> 32)  # where the fit left the generators may depend on its rows
        started = time.perf_counter()
        with pinned_seeds(seed):
            claim = self._request()
        self.seconds.append(time.perf_counter() - started)
        return Trace(self.seeds, claim, self.certificate, before, Weights.of(self.model))

    def _request(self) -> tuple[float | None, float]:
        method, split = self.subject.method, self.split
        if isinstance(method, Claimed):
            loaders = (split.loader(places, training=True) for places in (split.retained, self.extra))
            result = method.unlearn(self.model, *loaders)
            if not (result is None or isinstance(result, either(LightningModule))):
                raise UnlearningError(
                    f"{method.name} returned a {type(result).__name__}. It must return the unlearned LightningModule, "
                    "or change the model in place and return nothing."
                )
            self.model = self.model if result is None else result
            return method.epsilon, method.delta
        try:
            self.certificate = self.trainer.unlearn(self.extra.tolist())
        except UnlearningError as error:
            raise UnlearningError(
                f"{method.name} did not forget the audit's {len(self.extra):,} rows, a number that `forget` and "
                f"`canaries` set. {error}"
            ) from error
        return self.certificate.epsilon, self.certificate.delta or 0.0

    def margins(self, places: Places) -> Floats:
        """How sure the model is of each row's label, in the shape of `places`. It is the log odds."""
        return margins(*self._outputs(places.ravel())).reshape(places.shape)

    def accuracy(self, places: Places) -> float:
        """The share of these rows that the model gets right."""
        logits, labels = self._outputs(places)
        return float(np.mean(logits.argmax(1) == labels))

    def _outputs(self, places: Places) -> tuple[Floats, Places]:
        model, trainer, pool = self.model, self.trainer, self.split.pool
        predict, device, home = self.subject.predict or _predict, trainer.strategy.root_device, model.device
        modes = [(module, module.training) for module in model.modules()]
        model.to(device).eval()
        outputs, labels = [], []
        with torch.no_grad(), trainer.precision_plugin.forward_context():
            for batch in self.split.loader(places, training=False):
                labels.append(torch.as_tensor(batch[pool.label]).flatten().long())
                batch = model.on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
                batch = model.on_after_batch_transfer(model.transfer_batch_to_device(batch, device, 0), 0)
                result = predict(model, batch)
                if not isinstance(result, Tensor) or result.ndim not in (1, 2) or len(result) != len(labels[-1]):
                    raise UnlearningError(_NO_LOGITS)
                outputs.append(result.cpu().double())
        model.to(home)
        for module, mode in modes:
            module.training = mode
        logits, classes = as_logits(torch.cat(outputs).numpy()), torch.cat(labels).numpy()
        if classes.max() >= logits.shape[1]:
            raise UnlearningError(f"A row has the label {classes.max()}, but the model has {logits.shape[1]} classes.")
        return logits, classes


_NO_LOGITS = (
    "The audit needs a tensor with one line of logits for each row, which the model's `forward` does not give. Pass "
    "`predict=`, a function from the model and a batch to that tensor."
)


def _predict(model: LightningModule, batch: Any) -> Any:
    if from_lightning(type(model).forward):
        raise UnlearningError(_NO_LOGITS)
    return model(inputs_of(batch, getattr(model, "unpack", unpack_pair)))
