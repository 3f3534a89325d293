"""A whole audit: its checks, its runs in order, and its progress."""

import secrets
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule
from torch import nn
from tqdm.auto import tqdm

from lightning_unlearn._lightning.inner import quiet
from lightning_unlearn._namespaces import either
from lightning_unlearn.audit import games, noise
from lightning_unlearn.audit.comparison import compare
from lightning_unlearn.audit.report import Report
from lightning_unlearn.audit.rows import split_rows
from lightning_unlearn.audit.subject import Claimed, Predict, Subject, own_seeds
from lightning_unlearn.engine.method import Method
from lightning_unlearn.errors import UnlearningError, check_count, check_number
from lightning_unlearn.records.files import now
from lightning_unlearn.store.state import named_tensors

_NOISE_SHARE = 0.1  # of the one-run game's α


def audit(
    method: Method | Claimed,
    model: Callable[[], LightningModule],
    train: Any,
    test: Any,
    *,
    trainer: Mapping[str, Any],
    val: Any = None,
    forget: int | Sequence[int] | None = None,
    canaries: int = 100,
    shadows: int = 4,
    runs: int = 0,
    reference: games.Reference = "decoy",
    alpha: float = 0.05,
    seed: int | None = None,
    label: int | str = 1,
    predict: Predict | None = None,
    title: str = "",
    progress: bool = True,
) -> Report:
    """Train classifiers, make them forget, and attack them. No model, folder or random state of the user's is changed.

    Args:
        method: An unlearning callback, of which every run gets a copy, or a `Claimed` function.
        model: Makes a new, untrained LightningModule.
        train: The training loader.
        test: A loader or data set of unseen rows. The canaries are mislabelled copies of some.
        trainer: The Trainer's arguments, such as `{"max_epochs": 30}`.
        val: A validation loader, if training needs one.
        forget: The rows that the comparison forgets: indices into `train.dataset`, or how many to draw. By default
            as many as `canaries`.
        canaries: The pairs of canaries, and so the rows that each game forgets.
        shadows: The shadow models of the likelihood-ratio attack: 0, or an even number from 4.
        runs: N of the many-run audit, which takes about 2.5 N trainings. 0 leaves it out.
        reference: Its other side. "decoy" forgets other canaries, which is valid for every method. "fit" trains on
            the retained rows, and a function does so as `reference(model, loader)`. These two give twice the bound,
            but are valid only if that is the very run that the certificate names.
        alpha: The most often that the verdict refutes a true claim.
        seed: Of the audit's draws and its models' starts, but not of a method's noise. By default a new one.
        label: Where a row and a batch hold the class: a place in a tuple, or a key.
        predict: From the model and a batch to logits or probabilities. By default the model's `forward`.
        title: For the report.
        progress: Show a bar on standard error.
    """
    check_subject(method, model, trainer)
    alpha, canaries = check_number("alpha", alpha, below=1), check_count("canaries", canaries)
    if not (predict is None or callable(predict)):
        raise ValueError(f"`predict` must be a function of the model and a batch, but got {predict!r}.")
    runs = check_count("runs", runs, least=0)
    if check_count("shadows", shadows, least=0) % 2 or shadows == 2:
        raise ValueError(f"`shadows` must be 0, or an even number of at least 4, but got {shadows}.")
    if not (callable(reference) or reference in ("decoy", "fit")):
        raise ValueError(f"`reference` must be 'decoy', 'fit' or a function, but got {reference!r}.")
    seed = secrets.randbits(32) if seed is None else check_count("seed", seed, least=0)
    drawing, halving, coins, seeds, choosing = np.random.default_rng(seed).spawn(5)
    many = 2 * (runs + games.tuning_runs(runs))
    share = alpha / 2 if runs else alpha  # either game can refute

    with own_seeds(), quiet(), warnings.catch_warnings(record=True) as caught:
        split = split_rows(train, test, canaries if forget is None else forget, canaries, label, drawing)
        check_factory(model)
        with tqdm(total=3 + int(shadows) + many, unit="run", file=sys.stderr, disable=not progress) as bar:

            def done() -> None:
                bar.total = max(bar.total, bar.n + 1)
                bar.update()

            subject = Subject(method, model, trainer, val, predict, split, seeds, done)
            # First, so that it pays for the process's imports and caches, and the comparison's times are fair.
            bar.set_description("One-run audit")
            one_run = games.OneRun(subject, coins)
            bar.set_description("Comparison and shadow models")
            comparison, certificate, baseline = compare(subject, int(shadows), halving)
            played = {"one_run": one_run.judge(baseline, (1 - _NOISE_SHARE) * share)}
            found = None
            if noise.rests_on_noise(one_run.trace) and not played["one_run"].refutes:
                bar.set_description("Test of the noise")
                found = noise.check_noise(one_run, _NOISE_SHARE * share)
                winnable = found.finding == "missing" and found.other_distance
                if winnable and (matching := noise.play_matching(one_run, choosing, _NOISE_SHARE * share)):
                    played["matching"] = matching
            if runs:
                bar.total = bar.n + many
                bar.set_description("Many-run audit")
                played["many_runs"] = games.many_runs(subject, runs, reference, share)
    for warning in {str(warning.message): warning for warning in caught}.values():  # once, and not once for each run
        warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    settings = {
        **{name: len(getattr(split, name)) for name in ("retained", "forgotten", "test")},
        **{"canaries": canaries, "shadows": int(shadows), "runs": runs, "seed": seed},
        **({"reference": reference if isinstance(reference, str) else "given"} if runs else {}),
    }
    return Report(str(title), method.name, now(), alpha, settings, certificate, comparison, played, found)


