"""Ridge regression on frozen features, from integer sums."""

from collections.abc import Mapping
from typing import Any, Literal, Unpack

import numpy as np
import torch
from torch import Tensor

from lightning_unlearn.engine.method import Common
from lightning_unlearn.errors import UnlearningError, check_count, check_number
from lightning_unlearn.methods.heads import cholesky, summaries, validation
from lightning_unlearn.methods.heads.cholesky import Array
from lightning_unlearn.methods.heads.least_squares import System, own_scatter, system_of
from lightning_unlearn.methods.heads.store import HeadState
from lightning_unlearn.methods.heads.summaries import Sums, Terms
from lightning_unlearn.methods.heads.summed import EXACT, REFERENCE, SummedHead
from lightning_unlearn.methods.heads.task import Release, Task
from lightning_unlearn.modules.linear_head import Form
from lightning_unlearn.modules.linear_probe import LinearProbe

RAW_FEATURES = 1024  # up to which `standardize` sums their four digits, in 16 times the memory


class Ridge(SummedHead):
    """Solves (XᵀX + λI) W = XᵀY for a `LinearProbe`, and forgets rows by subtracting them from both sums.

    A label becomes targets of +1 for a row's class and −1 for the others, and so do flags for several labels.
    Floating-point targets are regressed on. Whatever is chosen from the data is chosen again, from the retained rows'
    sums, at every request.

    Args:
        weight_decay: λ, against the summed squared error: scikit-learn's `alpha`. Raising it shrinks the weights, and
            costs no time. The bias is not penalised. `"auto"` chooses it by generalised cross-validation, in a little
            more time, or a few times as long if its first guess is poor, as with few rows for the width.
        class_weight: What each class's rows count for, from a label to a positive number; a label left out counts 1.
            `"balanced"` gives every class the same total, which raises a rare one's recall at the others' cost. Small
            heads then keep sums for each class, and a request takes longer.
        standardize: Give each feature mean 0 and variance 1, as a `StandardScaler` on the retained rows would. Up to
            1,024 features without `expansion` are taken as they are, at the cost of a head four times as wide; more
            are first scaled to rows of norm 1. It cannot be changed after `fit`.

    Up to 100 classes and 268 MB of sums, weighted classes each keep their own XᵀX, as `RidgeClassifier` would have it.
    Above that, the weighted XᵀX is taken as Σ w n μμᵀ over the classes' counts and means, plus the mean weight times
    the rows' scatter around those. The two agree if all classes scatter alike, and the certificate's `class_scatter`
    says `own` or `pooled`. Adding or dropping `class_weight` makes the next request sum the cache again.

    With p = (score + 1)/2, `predict_proba` is in proportion to softplus(p/s)^γ. s is 0.4 of p's explained standard
    deviation, and γ = 1 + 2t/(1 + t), where t is the explained over the unexplained variance, times the classes less
    one. Under `class_weight` these are the probabilities of the reweighted classes.
    """

    regresses = multilabel = True
    least_outputs = 1
    square_bytes = 10
    class_weight: Literal["balanced"] | Mapping[int, float] | None = (
        None  # a callback pickled by release 0.1 has neither
    )
    standardize = False

    def __init__(
        self,
        *,
        weight_decay: float | Literal["auto"] = 0.01,
        class_weight: Literal["balanced"] | Mapping[int, float] | None = None,
        standardize: bool = False,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**common)
        if isinstance(weight_decay, str) and weight_decay != "auto":
            raise ValueError(f'`weight_decay` must be a number above 0 or "auto", but got {weight_decay!r}.')
        self.weight_decay = (
            weight_decay if isinstance(weight_decay, str) else check_number("weight_decay", weight_decay)
        )
        if isinstance(class_weight, Mapping):
            class_weight = {
                check_count("class_weight's label", label, least=0): check_number(f"class_weight[{label}]", weight)
                for label, weight in class_weight.items()
            }
        elif not (class_weight is None or (isinstance(class_weight, str) and class_weight == "balanced")):
            raise ValueError(f'`class_weight` must be "balanced", a mapping or None, but got {class_weight!r}.')
        if not isinstance(standardize, bool):
            raise ValueError(f"`standardize` must be True or False, but got {standardize!r}.")
        self.class_weight, self.standardize = class_weight, standardize

    @property
    def layout(self) -> dict[str, Any]:
        return {} if self.class_weight is None else {"by_class": True}

    def caches_raw(self, probe: LinearProbe) -> bool:
        return self.standardize and probe.num_features <= RAW_FEATURES and not probe.expansion

    def check_store(self, state: HeadState) -> None:
        if self.class_weight is not None and (state.regression or state.multilabel):
            raise UnlearningError("`class_weight` needs one integer label for each row. Leave it out.")
        classes = max(state.probe["num_classes"], 2)
        if isinstance(self.class_weight, Mapping) and (last := max(self.class_weight, default=0)) >= classes:
            raise UnlearningError(f"`class_weight` names the label {last}, but the labels are 0 to {classes - 1}.")

    def terms(self, features: Tensor, targets: Tensor, outputs: int) -> Terms:
        classes = max(outputs, 2)
        if self.class_weight is not None and own_scatter(features.shape[1], classes):
            for label in range(classes):
                yield from summaries.gram_terms(features[targets == label], targets, f"gram-{label}")
        else:
            yield from summaries.gram_terms(features, targets)
        if targets.is_floating_point():
            yield from summaries.target_terms(features, targets)
            yield from summaries.energy_terms(features, targets)
        elif targets.ndim > 1:
            yield "flags", targets.double().T @ features
            yield "total", features.sum(dim=0)
        else:
            yield "classes", summaries.by_class(features, targets, classes)
            if self.class_weight is not None:
                yield "counts", summaries.by_class(torch.ones_like(targets), targets, classes)

    def release(self, task: Task, sums: Sums) -> Release:
        return self.solve(sums, task.outputs, raw=True) if task.raw else self.solve(sums, task.outputs)

    def solve(self, sums: Sums, outputs: int, raw: bool = False) -> Release:
        form = Form.REGRESSION if "energy" in sums else Form.SCORES | (Form.MULTILABEL if "flags" in sums else 0)
        with cholesky.single_threaded_pool() as pool:
            system = system_of(sums, outputs, self.class_weight, self.standardize, raw)
            if isinstance(weight_decay := self.weight_decay, str):
                weight_decay, solution = validation.chosen(system, bool(form & Form.SCORES), pool)
            else:
                solution = cholesky.solve(system.matrix(weight_decay), system.right, pool)
            spread, softness = np.ones((outputs, system.gram.width)), np.zeros(outputs)
            if form & Form.SCORES:
                errors = validation.expected_errors(system, weight_decay, solution)
                softness[:], spread[:, -1] = _calibration(system, errors, exclusive=not form & Form.MULTILABEL)
        if system.means is not None:
            form, spread[:, :-1] = form | Form.CENTRED, system.means[:-1]
        weights, parameters = torch.from_numpy(system.weights(solution.columns)), self._parameters(sums, weight_decay)
        return Release(weights, parameters, REFERENCE, form, torch.from_numpy(spread), torch.from_numpy(softness))

    def _parameters(self, sums: Sums, weight_decay: float) -> dict[str, Any]:
        parameters = EXACT | {"weight_decay": weight_decay}
        if self.weight_decay == "auto":
            parameters["weight_decay_rule"] = "auto"
        if (weights := self.class_weight) is not None:
            parameters["class_weight"] = (
                weights if isinstance(weights, str) else {str(k): v for k, v in weights.items()}
            )
            parameters["class_scatter"] = "pooled" if "gram.0" in sums else "own"
        return parameters | ({"standardize": True} if self.standardize else {})


def _calibration(system: System, errors: Array, exclusive: bool) -> tuple[Array, Array]:
    """The softness and the sharpness of `LinearHead.probabilities`, for each output.

    A head that explains nothing gets 0 and 1, and so gives the classes' shares. The constants were fitted on held-out
    rows of heads with 2 to 300 classes.
    """
    rivals, variations = 1, system.variations
    if exclusive:
        rivals, variations, errors = max(len(errors) - 1, 1), variations.mean(), errors.mean()
    explained = (variations - errors.clip(min=0)).clip(min=0)
    signal = rivals * explained / (rivals * explained + errors.clip(min=1e-300))
    return 0.2 * np.sqrt(explained / system.mass), 1 + 2 * signal
