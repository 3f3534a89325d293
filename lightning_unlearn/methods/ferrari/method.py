"""Ferrari (Gu et al., 2024): a model stops depending on one feature of its inputs. No row is forgotten."""

import math
import typing
from dataclasses import asdict
from functools import partial
from typing import Any, cast

import torch
from lightning.pytorch.utilities import rank_zero_warn
from tqdm.auto import tqdm

from lightning_unlearn.engine.callback import UnlearningCallback
from lightning_unlearn.engine.method import Common
from lightning_unlearn.engine.needs import Needs
from lightning_unlearn.engine.run import Outcome, Run
from lightning_unlearn.errors import UnlearningError, check_count, check_number
from lightning_unlearn.methods.ferrari import scores
from lightning_unlearn.methods.ferrari.sample import as_function
from lightning_unlearn.methods.ferrari.sensitivity import Descent
from lightning_unlearn.methods.ferrari.task import Reading, Task, TaskReader
from lightning_unlearn.modules.batches import Output, Unpack
from lightning_unlearn.store.state import digest, named_tensors


class Ferrari(UnlearningCallback):
    """Removes a feature, with one client's data alone. Its record is `empirical`: measured, and not guaranteed.

    It minimises the sensitivity E ‖f(x) − f(x + δ)‖₂ / ‖δ‖₂ to Gaussian noise δ on the feature, while it holds the
    outputs to what the old model gave without the feature. A quarter of the rows, at most 256, is held out, to decide
    when to stop and to give the record's `sensitivity_before` and `sensitivity_after`.

    Args:
        mask: True on the feature, and broadcast to one row of the inputs: (H, W) for a region, (C, 1, 1) for channels,
            (D,) for columns. Where the inputs are a mapping, `{name: mask}` for one of its entries.
        baseline: The value that stands for the feature's absence, or one for each entry. By default its mean over
            the client's rows. For a classifier's image region, or if the mean gives every row one class, 0 and the
            data's extremes are tried too, since the mean of a trigger is the trigger.
        target: The share of its first sensitivity at which the descent winds down.
        preserve: The weight of the term that keeps the other behaviour. 0 is the published objective.
        lr: Adam's, relative to the root mean square of each parameter tensor. 0 changes nothing, as a control.
            The default was tuned on small networks, so start lower for a large one.
        max_steps: The most steps to take, each on `batch_size` rows.
        max_rows: The most rows to read. They are held in memory.
        noise: The range from which each δ's standard deviation is drawn, in the units of the inputs.
        min_agreement: The model is restored if, without the feature, it agrees less than this with the old one.
        max_drop: The model is restored if its accuracy falls by more than this. `None` turns either check off.
        seed: For the split, the batches and δ. None of them is secret.
        unpack: From a batch to `(inputs, targets)`. By default the wrapper's, or the batch is that pair.
        output: From the result of `forward` to a tensor.
    """

    needs = Needs(forgets_rows=False, reads_retained=False)

    def __init__(
        self,
        *,
        mask: Any,
        baseline: Any = None,
        target: float = 0.1,
        preserve: float = 2.0,
        lr: float = 0.03,
        max_steps: int = 400,
        batch_size: int = 32,
        max_rows: int = 2048,
        noise: tuple[float, float] = (0.05, 1.0),
        min_agreement: float | None = 0.75,
        max_drop: float | None = 0.3,
        seed: int = 0,
        unpack: Unpack | None = None,
        output: Output | None = None,
        **common: typing.Unpack[Common],
    ) -> None:
        super().__init__(**common)
        self.reader = TaskReader(mask, baseline, noise, max_rows, unpack, output)
        self.descent = Descent(
            lr=check_number("lr", lr, allow_zero=True),
            preserve=check_number("preserve", preserve, allow_zero=True),
            target=check_number("target", target, allow_zero=True, below=1),
            max_steps=check_count("max_steps", max_steps),
            batch_size=check_count("batch_size", batch_size),
        )
        for name, share in (("min_agreement", min_agreement), ("max_drop", max_drop)):
            if share is not None:
                check_number(name, share, allow_zero=True, below=1)
        self.min_agreement, self.max_drop = min_agreement, max_drop
        self.seed = check_count("seed", seed, least=0)

    def check(self, run: Run) -> Task | None:
        return self.reader.read(run, 3 * self.descent.batch_size, self.seed)

    def forget(self, run: Run, plan: Task | None) -> Outcome:
        """Rank 0 alone holds the task and takes the steps, so any number of ranks gives the same model."""
        outcome = run.ranks.on_zero(lambda: plan and self._remove(run, plan))
        run.ranks.broadcast_(named_tensors(run.model).values())
        return cast(Outcome, outcome)

    def _remove(self, run: Run, task: Task) -> Outcome:
        before = task.measure(run)
        steps = self._descend(run, task, before.sensitivity) if before.sensitivity else 0
        after = task.measure(run)
        agreement = scores.agreement(after.blanked, before.blanked, task.classifies)
        self._refuse_collapse(task, before, after, agreement)
        reached = after.sensitivity <= self.descent.target * before.sensitivity
        if not reached:
            rank_zero_warn(
                f"The sensitivity on held-out rows is still {after.sensitivity / before.sensitivity:.0%} of what it "
                f"was, above the target of {self.descent.target:.0%}. Give more rows, or raise `max_steps` or `lr`."
            )
        return Outcome(
            parameters={
                "bound": "empirical",
                "sensitivity_before": before.sensitivity,
                "sensitivity_after": after.sensitivity,
                "target_reached": reached,
                "held_out_rows": len(task.held_out),
                "agreement": agreement,
                "accuracy_before": before.accuracy,
                "accuracy_after": after.accuracy,
                "accuracy_on": task.scored_name,
                "feature_size": int(task.feature.mask.sum()),
                "mask_digest": digest(task.feature.mask),
                "baseline": task.feature.mean_baseline,
                "noise": list(task.feature.noise),
                "steps": steps,
                **asdict(self.descent),
                "seed": self.seed,
            },
            reference="None: the sensitivity to one feature was measured before and after, and nothing is guaranteed.",
            epsilon=None,
            delta=None,
            cost={"training_steps": steps},
        )

    def _descend(self, run: Run, task: Task, start: float) -> int:
        generator, first = torch.Generator().manual_seed(self.seed + 1), run.step
        quiet = not getattr(run.trainer.progress_bar_callback, "is_enabled", False)
        with as_function(run, task.output) as function, torch.enable_grad():
            parameters = [parameter for parameter in run.model.parameters() if parameter.requires_grad]
            held_out = partial(task.sensitivity, function)
            shares = self.descent.steps(
                function, parameters, task.train.inputs, task.feature, start, held_out, generator
            )
            for share in tqdm(shares, "Removing the feature", unit="step", disable=quiet, leave=False, delay=2):
                if not math.isfinite(share):
                    break
                run.log({"sensitivity": share * start})
                run.step += 1
        return run.step - first

    def _refuse_collapse(self, task: Task, before: Reading, after: Reading, agreement: float) -> None:
        """The engine restores the model after any error."""
        remedy = "Lower `lr`, or raise `preserve` or `target`"
        drop = (before.accuracy or 0) - (after.accuracy or 0)
        margin = (before.accuracy or 0) - 1 / max(before.blanked.shape[1], 2)
        to_chance = task.classifies and margin > 0.2 and drop > 0.85 * margin  # two classes have little room to fall
        if not all(map(math.isfinite, (after.sensitivity, agreement, after.accuracy or 0))):
            problem = "its outputs were no longer finite"
        elif self.min_agreement is not None and agreement < self.min_agreement:
            problem = f"on rows without the feature, its agreement with the old model was {agreement:.2f}"
            remedy += f"; or accept less than `min_agreement={self.min_agreement}`"
        elif self.max_drop is not None and (drop > self.max_drop or to_chance):
            rows = task.scored_name
            problem = f"its accuracy on the {rows} rows fell from {before.accuracy:.2f} to {after.accuracy:.2f}"
            remedy = (
                "Narrow `mask`, or set `baseline`. If these labels follow the feature, pass `val_dataloaders` whose "
                f"labels do not; or accept more than `max_drop={self.max_drop}`, or any fall with `None`"
            )
        else:
            return
        raise UnlearningError(
            f"The model collapsed: {problem}. It is restored, still depends on the feature, and has no new record. "
            f"{remedy}."
        )