def check_subject(method: object, model: object, trainer: Any) -> None:
    """Refuse what no audit can run."""
    if not isinstance(method, Method | Claimed):
        raise ValueError(
            f"`method` must be an unlearning callback, such as `Retrain()`, or `Claimed(function)`, but got {method!r}."
        )
    if isinstance(model, nn.Module) or not callable(model):
        raise ValueError(
            "`model` must make a new, untrained module at every call, as a class or `lambda: Net()` does, but got a "
            f"{type(model).__name__}."
        )
    if not isinstance(trainer, Mapping):
        raise ValueError(f"`trainer` must be the Trainer's arguments, as in {{'max_epochs': 30}}, but got {trainer!r}.")
    if not any(trainer.get(limit) not in (None, -1) for limit in ("max_epochs", "max_steps", "max_time")):
        raise ValueError("`trainer` sets no limit on training. Give it `max_epochs` or `max_steps`.")
    if isinstance(method, Method) and not method.forgets_rows:
        raise UnlearningError(f"{method.name} forgets no rows, so it claims nothing that an audit could refute.")
    if getattr(method, "noise_seed", None) is not None:
        raise UnlearningError("An audit needs fresh noise in every run. Leave out `noise_seed`.")


def check_factory(factory: Callable[[], object]) -> None:
    """Refuse models through which one run would reach the next."""
    first, second = factory(), factory()
    if not (isinstance(first, either(LightningModule)) and isinstance(second, either(LightningModule))):
        raise ValueError(
            f"`model` must return a LightningModule, but returned a {type(first).__name__}. Wrap a plain network in "
            "`UnlearnableModule`."
        )
    trainable = {id(tensor) for tensor in named_tensors(first).values() if tensor.requires_grad}
    learning = {id(m) for m in first.modules() if m.training and getattr(m, "track_running_stats", False)}
    if learning & set(map(id, second.modules())):
        raise ValueError("Two calls of `model` share a BatchNorm that learns its statistics. Put it in eval mode.")
    if trainable & set(map(id, second.parameters())):
        raise ValueError("Two calls of `model` share weights, so runs would see each other's rows. Build new ones.")
