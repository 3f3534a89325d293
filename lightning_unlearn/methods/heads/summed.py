"""The driver of heads that are a function of integer sums over the rows."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.methods.heads.base import HeadMethod
from lightning_unlearn.methods.heads.summaries import Sums, Terms, accumulate, check_capacity
from lightning_unlearn.methods.heads.task import Release, Task

ABSENT = -1e30  # the log-prior of a class without rows; finite, so that losses are too
EXACT: dict[str, Any] = {"bound": "exact"}
REFERENCE = "A fit on the cached features of the retained rows, bit for bit."


class SummedHead(HeadMethod):
    """Adds each new row's terms to the sums, subtracts each forgotten row's, and solves.

    Attributes:
        least_outputs: The least `num_classes` that the method can work with.
    """

    needs = replace(HeadMethod.needs, withholds=True)
    least_outputs = 2
    subtracted = ("sums",)

    @abstractmethod
    def terms(self, features: Tensor, targets: Tensor, outputs: int) -> Terms:
        """A block's share of each sum, in whole numbers."""

    @abstractmethod
    def solve(self, sums: Sums, outputs: int) -> Release:
        """The head, from the sums alone, which it must leave as they are."""

    def check_head(self, outputs: int, rows: int) -> None:
        if outputs < self.least_outputs:
            raise UnlearningError(f"{self.name} needs one output for each class. For two, set `num_classes=2`.")
        check_capacity(rows)

    @property
    def layout(self) -> dict[str, Any]:
        """The settings that `terms` depends on. Sums that were made under others are made again."""
        return {}

    def reads_rows(self, notes: Mapping[str, Any], intact: Collection[str]) -> bool:
        return "sums" not in intact or notes != self.layout

    def fit_head(self, task: Task) -> Release:
        sums = self.updated_sums(task)
        with ThreadPoolExecutor(1) as writer:  # the disk works while the processor solves
            saved = writer.submit(task.save, "sums", sums)
            used = accumulate(dict(sums), task.withheld, self._terms(task), -1) if task.withheld else sums
            release = self.release(task, used)
        return replace(release, keep={"sums": saved.result()}, notes=self.layout)

    def release(self, task: Task, sums: Sums) -> Release:
        """`solve`, for a method that needs nothing else of the task."""
        return self.solve(sums, task.outputs)

    def updated_sums(self, task: Task) -> Sums:
        """The sums over `task.rows`."""
        terms = self._terms(task)
        if self.reads_rows(task.notes, task.files):
            return accumulate({}, task.rows, terms)
        return accumulate(accumulate(task.load("sums", on_device=False), task.removed, terms, -1), task.added, terms)

    def _terms(self, task: Task) -> Callable[[Tensor, Tensor], Terms]:
        return lambda features, targets: self.terms(features, targets, task.outputs)

    def unlearn_head(self, task: Task) -> Release:
        return self.fit_head(task)
