"""The audit of a language model: secrets in one person's text, and their exposure (Carlini et al., 2019)."""

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset

from lightning_unlearn._lightning.inner import quiet
from lightning_unlearn._lightning.shadows import ignore, shadowed
from lightning_unlearn.audit.bounds import rank_bound
from lightning_unlearn.audit.plan import check_factory, check_subject
from lightning_unlearn.audit.subject import own_seeds, reseed_globals, trial_trainer
from lightning_unlearn.data.rows import Rows, why_opaque
from lightning_unlearn.engine.method import Method
from lightning_unlearn.engine.trainer import Trainer
from lightning_unlearn.errors import UnlearningError, check_count, check_number
from lightning_unlearn.mechanisms.modes import evaluating
from lightning_unlearn.records.certificate import Certificate

Loss = Callable[[LightningModule, Any], Tensor]
_DIGITS = 6


@dataclass(frozen=True)
class Exposure:
    """How one model ranks each planted secret among its candidates, the likeliest first.

    Attributes:
        bits: The mean of log₂(candidates/rank). A model that never saw them has about 1.4.
        bound: The lower bound on ε that these ranks give.
    """

    ranks: list[int]
    bits: float
    bound: float


@dataclass(frozen=True)
class ExposureReport:
    """The secrets' exposure `before` and `after` the request, and in a model that had them `unseen`.

    Attributes:
        copies: Of each secret, in the round that is reported.
    """

    certificate: Certificate
    candidates: int
    copies: int
    before: Exposure
    after: Exposure
    unseen: Exposure

    @property
    def verdict(self) -> str:
        """As for `audit`. It is "inconclusive" if the secrets were not exposed before the request either."""
        epsilon = self.certificate.epsilon
        if epsilon is None:
            return "no claim"
        if self.after.bound > epsilon:
            return "refuted"
        return "not refuted" if self.before.bound > epsilon else "inconclusive"

    def to_json(self) -> str:
        """All of it. It names no row."""
        return json.dumps({"verdict": self.verdict, **asdict(self)}, indent=2, allow_nan=False)

    def __str__(self) -> str:
        models = {"Before the request": self.before, "After the request": self.after, "Never saw them": self.unseen}
        lines = [f"{name:20}{each.bits:5.2f} bits, ε ≥ {each.bound:.1f}" for name, each in models.items()]
        heading = (
            f"{self.certificate.method}: {self.verdict}. Exposure of {len(self.before.ranks)} secrets, in "
            f"{self.copies} rows each, of {np.log2(self.candidates):.3g} bits at most:"
        )
        return "\n".join([heading, *lines])


def audit_exposure(
    method: Method,
    model: Callable[[], LightningModule],
    train: Any,
    encode: Callable[[str], Any],
    *,
    trainer: Mapping[str, Any],
    template: str = "My account number is {}.",
    secrets: int = 8,
    candidates: int = 64,
    copies: Sequence[int] = (4, 16, 64),
    loss: Loss | None = None,
    alpha: float = 0.05,
    seed: int | None = None,
) -> ExposureReport:
    """Add a person whose rows are secrets, train, forget that person, and see whether the model still knows them.

    Args:
        method: An unlearning callback, of which every run gets a copy. Its `ids` name the people in `train`.
        model: Makes a new, untrained LightningModule.
        train: The training loader.
        encode: From a text to a row like those of `train.dataset`.
        trainer: The Trainer's arguments, such as `{"max_epochs": 3}`.
        template: A secret's text, with `{}` for its six digits.
        secrets: How many are planted. Each is drawn from `candidates` of its own, and ranked among them.
        copies: The rows of each secret, by round. The rounds end once a model exposes them before the request.
        loss: From the model and a batch to each row's loss. By default `training_step`, on one row at a time.
        alpha: The most often that the verdict refutes a true claim.
        seed: Of the secrets and the models' starts. By default a new one.
    """
    if not isinstance(method, Method):
        raise ValueError(f"`method` must be an unlearning callback, but got {method!r}.")
    check_subject(method, model, trainer)
    if not (isinstance(template, str) and "{}" in template):
        raise ValueError(f"`template` must be text with `{{}}` for the digits, but got {template!r}.")
    if not (callable(encode) and (loss is None or callable(loss))):
        raise ValueError("`encode` must be a function of a text, and `loss` one of the model and a batch.")
    if not (isinstance(copies, Sequence) and copies):
        raise ValueError(f"`copies` must list the rows of a secret in each round, as (4, 16) does, but got {copies!r}.")
    rounds = [check_count("copies", count) for count in copies]
    shape = check_count("secrets", secrets), check_count("candidates", candidates, least=2)
    if shape[0] * shape[1] > 10**_DIGITS:
        raise ValueError(f"`secrets` times `candidates` must be at most {10**_DIGITS:,}.")
    share = check_number("alpha", alpha, below=1) / len(rounds)  # the choice of the last round looks at its secrets
    if problem := why_opaque(train) or (train.batch_sampler is None and "it has no `batch_size`"):
        raise UnlearningError(f"Secrets cannot be planted in `train`, because {problem}.")
    draw = np.random.default_rng(None if seed is None else check_count("seed", seed, least=0))
    runs = _Runs(method, model, Rows.of(train, method.ids), trainer, loss, draw)

    with own_seeds(), quiet():
        check_factory(model)
        for number, count in enumerate(rounds, 1):
            # The candidates are drawn alike, so the first of each line is as good as one that is picked at random.
            lines = draw.choice(10**_DIGITS, shape, replace=False).tolist()
            texts = [[encode(template.replace("{}", f"{digits:0{_DIGITS}}")) for digits in line] for line in lines]
            with runs.fitted([line[0] for line in texts] * count) as fitted:
                before = runs.ranks(fitted, texts)
                certificate = fitted.unlearn([runs.person])
                exposed = _exposure(before, shape[1], share, certificate).bound > (certificate.epsilon or 0)
                if exposed or number == len(rounds):
                    after = runs.ranks(fitted, texts)
                    break
        with runs.fitted([]) as fitted:
            unseen = runs.ranks(fitted, texts)
    found = (_exposure(ranks, shape[1], share, certificate) for ranks in (before, after, unseen))
    return ExposureReport(certificate, shape[1], count, *found)


class _Runs:
    """Trainings from one start, on the user's rows and some more of one new person."""

    def __init__(
        self,
        method: Method,
        factory: Callable[[], LightningModule],
        rows: Rows,
        flags: Mapping[str, Any],
        loss: Loss | None,
        draw: np.random.Generator,
    ) -> None:
        self._method, self._factory, self._rows, self._flags, self._loss = method, factory, rows, flags, loss
        self._seed, self._ties = int(draw.integers(2**32)), int(draw.integers(2**32))
        self.person = f"secrets-{draw.integers(2**63)}"

    @contextmanager
    def fitted(self, planted: list[Any]) -> Iterator[Trainer]:
        rows, source = self._rows, self._rows.source
        ids = [text.decode(errors="surrogateescape") for text in rows.ids.tolist()] + [self.person] * len(planted)
        parts: list[Any] = [rows.dataset, planted]
        options: dict[str, Any] = {"collate_fn": source.collate_fn, "num_workers": source.num_workers}
        loader: DataLoader[Any] = DataLoader(_Joined(ConcatDataset(parts)), rows.batch_size, shuffle=True, **options)
        reseed_globals(self._seed)
        model = self._factory()
        with tempfile.TemporaryDirectory(prefix="audit-") as folder:
            trainer = trial_trainer(self._method, ids, self._flags, model, Path(folder))
            trainer.fit(model, loader)
            yield trainer

    def ranks(self, trainer: Trainer, texts: list[list[Any]]) -> list[int]:
        """Of the first row of each line. Ties are broken at random, or a model that is indifferent would expose all."""
        losses = self._losses(trainer, [row for line in texts for row in line]).reshape(len(texts), -1)
        lots = np.random.default_rng(self._ties).random(losses.shape)
        ahead = (losses < losses[:, :1]) | ((losses == losses[:, :1]) & (lots < lots[:, :1]))
        ranks: list[int] = (1 + ahead.sum(1)).tolist()
        return ranks

    def _losses(self, trainer: Trainer, rows: list[Any]) -> NDArray[np.float64]:
        model, device, plugin = trainer.lightning_module, trainer.strategy.root_device, trainer.precision_plugin
        # A row's place in its batch may change its rounding, so the secrets must not always come first.
        order = np.random.default_rng(self._ties).permutation(len(rows))
        size, losses = (self._rows.batch_size or 1) if self._loss else 1, np.empty(len(rows))
        home = model.device
        with (
            torch.no_grad(),
            evaluating(model.to(device)),
            plugin.forward_context(),
            shadowed(model, log=ignore, log_dict=ignore),
        ):
            for places in np.split(order, range(size, len(rows), size)):
                batch = plugin.convert_input(self._rows.source.collate_fn([rows[place] for place in places]))
                batch = model.transfer_batch_to_device(model.on_before_batch_transfer(batch, 0), device, 0)
                result = (self._loss or _step_loss)(model, model.on_after_batch_transfer(batch, 0))
                if not (isinstance(result, Tensor) and result.numel() == len(places) and result.isfinite().all()):
                    raise UnlearningError(
                        "The audit needs one finite loss for each row. Pass `loss=`, a function from the model and a "
                        "batch to those."
                    )
                losses[places] = result.flatten().tolist()
        model.to(home)
        return losses


class _Joined(Dataset[Any]):
    """One root data set, so that one list of ids covers the user's rows and the planted ones."""

    def __init__(self, rows: ConcatDataset[Any]) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._rows[index]


def _step_loss(model: LightningModule, batch: Any) -> Any:
    result = model.training_step(batch, 0) if model.automatic_optimization else None
    return result.get("loss") if isinstance(result, Mapping) else result


def _exposure(ranks: list[int], candidates: int, alpha: float, certificate: Certificate) -> Exposure:
    bits = float(np.log2(candidates / np.array(ranks)).mean())
    return Exposure(ranks, bits, rank_bound(ranks, candidates, alpha=alpha, delta=certificate.delta or 0.0))
